"""Finds the variable and the line that fill your GPU or RAM in a notebook. Start with `%load_ext jupyter_gpumem`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jupyter_gpumem.probes import headroom as _headroom

with _headroom.RoomToLoad():  # people often load us because memory has just run out
    from jupyter_gpumem.model.errors import MemoryGuardError
    from jupyter_gpumem.model.report import RENDERERS, Report
    from jupyter_gpumem.shell.planning import estimate, largest_batch, plan

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from jupyter_gpumem.recording.recorder import Recorder
    from jupyter_gpumem.recording.watch import Watch
    from jupyter_gpumem.render.ranks import Ranks
    from jupyter_gpumem.shell.ranks import WatchedRanks

__version__ = "0.1.0"
__all__ = [
    "MemoryGuardError",
    "Report",
    "compare_ranks",
    "estimate",
    "history",
    "largest_batch",
    "last_crash",
    "last_report",
    "plan",
    "watch",
    "watch_ranks",
]


def last_report() -> Report | None:
    """The report of the last cell that finished, or None before the first."""
    reports = _recorder().reports
    return reports[-1] if reports else None


def history() -> list[Report]:
    """The reports of all cells since the extension was loaded, oldest first."""
    return list(_recorder().reports)


def last_crash() -> Report | None:
    """The report of the cell in which this notebook's kernel last died, or None."""
    from IPython.core.getipython import get_ipython

    from jupyter_gpumem.shell import crash_record

    return crash_record.last_crash(get_ipython())


def watch(
    *, warn_above: int | str | None = None, ram_limit: int | str | None = None, ignore: Iterable[str] | None = None
) -> Watch:
    """Record a block of a script, a test or a worker: `with watch() as watched: ...`, then `watched.report`.

    The arguments are the settings of the same names. Where the extension is loaded, its settings are the defaults.
    """
    from jupyter_gpumem.shell.watch import watch_here

    return watch_here(warn_above, ram_limit, ignore)


def watch_ranks(function: Callable[..., Any]) -> WatchedRanks:
    """Wrap the function that a launcher runs in each process. Launch the result, then read its `report`."""
    from jupyter_gpumem.shell.ranks import WatchedRanks

    return WatchedRanks(function)


def compare_ranks(source: Any) -> Ranks:
    """One table of several ranks' reports, which names the rank that differs.

    `source` is an ipyparallel client or view, for each engine's last cell, or the reports in the order of their ranks.
    """
    from jupyter_gpumem.shell.ranks import compare

    return compare(source)


def load_ipython_extension(shell: Any) -> None:
    with _headroom.RoomToLoad():
        from jupyter_gpumem.shell import extension

        extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from jupyter_gpumem.shell import extension

    extension.unload()


def _recorder() -> Recorder:
    from jupyter_gpumem.shell import extension

    loaded = extension.current()
    if loaded is None:
        raise RuntimeError("Nothing is being recorded: run `%load_ext jupyter_gpumem` first.")
    return loaded.recorder


def _as_text(report: Report) -> str:
    from jupyter_gpumem.render.text import report_text

    return report_text(report)


def _as_html(report: Report) -> str:
    from jupyter_gpumem.render.html import report_html

    return report_html(report)


RENDERERS.update({"text/plain": _as_text, "text/html": _as_html})
