"""The holders at the end of a cell that was not scanned, from the scans before and after it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from jupyter_gpumem.advisor.source.identifiers import identifiers
from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.model.report import Holder, Report
from jupyter_gpumem.recording.follow_up.same_cell import bound_names

_Key = tuple[str, str | None, str]


def with_own_holders(reports: Sequence[Report], at: int) -> tuple[Report, list[str]]:
    """The report at that index, and the paths whose change could not be put before or after its end."""
    report = reports[at]
    end = next((index for index in range(at, len(reports)) if reports[index].is_scanned), at)
    if end == at:
        return report, []
    start = next((index for index in reversed(range(at)) if reports[index].is_scanned), -1)
    old, new = (
        {(holder.path, holder.function, holder.device): holder for holder in one.holders}
        for one in (report, reports[end])
    )
    holders: list[Holder] = []
    unplaced = []
    for key in {**old, **new}:
        change = abs(_bytes(new, key) - _bytes(old, key))
        came_later = _came_later(key, change, reports[start + 1 : at + 1], reports[at + 1 : end + 1], start < 0)
        unplaced += [key[0]] * (came_later is None)
        holders += filter(None, [(new if came_later is False else old).get(key)])
    return replace(report, holders=tuple(sorted(holders, key=lambda holder: -holder.bytes))), unplaced


def _bytes(holders: dict[_Key, Holder], key: _Key) -> int:
    return holders[key].bytes if key in holders else 0


def _came_later(
    key: _Key, change: int, earlier: Sequence[Report], later: Sequence[Report], is_first: bool
) -> bool | None:
    """By which cells name the holder, or else by the counters. `is_first` says that no scan came before them."""
    if not change:
        return False
    name, device = re.split(r"[.[]", key[0])[0], key[2]
    sides = [[report for report in side if not is_own_command(report.cell.source)] for side in (earlier, later)]
    if not sides[1]:
        return False
    naming = [[report for report in side if name in identifiers(report.cell.source)] for side in sides]
    named = list(map(bool, naming))
    suspects = naming if any(named) else sides
    could = [
        2 * sum(abs(report.memory[device].change or 0) for report in side if device in report.memory) >= change
        for side in suspects
    ]
    if is_first and not any(name in bound_names(report.cell.source or "") for side in sides for report in side):
        return None if named[1] and could[1] else False  # it is older than the recording
    return next((signs[1] for signs in (named, could) if signs[0] != signs[1]), None)
