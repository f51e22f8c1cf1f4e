"""`%gpumem diff`: what changed between two cells."""

from __future__ import annotations

from IPython.core.error import UsageError

from jupyter_gpumem.recording.snapshots import summary
from jupyter_gpumem.recording.snapshots.between_scans import with_own_holders
from jupyter_gpumem.render.comparison import comparison
from jupyter_gpumem.shell.command import Command, Context, whole_number
from jupyter_gpumem.shell.output.show import show_parts


def run(context: Context, arguments: list[str]) -> None:
    if len(arguments) != 2:
        raise UsageError("%gpumem diff takes the numbers of two cells, as in `%gpumem diff 3 7`.")
    places = [_index(context, whole_number("diff", argument.strip("[]"))) for argument in arguments]
    reports = context.recorder.reports
    if not any(report.is_scanned for report in reports[max(places) :]):
        reports = [*reports, context.recorder.inspect()]
    (first, unplaced), (second, more) = (with_own_holders(reports, place) for place in places)
    show_parts(context.typed_keys, *comparison(first, second, summary.MOST_HOLDERS, sorted({*unplaced, *more})))


def _index(context: Context, count: int) -> int:
    reports = context.recorder.reports
    for index in reversed(range(len(reports))):
        if reports[index].cell.execution_count == count:
            return index
    counts = _counts(context)
    known = f"The recorded cells go from {counts[0]} to {counts[-1]}." if counts else "No cell has finished yet."
    raise UsageError(f"%gpumem diff: cell [{count}] was not recorded. {known}")


def _counts(context: Context) -> list[str]:
    return [str(report.cell.execution_count) for report in context.recorder.reports if report.cell.execution_count]


COMMAND = Command(
    name="diff", usage="A B", summary="What changed from the end of cell A to that of cell B", run=run, complete=_counts
)
