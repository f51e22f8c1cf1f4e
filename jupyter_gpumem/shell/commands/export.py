"""`%gpumem export`: the history as one page, or the CUDA allocator's for PyTorch's viewer."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from IPython.core.error import UsageError

from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.model.findings import new_findings
from jupyter_gpumem.model.masking import escaped
from jupyter_gpumem.recording.lines.spots import Spots
from jupyter_gpumem.recording.lines.viewer import viewer_file
from jupyter_gpumem.render.export import Source, check_replaceable, history_page, write_whole
from jupyter_gpumem.shell.command import Command, Context, check_options

_PAGES, _SNAPSHOTS = (".html", ".htm"), (".pickle", ".pkl")


def run(context: Context, words: list[str]) -> None:
    names = [word for word in words if not word.startswith("--")]
    check_options(COMMAND, [word for word in words if word not in names])
    # The suffix keeps a slip of the hand from overwriting a notebook or a data file.
    if len(names) != 1 or not names[0].lower().endswith(_PAGES + _SNAPSHOTS):
        raise UsageError(
            "%gpumem export needs one file name that ends in .html or .pickle. Put it in quotes if it has spaces."
        )
    if names[0].lower().endswith(_PAGES):
        _export_page(context, names[0], words)
    else:
        _export_snapshot(context, names[0], words)


def _source_wanted(words: list[str]) -> Source:
    if "--source" in words and "--no-source" in words:
        raise UsageError("%gpumem export takes --source or --no-source, not both.")
    if "--source" in words:
        return "whole"
    return "none" if "--no-source" in words else "findings"


def _export_page(context: Context, name: str, words: list[str]) -> None:
    source = _source_wanted(words)
    # A command such as `%gpumem` scans more deeply than a cell does, so a finding can first arise in one.
    recorded = context.recorder.reports
    with_news = zip(recorded, new_findings(recorded), strict=True)
    reports = [report for report, news in with_news if news or not is_own_command(report.cell.source)]
    _write(name, lambda: history_page(reports, source), force="--force" in words)
    print(f"Wrote {len(reports)} cell{'' if len(reports) == 1 else 's'} to {escaped(name)}")


def _export_snapshot(context: Context, name: str, words: list[str]) -> None:
    if "--source" in words:
        raise UsageError("%gpumem export: a .pickle has no code in it, so --source is only for .html.")
    if context.recorder.allocator_history is None:
        raise UsageError(_why_no_history(context))
    count, history = context.recorder.allocator_history
    workspace = context.recorder.workspace
    spots = Spots(workspace.sources, workspace.namespace, outside=())
    _write(name, lambda: viewer_file(history, spots), force="--force" in words)
    cell = f"cell [{count}]" if count else "the last %%gpumem cell"
    print(f"Wrote the CUDA allocations of {cell} to {escaped(name)}. Open it at https://pytorch.org/memory_viz")


def _why_no_history(context: Context) -> str:
    start = "%gpumem export has no history of CUDA allocations to write"
    if not any(device.startswith("cuda") for device in context.recorder.devices.read(exact=False)):
        return (
            f"{start}, because torch has not used a CUDA device in this kernel. Export to .html for the other figures."
        )
    return (
        f"{start}. Run the cell with %%gpumem as its first line, and then export. None is kept for the cell that"
        " starts CUDA, while your own code records one, or with the cudaMallocAsync allocator."
    )


def _write(name: str, contents: Callable[[], str | bytes], *, force: bool) -> None:
    path = Path(os.path.expanduser(name))
    try:
        if not force:
            check_replaceable(path)
        write_whole(path, contents(), force=force)
    except OSError as error:
        raise UsageError(f"Could not write {escaped(name)}: {error.strerror or error}.") from None


COMMAND = Command(
    name="export",
    usage="FILE.html|FILE.pickle [--source | --no-source] [--force]",
    summary="The whole history as one page that opens offline, or a snapshot for PyTorch's viewer",
    run=run,
    options=("--source", "--no-source", "--force"),
)
