"""Frames for every open panel: several a second while a cell runs, one when it ends, and none in between."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import TYPE_CHECKING

from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.model.crash import Crash
from jupyter_gpumem.model.report import Live, Report
from jupyter_gpumem.panel import frame
from jupyter_gpumem.panel.curve import RecentSamples
from jupyter_gpumem.panel.protocol import Details, Frame
from jupyter_gpumem.panel.retry import retry_offer

if TYPE_CHECKING:
    from jupyter_gpumem.recording.recorder import Recorder

# A frame's details are the same object for as long as they do not change.
Watcher = Callable[[Frame], None]

_INTERVAL_S = 0.3


class Feed:
    """Without a watcher it has no thread and is not subscribed. Watchers come and go on the main thread."""

    THREAD = "gpumem-panel"

    def __init__(self, recorder: Recorder, crash: Callable[[], Crash | None]) -> None:
        self._recorder, self._crash = recorder, crash
        self._watchers: list[Watcher] = []
        self._lock = threading.RLock()
        self._busy = threading.Event()
        self._stop: Callable[[], None] | None = None
        self._trail = RecentSamples()
        self._grown: dict[object, Report] = {}  # the latest run of each cell, if that grew
        self._last: Report | None = None
        self._details: tuple[object, Details] | None = None

    def watch(self, watcher: Watcher) -> None:
        """Also sends the present frame, so a watcher that is already known can use this to catch up."""
        with self._lock:
            if watcher not in self._watchers:
                self._watchers.append(watcher)
        if self._stop is None:
            self._stop = self._start()
        if self._recorder.snapshot is None:  # loaded late, the panel would claim that there are no large variables
            self._recorder.inspect()
        self._follow(self._publish(only=watcher))

    def refresh(self) -> None:
        """After a button has changed something."""
        if self._watchers:
            self._publish()

    def send_once(self, watcher: Watcher) -> None:
        """The present frame of a running cell, from any thread."""
        with self._lock:
            if self._recorder.run is not None:
                self._publish(only=watcher)

    def unwatch(self, watcher: Watcher) -> None:
        with self._lock:
            if watcher in self._watchers:
                self._watchers.remove(watcher)
        if self._stop and not self._watchers:
            self._stop()
            self._stop = None

    def _start(self) -> Callable[[], None]:
        stopped = threading.Event()

        def tick() -> None:
            while self._busy.wait() and not stopped.wait(_INTERVAL_S):
                # A traceback from this thread would land in the user's cell. A lasting fault comes up again at the
                # cell's end, where the recorder reports it.
                with suppress(Exception), self._lock:
                    if self._busy.is_set():
                        self._publish()

        # On ipykernel 7.0 a comm cannot send without the main thread's context.
        thread = threading.Thread(target=copy_context().run, args=(tick,), name=self.THREAD, daemon=True)
        thread.start()
        unsubscribe = self._recorder.subscribe(self._on_event)

        def stop() -> None:
            unsubscribe()
            stopped.set()
            self._busy.set()
            thread.join(timeout=2)
            self._busy.clear()

        return stop

    def _on_event(self, event: str) -> None:
        # A scan of the running cell comes while the cell's thread waits, perhaps with our lock.
        # The next tick finds its results anyway.
        if event == "start":
            self._busy.set()
        elif event == "finish":
            self._busy.clear()
            self._follow(self._publish())

    def _follow(self, live: Live) -> None:
        """Tick on if this is inside a cell: the one that opens a panel, or the one around a nested `run_cell`."""
        if live.running:
            self._busy.set()

    def _publish(self, only: Watcher | None = None) -> Live:
        with self._lock:
            live, reports = self._recorder.live(), self._recorder.reports
            self._trail.add(live)
            self._take_in(reports)
            crash, always_report = self._crash(), self._recorder.options.always_report
            retry = retry_offer(self._recorder)
            scanned = (live.holders, live.findings, live.followed, live.truncated)
            basis = (scanned, id(self._last), id(crash), always_report, retry)
            if self._details is None or self._details[0] != basis:
                grown = self._grown.values()
                details = frame.details(live, grown, self._last, crash, always_report=always_report, retry=retry)
                self._details = (basis, details)
            last = self._last.cell if self._last else None
            now = frame.now(live, last, lambda device: self._trail.curve(device, reports, live))
            for watcher in [only] if only else self._watchers:
                watcher({"now": now, "details": self._details[1]})
            return live

    def _take_in(self, reports: list[Report]) -> None:
        start = end = len(reports)
        while start and reports[start - 1] is not self._last:
            start -= 1
        for report in reports[start:end]:
            cell = report.cell.id or report.cell.source
            self._grown.pop(cell, None)
            if frame.growth(report) and not is_own_command(report.cell.source):
                self._grown[cell] = report
            self._last = report
