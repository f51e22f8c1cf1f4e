"""Decides when a running cell is heading for the limit, from the scans taken so far."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.report import EarlyWarning, Finding, Usage

# Of the room that the cell began with, how much growth must have used. Without a known fault it may well level off.
_SHARE_WITH_A_FAULT = 0.1
_SHARE_WITHOUT = 0.4
_LEAST_SCANS = 3


class _Point(NamedTuple):
    seconds: float
    levels: Mapping[str, int]
    sizes: Mapping[tuple[str, str], int]  # by holder and device
    droppable: Mapping[str, int]


class Trend:
    def __init__(self) -> None:
        self._points: deque[_Point] = deque(maxlen=5)

    def add(
        self, seconds: float, snapshot: Snapshot, findings: Sequence[Finding], memory: Mapping[str, Usage]
    ) -> EarlyWarning | None:
        # Loading a model and one long forward pass grow steadily too, and then stop.
        sizes = {
            (holding.path, device): size
            for holding in snapshot.holdings
            if not holding.weight_bytes and holding.root.kind != "temporary"
            for device, size in holding.owned.items()
        }
        sizes |= {(it.holder, it.device): it.bytes for it in findings if it.holder and it.bytes}
        droppable = {device: it.droppable or 0 for device, it in memory.items()}
        self._points.append(_Point(seconds, snapshot.levels, sizes, droppable))
        warnings = filter(None, (self._warning(device, usage, findings) for device, usage in memory.items()))
        return min(warnings, key=lambda it: it.seconds_left, default=None)

    def _warning(self, device: str, usage: Usage, findings: Sequence[Finding]) -> EarlyWarning | None:
        points = [it for it in self._points if device in it.levels]
        if len(points) < _LEAST_SCANS or not usage.limit or usage.metered is None or usage.change is None:
            return None
        first, before, last = points[-_LEAST_SCANS], points[-2], points[-1]
        growth = last.levels[device] - first.levels[device]
        # Reading a mapped file raises RSS too, but the system takes those pages back when it needs them.
        if 2 * (last.droppable.get(device, 0) - first.droppable.get(device, 0)) > growth:
            return None
        grown = {
            path: size - first.sizes.get((path, on), size) for (path, on), size in last.sizes.items() if on == device
        }
        fault = next(
            (it for it in findings if it.device == device and 2 * grown.get(it.holder or "", 0) >= growth), None
        )
        holder = fault.holder if fault else max(grown, key=grown.__getitem__, default=None)
        if growth <= 0 or holder is None or 2 * grown[holder] < growth or last.seconds <= before.seconds:
            return None
        rate = growth / (last.seconds - first.seconds)
        is_slowing = (last.levels[device] - before.levels[device]) / (last.seconds - before.seconds) < rate / 2
        left = max(0, usage.limit - usage.metered + (usage.droppable or 0))
        share = _SHARE_WITH_A_FAULT if fault and fault.severity == "warning" else _SHARE_WITHOUT
        if is_slowing or usage.change < share * (left + usage.change):
            return None
        return EarlyWarning(device, holder, round(rate), left / rate, usage.limit, fault)
