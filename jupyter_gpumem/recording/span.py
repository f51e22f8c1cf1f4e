"""The counters over one cell: where they began, and how high they went."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from jupyter_gpumem.model.report import RAM, Usage
from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.counters.reading import Peak, Reading

Readings = Mapping[str, Reading]

_UNUSED = Reading(0, 0, 0, 0)  # a device whose runtime starts during the cell had nothing allocated before it
_NEGLIGIBLE_SLACK_BYTES = 4 * MIB
_CLIMB_BYTES = 4 * MIB
_MOVE_BYTES = MIB


class Span:
    """The sampler and the main thread both add readings. A lost race costs one sample of a lower bound."""

    def __init__(self, first: Readings) -> None:
        self.started = clock.monotonic()
        self.latest = first
        self._climbed = self.started
        self._climbed_to = {device: reading.level for device, reading in first.items()}
        self._moved, self._moved_to = self.started, dict(self._climbed_to)
        self._first = first
        self._peaks = {device: reading.level for device, reading in first.items()}
        self._high_water = {device: reading.high_water for device, reading in first.items()}
        self._was_reset: set[str] = set()
        self._followed: set[str] = set()  # the devices whose every allocation was seen
        self._slack = _slack(first[RAM]) if RAM in first else 0

    @property
    def seconds(self) -> float:
        return clock.monotonic() - self.started

    @property
    def levels(self) -> dict[str, int]:
        return {device: reading.level for device, reading in self.latest.items()}

    @property
    def in_use(self) -> list[str]:
        return [device for device, reading in self.latest.items() if reading.level or reading.high_water]

    @property
    def since_high_s(self) -> float:
        """Since the cell began, or last reached a new high."""
        return clock.monotonic() - self._climbed

    @property
    def still_s(self) -> float:
        """For how long no counter has moved, up or down."""
        return clock.monotonic() - self._moved

    def before(self, device: str) -> int:
        return self._first.get(device, _UNUSED).level

    def before_without_imports(self, device: str) -> int:
        first = self._first.get(device, _UNUSED)
        return first.level - first.imported

    @property
    def imported_bytes(self) -> int:
        """Since recording began."""
        return self.latest.get(RAM, _UNUSED).imported

    def add(self, readings: Readings) -> None:
        self.latest = readings
        for device, reading in readings.items():
            peak = max(self._peaks.get(device, 0), reading.level)
            if device == RAM:
                self._slack = max(self._slack, _slack(reading))
            elif reading.high_water is not None and reading.high_water != (old := self._high_water.get(device) or 0):
                # Whether the counter rose or the user reset it, its new value was reached in this cell.
                peak = max(peak, reading.high_water)
                if reading.high_water < old:
                    self._was_reset.add(device)
                self._high_water[device] = reading.high_water
            self._peaks[device] = peak
            if abs(reading.level - self._moved_to.get(device, 0)) >= _MOVE_BYTES:
                self._moved, self._moved_to[device] = clock.monotonic(), reading.level
            if peak >= self._climbed_to.get(device, 0) + _CLIMB_BYTES:
                self._climbed, self._climbed_to[device] = clock.monotonic(), peak

    def add_peaks(self, peaks: Mapping[str, Peak]) -> None:
        for device, peak in peaks.items():
            self._peaks[device] = max(self._peaks[device], peak.bytes)
            if peak.is_exact:
                self._followed.add(device)

    def peak(self, device: str) -> int:
        peak = self._peaks.get(device, 0)
        if device != RAM or RAM not in self._first:
            return peak
        # The system's mark is one of RSS, which includes whatever malloc had free at that moment.
        old, new = self._first[RAM].high_water or 0, self.latest.get(RAM, _UNUSED).high_water or 0
        return max(peak, new - self._slack) if 0 < old < new else peak

    def usage(self, device: str, described: Usage) -> Usage:
        if device == RAM and RAM not in self._first:
            return replace(described, after=self.latest[RAM].level)
        first, last, peak = self._first.get(device, _UNUSED), self.latest[device], self.peak(device)
        old, new = first.high_water, last.high_water
        exact = False
        if old is not None and new is not None and device not in self._was_reset:
            if device == RAM:
                exact = new > old and self._slack < _NEGLIGIBLE_SLACK_BYTES
            elif first.ever_allocated is not None and last.ever_allocated is not None:
                exact = new > old or peak >= min(old, first.level + last.ever_allocated - first.ever_allocated)
            else:
                exact = new > old or peak >= old
        if last.failures is not None:
            described = replace(described, caught_errors=max(0, last.failures - (first.failures or 0)))
        return replace(
            described, before=first.level, after=last.level, peak=peak, peak_exact=exact or device in self._followed
        )


def _slack(reading: Reading) -> int:
    return (reading.footprint or reading.level) - reading.level
