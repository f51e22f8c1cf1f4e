"""`%gpumem top` and `%gpumem diff`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from IPython.core.error import UsageError

from jupyter_gpumem.model.report import Report
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.recording.snapshots import summary
from jupyter_gpumem.render import wording
from jupyter_gpumem.render.comparison import comparison
from jupyter_gpumem.shell.command import Command, whole_number
from jupyter_gpumem.shell.show import show_parts

if TYPE_CHECKING:
    from jupyter_gpumem.shell.extension import Extension

_USUAL_ROWS = 50


def top(extension: Extension, arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise UsageError("%gpumem top takes at most a number of rows, as in `%gpumem top 10`.")
    most = whole_number("top", arguments[0]) if arguments else _USUAL_ROWS
    report, snapshot = extension.recorder.inspect(), extension.recorder.snapshot
    holders = summary.holders(snapshot) if snapshot else []
    parts = [wording.holder_table(holders[:most]) if holders else "No variable holds much memory."]
    if rest := holders[most:]:
        parts.append(f"{len(rest)} smaller holders have {format_size(sum(it.bytes for it in rest))} in all.")
    parts += wording.unexplained_lines(report)
    show_parts(*parts, *["The scan reached its time budget, so sizes are lower bounds."] * report.truncated)


def diff(extension: Extension, arguments: list[str]) -> None:
    if len(arguments) != 2:
        raise UsageError("%gpumem diff takes the numbers of two cells, as in `%gpumem diff 3 7`.")
    first, second = (_report(extension, whole_number("diff", it.strip("[]"))) for it in arguments)
    show_parts(*comparison(first, second, summary.MOST_HOLDERS))


def _report(extension: Extension, count: int) -> Report:
    reports = extension.recorder.reports
    found = next((it for it in reversed(reports) if it.cell.execution_count == count), None)
    if found is None:
        counts = _counts(extension)
        known = f"The recorded cells go from {counts[0]} to {counts[-1]}." if counts else "No cell has finished yet."
        raise UsageError(f"%gpumem diff: cell [{count}] was not recorded. {known}")
    return found


def _counts(extension: Extension) -> list[str]:
    return [str(it.cell.execution_count) for it in extension.recorder.reports if it.cell.execution_count]


TOP = Command("top", "[N]", "All large holders, or the largest N", top)
DIFF = Command("diff", "A B", "What changed from the end of cell A to that of cell B", diff, complete=_counts)
