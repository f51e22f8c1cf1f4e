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
    if isinstance(source, Sequence) and source and all(isinstance(it, (Report, Mapping)) for it in source):
        return Ranks({rank: it if isinstance(it, Report) else Report.from_dict(it) for rank, it in enumerate(source)})
    raise TypeError("compare_ranks() takes an ipyparallel client or view, or a list with one report for each rank.")


def last_on_engine() -> tuple[Clues, dict[str, Any] | None]:
    """Runs on an engine."""
    from jupyter_gpumem.shell import extension

    loaded = extension.current()
    return _rank_clues(), loaded.recorder.reports[-1].to_dict() if loaded and loaded.recorder.reports else None


def _from_engines(client: Any, targets: Any) -> Ranks:
    ids = client.ids if targets in (None, "all") else [targets] if isinstance(targets, int) else list(targets)
    answers = client[ids].apply_sync(last_on_engine)
    if not any(report for _, report in answers):
        raise RuntimeError("No engine is recording. Run `%px %load_ext jupyter_gpumem`, then the cell to compare.")
    return _ranked([([*clues, engine], report) for engine, (clues, report) in zip(ids, answers, strict=True)])


def _rank_clues() -> Clues:
    distributed: Any = sys.modules.get("torch.distributed")
    in_group = distributed is not None and distributed.is_available() and distributed.is_initialized()
    named = os.environ.get("RANK", "")
    return [distributed.get_rank() if in_group else None, int(named) if named.isdecimal() else None]


def _ranked(entries: list[tuple[Clues, dict[str, Any] | None]]) -> Ranks:
    """By the first clue that tells all apart: a RANK left over in the notebook's environment would not."""
    columns = (its for its in zip(*(clues for clues, _ in entries), strict=True) if None not in its)
    ranks = next((its for its in columns if len(set(its)) == len(entries)), range(len(entries)))
    reports = (Report.from_dict(report) if report else None for _, report in entries)
    return Ranks(dict(sorted(zip(ranks, reports, strict=True))))


def _latest_launch(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A rank that ran again shows that its earlier run, and all that began before that ended, were another launch."""
    entries = sorted(entries, key=lambda it: it["started"])
    over = 0.0
    for at, entry in enumerate(entries):
        again = (it for it in entries[at + 1 :] if it["clues"][1:] == entry["clues"][1:])
        if entry["clues"][1:] != [None, None] and any(it["started"] > entry["written"] for it in again):
            over = max(over, entry["written"])
    return [entry for entry in entries if entry["started"] > over]


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked rank has a copy of the finalizer
        shutil.rmtree(folder, ignore_errors=True)
