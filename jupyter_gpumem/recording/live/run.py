"""What is known about the cell that is running."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property

from jupyter_gpumem.model.evidence import Code, Snapshot
from jupyter_gpumem.model.report import Cell, EarlyWarning, Status
from jupyter_gpumem.probes import clock
from jupyter_gpumem.recording.lines.tracker import LineTracker
from jupyter_gpumem.recording.live.early_warning import Outlook
from jupyter_gpumem.recording.live.guard import Guard
from jupyter_gpumem.recording.live.pacing import Pacer
from jupyter_gpumem.recording.span import Span


@dataclass(kw_only=True)
class Run:
    code: Code
    thorough: bool  # the user asked for this cell's report
    span: Span
    pacer: Pacer
    graph_clock: int | None
    guard: Guard
    lines: LineTracker
    outlook: Outlook
    is_awaited: bool = False  # it will show whether a change has ended a finding
    was_scanned: bool = False  # at its end, or for a command
    inspected: bool = False  # a command in it asked for the present state
    recent_cells: int | None = None  # a command asks for the variables that so many cells have not read
    interruption: BaseException | None = None  # that arrived in our own code, and is due in the user's
    started: float = field(default_factory=clock.time)
    latest: Snapshot | None = None  # of the scans during the cell
    highest: dict[str, Snapshot] = field(default_factory=dict)  # the scan at which each device was fullest
    peak_saved_bytes: int | None = 0

    @property
    def early_warning(self) -> EarlyWarning | None:
        return self.outlook.warning

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.code.text))

    def cell(self, status: Status = "ok") -> Cell:
        code = self.code
        return Cell(
            code.execution_count,
            status=status,
            seconds=self.span.seconds,
            started=self.started,
            id=code.cell_id,
            source=code.text,
            is_whole=code.is_whole,
        )

    def add_scan(self, snapshot: Snapshot) -> None:
        self.latest = snapshot
        for device, level in snapshot.levels.items():
            if device not in self.highest or level > self.highest[device].levels[device]:
                self.highest[device] = snapshot
        self.peak_saved_bytes = larger(self.peak_saved_bytes, snapshot.saved_bytes)


def larger(one: int | None, other: int | None) -> int | None:
    return None if one is None or other is None else max(one, other)
