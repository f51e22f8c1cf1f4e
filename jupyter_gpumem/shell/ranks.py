"""Gathers one report from each rank of a distributed run. It adds no collective call, so it cannot hang a rank."""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jupyter_gpumem.model.report import Report
from jupyter_gpumem.probes import clock
from jupyter_gpumem.render.ranks import Ranks
from jupyter_gpumem.shell.watch import watch_for

Clues = list[int | None]  # what a process's rank may be, the most trustworthy first


class WatchedRanks:
    """Stands in for the user's function. Each process that calls it leaves its report in a temporary folder."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"watch_ranks() takes the function that each rank runs, not a {type(function).__name__}.")
        self._function = function
        # torch's launcher asks for both.
        self.__name__ = self.__qualname__ = getattr(function, "__name__", type(function).__name__)
        self._folder = Path(tempfile.mkdtemp(prefix="jupyter-gpumem-ranks-"))
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._run_as_rank(arguments, keywords)

    @property
    def report(self) -> Ranks:
        """Of the latest launch."""
        entries = _latest_launch([json.loads(file.read_text()) for file in self._folder.glob("*.json")])
        if not entries:
            raise RuntimeError("No rank has run yet. Give the launcher what `watch_ranks()` returned.")
        return _ranked([(entry["clues"], entry["report"]) for entry in entries])

    def _run_as_rank(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # `torch.multiprocessing.spawn` passes the rank first.
        first = arguments[0] if arguments and type(arguments[0]) is int else None
        entry: dict[str, Any] = {"clues": [*_rank_clues(), first], "started": clock.time(), "report": None}
        self._leave(entry)  # a rank that is killed still gets its row
        watch = watch_for(self._function)
        try:
            with watch:
                return self._function(*arguments, **keywords)
        finally:
            with suppress(RuntimeError):  # the watch did not get as far as a report
                self._leave({**entry, "clues": [*_rank_clues(), first], "report": watch.report.to_dict()})

    def _leave(self, entry: dict[str, Any]) -> None:
        with suppress(OSError):  # a full disk costs the report, not the training
            draft = self._folder / f"{os.getpid()}.draft"
            draft.write_text(json.dumps({**entry, "written": clock.time()}))
            draft.replace(draft.with_suffix(".json"))


def compare(source: Any) -> Ranks:
    if type(source).__module__.startswith("ipyparallel."):
        return _from_engines(getattr(source, "client", source), getattr(source, "targets", None))
    if isinstance(source, Sequence) and source and all(isinstance(report, (Report, Mapping)) for report in source):
        reports = (report if isinstance(report, Report) else Report.from_dict(report) for report in source)
        return Ranks(dict(enumerate(reports)))
    raise TypeError("compare_ranks() takes an ipyparallel client or view, or a list with one report for each rank.")


def last_on_engine() -> tuple[Clues, dict[str, Any] | None]:
    """Runs on an engine."""
    from jupyter_gpumem.shell import extension

    loaded = extension.current()
    return _rank_clues(), loaded.recorder.reports[-1].to_dict() if loaded and loaded.recorder.reports else None


def _from_engines(client: Any, targets: Any) -> Ranks:
    ids = _engine_ids(client, targets)
    answers = client[ids].apply_sync(last_on_engine)
    if not any(report for _, report in answers):
        raise RuntimeError("No engine is recording. Run `%px %load_ext jupyter_gpumem`, then the cell to compare.")
    return _ranked([([*clues, engine], report) for engine, (clues, report) in zip(ids, answers, strict=True)])


def _engine_ids(client: Any, targets: Any) -> list[int]:
    if targets in (None, "all"):
        return list(client.ids)
    return [targets] if isinstance(targets, int) else list(targets)


def _rank_clues() -> Clues:
    distributed: Any = sys.modules.get("torch.distributed")
    in_group = distributed is not None and distributed.is_available() and distributed.is_initialized()
    named = os.environ.get("RANK", "")
    return [distributed.get_rank() if in_group else None, int(named) if named.isdecimal() else None]


def _ranked(entries: list[tuple[Clues, dict[str, Any] | None]]) -> Ranks:
    """The ranks come from the first clue that differs for all. A RANK left in the notebook's environment does not."""
    columns = (column for column in zip(*(clues for clues, _ in entries), strict=True) if None not in column)
    ranks = next((column for column in columns if len(set(column)) == len(entries)), range(len(entries)))
    reports = (Report.from_dict(report) if report else None for _, report in entries)
    return Ranks(dict(sorted(zip(ranks, reports, strict=True))))


def _latest_launch(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A rank that ran again shows that its earlier run, and all that began before that ended, were another launch."""
    entries = sorted(entries, key=lambda entry: entry["started"])
    earlier_launch_end = 0.0
    for index, entry in enumerate(entries):
        clues = entry["clues"][1:]  # the first is unknown until the process group has started
        same_rank = (later for later in entries[index + 1 :] if later["clues"][1:] == clues)
        if clues != [None, None] and any(later["started"] > entry["written"] for later in same_rank):
            earlier_launch_end = max(earlier_launch_end, entry["written"])
    return [entry for entry in entries if entry["started"] > earlier_launch_end]


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked rank has a copy of the finalizer
        shutil.rmtree(folder, ignore_errors=True)
