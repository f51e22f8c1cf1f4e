"""`%gpumem top`: all large holders."""

from __future__ import annotations

from IPython.core.error import UsageError

from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.recording.snapshots import summary
from jupyter_gpumem.render import wording
from jupyter_gpumem.shell.command import Command, Context, whole_number
from jupyter_gpumem.shell.show import show_parts

_USUAL_ROWS = 50


def run(context: Context, arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise UsageError("%gpumem top takes at most a number of rows, as in `%gpumem top 10`.")
    most = whole_number("top", arguments[0]) if arguments else _USUAL_ROWS
    report, snapshot = context.recorder.inspect(), context.recorder.snapshot
    holders = summary.holders(snapshot) if snapshot else []
    parts = [wording.holder_table(holders[:most]) if holders else "No variable holds much memory."]
    if rest := holders[most:]:
        parts.append(f"{len(rest)} smaller holders have {format_size(sum(it.bytes for it in rest))} in all.")
    parts += wording.unexplained_lines(report)
    show_parts(context.typed_keys, *parts, *wording.gaps(report))


COMMAND = Command("top", "[N]", "All large holders, or the largest N", run)
