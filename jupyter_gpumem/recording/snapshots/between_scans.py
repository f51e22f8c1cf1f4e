"""The holders at the end of a cell that was not scanned, from the scans before and after it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from jupyter_gpumem.advisor.source.identifiers import identifiers
from jupyter_gpumem.advisor.source.names import bound_names
from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.model.report import Holder, Report

_Key = tuple[str, str | None, str]


def with_own_holders(reports: Sequence[Report], at: int) -> tuple[Report, list[str]]:
    """The report at that index, and the paths whose change could not be put before or after its end."""
    report = reports[at]
    end = next((index for index in range(at, len(reports)) if reports[index].is_scanned), at)
    if end == at:
        return report, []
    start = next((index for index in reversed(range(at)) if reports[index].is_scanned), -1)
    earlier, later = reports[start + 1 : at + 1], reports[at + 1 : end + 1]
    old, new = _holders_by_key(report), _holders_by_key(reports[end])
    holders: list[Holder] = []
    unplaced = []
    for key in {**old, **new}:
        change = abs(_bytes(new, key) - _bytes(old, key))
        came_later = _came_later(key, change, earlier, later, is_first=start < 0)
        if came_later is None:
            unplaced.append(key[0])
        holder = new.get(key) if came_later is False else old.get(key)
        if holder:
            holders.append(holder)
    return replace(report, holders=tuple(sorted(holders, key=lambda holder: -holder.bytes))), unplaced


def _holders_by_key(report: Report) -> dict[_Key, Holder]:
    return {(holder.path, holder.function, holder.device): holder for holder in report.holders}


def _bytes(holders: dict[_Key, Holder], key: _Key) -> int:
    return holders[key].bytes if key in holders else 0


def _came_later(
    key: _Key, change: int, earlier: Sequence[Report], later: Sequence[Report], *, is_first: bool
) -> bool | None:
    """Whether the `later` cells made the change, and not the `earlier` ones. None if that cannot be told.

    It goes by which cells name the holder, or else by the counters. `is_first` says that no scan came before them.
    """
    if not change:
        return False
    path, _, device = key
    name = re.split(r"[.[]", path)[0]
    earlier, later = _without_commands(earlier), _without_commands(later)
    if not later:
        return False
    naming_earlier, naming_later = _naming(name, earlier), _naming(name, later)
    if is_first and not any(name in bound_names(report.cell.source or "") for report in (*earlier, *later)):
        # The variable is older than the recording.
        return None if naming_later and _could_explain(naming_later, device, change) else False
    if bool(naming_earlier) != bool(naming_later):
        return bool(naming_later)
    could_earlier = _could_explain(naming_earlier or earlier, device, change)
    could_later = _could_explain(naming_later or later, device, change)
    return could_later if could_earlier != could_later else None


def _without_commands(reports: Sequence[Report]) -> list[Report]:
    return [report for report in reports if not is_own_command(report.cell.source)]


def _naming(name: str, reports: Sequence[Report]) -> list[Report]:
    return [report for report in reports if name in identifiers(report.cell.source)]


def _could_explain(reports: Sequence[Report], device: str, change: int) -> bool:
    """Whether the counters moved by at least half of the change in these cells."""
    moved_bytes = sum(abs(report.memory[device].change or 0) for report in reports if device in report.memory)
    return 2 * moved_bytes >= change
