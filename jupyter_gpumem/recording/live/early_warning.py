"""Keeps the running cell's early warning: by its holder where scans show one, and otherwise by its line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.report import RAM, EarlyWarning, Finding, Line, Location, Usage
from jupyter_gpumem.probes.counters.limits import reachable_ram
from jupyter_gpumem.recording.lines.tracker import LineTracker
from jupyter_gpumem.recording.live.climb import LONG_SHARE, Climb, Mark
from jupyter_gpumem.recording.live.trend import Trend
from jupyter_gpumem.recording.span import Span

# Reading the lines costs time, so it waits until a warning is near.
_LINES_FROM_SHARE, _LINES_FROM_S = 0.6, 2.0
_LEAST_LINE_BYTES = 2**19
_CHILDREN_SHARE = 0.5  # of the latest growth, for child processes to be named
_SOONEST_REVIEW_S = 3.0
_ENDED_SHARE = 0.2  # of the pace that was warned of


@dataclass
class _Standing:
    """A warning, and what it takes to tell later whether it still holds."""

    warning: EarlyWarning
    seconds: float  # into the cell, when its figures were taken
    used: int
    highest: int  # since then
    pause_s: float = 0.0  # the longest that the growth had made

    @property
    def review_at_s(self) -> float:
        return self.seconds + max(_SOONEST_REVIEW_S, self.warning.seconds_left / 4, 2 * self.pause_s)


class Outlook:
    """For one cell. Scans and samples come on different threads, and a lost race costs one update."""

    def __init__(self, span: Span, lines: LineTracker, children_bytes: int) -> None:
        self._span, self._lines, self._children_bytes = span, lines, children_bytes
        self._trend = Trend()
        self._climb = Climb(self._mark(0.0))
        self._line_bytes: dict[Location, int] | None = None  # at the last mark
        self._growing_line: Line | None = None
        self._standing: _Standing | None = None
        self._by_holder: EarlyWarning | None = None  # from the scans, for as long as its holder grows

    @property
    def warning(self) -> EarlyWarning | None:
        standing = self._standing
        return standing.warning if standing else None

    def add_scan(self, snapshot: Snapshot, findings: Sequence[Finding], memory: Mapping[str, Usage]) -> None:
        warning = self._trend.add(self._span.seconds, snapshot, findings, memory)
        if warning or not self._trend.is_growing(self._by_holder):
            self._by_holder = warning
        if warning:
            self._stand_by(warning, self._standing.pause_s if self._standing else 0.0)

    def add_sample(self, children_bytes: int, configured_limit: int | None) -> None:
        """Nearly every sample ends after two comparisons."""
        self._children_bytes = children_bytes
        if self._used(RAM) >= self._climb.next_mark:
            mark = self._mark(self._span.seconds)
            if mark.used >= self._climb.next_mark:  # another thread may have added a lower reading meanwhile
                self._add_mark(mark, reachable_ram(configured_limit, mark.used))
        if standing := self._standing:
            self._review(standing)

    def _used(self, device: str) -> int:
        if (reading := self._span.latest.get(device)) is None:
            return 0
        return reading.needed + self._children_bytes if device == RAM else reading.level

    def _mark(self, seconds: float) -> Mark:
        ram = self._span.latest.get(RAM)
        return Mark(seconds, self._used(RAM), self._children_bytes, ram.requested if ram else None)

    def _stand_by(self, warning: EarlyWarning, pause_s: float) -> None:
        used = self._used(warning.device)
        self._standing = _Standing(warning, self._span.seconds, used, used, pause_s)

    def _add_mark(self, mark: Mark, limit: int) -> None:
        climb = self._climb
        climb.add(mark, limit)
        if climb.share < _LINES_FROM_SHARE:
            return
        pace, start = climb.pace(), climb.stretch()[0]
        is_due = climb.is_urgent() or (climb.is_steady() and not self._trend.is_about_to_end)
        if is_due or mark.seconds >= _LINES_FROM_S:
            self._note_lines(since_s=start.seconds)
        if not is_due:
            return
        seconds_left = max(0, limit - mark.used) / pace.bytes_per_second
        warning = EarlyWarning(
            RAM, holder=None, bytes_per_second=round(pace.bytes_per_second), seconds_left=seconds_left, limit=limit
        )
        by_holder = self._by_holder
        if mark.children - start.children >= _CHILDREN_SHARE * (mark.used - start.used):
            warning = replace(warning, is_in_children=True, running=self._lines.running_at())
        elif by_holder and by_holder.device == RAM and self._trend.has_seen(climb.stretch(LONG_SHARE)[0].seconds):
            warning = replace(warning, holder=by_holder.holder, finding=by_holder.finding)
        else:
            warning = replace(warning, line=self._growing_line)
        self._stand_by(warning, pace.longest_pause_s)

    def _note_lines(self, since_s: float) -> None:
        """Finds the line that has grown lately. A large load before it must not hide it."""
        lines = [line for line in self._lines.so_far() if line.device == RAM]
        before, self._line_bytes = self._line_bytes, {line.location: line.bytes for line in lines}
        if before is None:
            self._growing_line = next((line for line in lines if (line.seconds or 0) > since_s), None)
            return
        grown = {line: line.bytes - before.get(line.location, 0) for line in lines}
        largest = max(grown, key=grown.__getitem__, default=None)
        self._growing_line = largest if largest and grown[largest] >= _LEAST_LINE_BYTES else None

    def _review(self, standing: _Standing) -> None:
        """A warning that nothing has renewed gets fresh figures, or is withdrawn if the growth has ended."""
        warning, seconds = standing.warning, self._span.seconds
        standing.highest = max(standing.highest, self._used(warning.device))
        if seconds < standing.review_at_s:
            return
        rate = (standing.highest - standing.used) / (seconds - standing.seconds)
        if rate <= _ENDED_SHARE * warning.bytes_per_second:
            self._standing = None
            return
        left = warning.seconds_left * warning.bytes_per_second - (standing.highest - standing.used)
        warning = replace(warning, bytes_per_second=round(rate), seconds_left=max(0, left) / rate)
        self._standing = _Standing(warning, seconds, standing.highest, standing.highest, standing.pause_s)
