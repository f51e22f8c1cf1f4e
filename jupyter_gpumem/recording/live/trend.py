"""Decides from the scans so far whether one holder is taking the running cell to the limit."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.report import RAM, EarlyWarning, Finding, Usage

if TYPE_CHECKING:
    from jupyter_gpumem.model.holdings import Holding

# Of the room that the cell began with, how much growth must have used. Without a known fault it may well level off.
_SHARE_WITH_A_FAULT = 0.1
_SHARE_WITHOUT = 0.4
_LEAST_SCANS = 3


class _Point(NamedTuple):
    seconds: float
    levels: Mapping[str, int]
    sizes: Mapping[tuple[str, str], int]  # by holder and device
    droppable: Mapping[str, int]
    bounded_bytes: int  # of RAM, in weights and in one forward pass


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
        sizes |= {
            (finding.holder, finding.device): finding.bytes for finding in findings if finding.holder and finding.bytes
        }
        droppable = {device: usage.droppable or 0 for device, usage in memory.items()}
        bounded = sum(holding.owned.get(RAM, 0) for holding in snapshot.holdings if _is_bounded(holding))
        self._points.append(_Point(seconds, snapshot.levels, sizes, droppable, bounded))
        warnings = filter(None, (self._warning(device, usage, findings) for device, usage in memory.items()))
        return min(warnings, key=lambda warning: warning.seconds_left, default=None)

    @property
    def is_about_to_end(self) -> bool:
        """Whether a model or one forward pass explains how RAM grew between the last two scans."""
        points = list(self._points)[-2:]
        if len(points) < 2:
            return False
        before, last = points
        growth = last.levels.get(RAM, 0) - before.levels.get(RAM, 0)
        return 2 * (last.bounded_bytes - before.bounded_bytes) > growth > 0

    def has_seen(self, seconds: float) -> bool:
        """Whether there has been a scan since then. During a long call into C there is none."""
        return bool(self._points) and self._points[-1].seconds >= seconds

    def is_growing(self, warning: EarlyWarning | None) -> bool:
        """Whether its holder grew between the last two scans."""
        if warning is None or warning.holder is None or len(self._points) < 2:
            return False
        key = (warning.holder, warning.device)
        return self._points[-1].sizes.get(key, 0) > self._points[-2].sizes.get(key, 0)

    def _warning(self, device: str, usage: Usage, findings: Sequence[Finding]) -> EarlyWarning | None:
        points = [point for point in self._points if device in point.levels]
        if len(points) < _LEAST_SCANS or not usage.limit or usage.metered is None or usage.change is None:
            return None
        first, before, last = points[-_LEAST_SCANS], points[-2], points[-1]
        growth = last.levels[device] - first.levels[device]
        # Reading a mapped file raises RSS too, but the system takes those pages back when it needs them.
        if 2 * (last.droppable.get(device, 0) - first.droppable.get(device, 0)) > growth:
            return None
        if growth <= 0 or last.seconds <= before.seconds:
            return None
        holder, fault = _main_grower(device, first, last, findings)
        if holder is None:
            return None
        rate = growth / (last.seconds - first.seconds)
        is_slowing = (last.levels[device] - before.levels[device]) / (last.seconds - before.seconds) < rate / 2
        left = max(0, usage.limit - usage.metered + (usage.droppable or 0))
        share = _SHARE_WITH_A_FAULT if fault and fault.severity == "warning" else _SHARE_WITHOUT
        if is_slowing or usage.change < share * (left + usage.change):
            return None
        return EarlyWarning(
            device, holder, bytes_per_second=round(rate), seconds_left=left / rate, limit=usage.limit, finding=fault
        )


def _main_grower(
    device: str, first: _Point, last: _Point, findings: Sequence[Finding]
) -> tuple[str | None, Finding | None]:
    """A holder that explains at least half of the growth, with its finding. One that has a finding is preferred."""
    growth = last.levels[device] - first.levels[device]
    grown = {path: size - first.sizes.get((path, on), size) for (path, on), size in last.sizes.items() if on == device}
    for finding in findings:
        if finding.device == device and 2 * grown.get(finding.holder or "", 0) >= growth:
            return finding.holder, finding
    holder = max(grown, key=grown.__getitem__, default=None)
    if holder is None or 2 * grown[holder] < growth:
        return None, None
    return holder, None


def _is_bounded(holding: Holding) -> bool:
    is_one_pass = holding.graph is not None and holding.graph.passes == 1
    return is_one_pass or (holding.is_model and bool(holding.weight_bytes))
