"""Watches the running cell: samples the counters, and has the cell's own thread scan memory or stop."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType

from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.probes.counters.limits import reachable_ram
from jupyter_gpumem.probes.devices import Devices
from jupyter_gpumem.probes.frames import Stack, running_stack
from jupyter_gpumem.recording.live.interrupter import Interrupter, is_good_moment
from jupyter_gpumem.recording.live.run import Run
from jupyter_gpumem.recording.live.sampler import SHORTEST_WAIT_S, Sampler
from jupyter_gpumem.recording.options import Options
from jupyter_gpumem.recording.snapshots.roots import Workspace


class Monitor:
    def __init__(
        self,
        devices: Devices,
        workspace: Workspace,
        options: Options,
        scan: Callable[[Run, Stack], None],
        contained: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._devices, self._workspace, self._options = devices, workspace, options
        self._scan, self._contained = scan, contained
        self.listeners: list[Callable[[], None]] = []
        self._run: Run | None = None
        self._may_interrupt = False
        self._interrupter = Interrupter(self._visit)
        self._sampler = Sampler(self._tick)

    def start(self, run: Run) -> None:
        self._run, self._may_interrupt = run, threading.current_thread() is threading.main_thread()
        self._sampler.wake()

    def stop(self) -> None:
        self._run = None
        self._sampler.rest()

    def close(self) -> None:
        self._run = None
        self._sampler.close()
        self._interrupter.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        may_interrupt, self._may_interrupt = self._may_interrupt, False
        try:
            yield
        finally:
            self._may_interrupt = may_interrupt

    def _tick(self) -> float:
        if (run := self._run) is None:
            return SHORTEST_WAIT_S
        with self._contained("Sampling"), suppress(MemoryError):
            run.span.add(self._devices.read(exact=False))
            rss = run.span.latest[RAM].footprint if self._options.guard and RAM in run.span.latest else None
            must_stop = rss is not None and run.guard.watch(rss, reachable_ram(self._options.ram_limit, rss))
            if self._may_interrupt and (must_stop or run.pacer.is_due()):
                self._interrupter.request()
            for listener in self.listeners:
                listener()
        return SHORTEST_WAIT_S if self._options.guard else run.pacer.wait_s

    def _visit(self, frame: FrameType) -> None:
        run, error = self._run, None
        if run is None or not self._may_interrupt:
            return
        with self.paused(), self._contained("The scan during the cell"), suppress(MemoryError):
            stack = self._workspace.from_users_code(running_stack(frame))
            if stack and is_good_moment(stack):
                error = run.guard.stop(stack)
                if error is None and sys.gettrace() is None:  # a debugger would step into us
                    run.span.add(self._devices.read(exact=False))
                    if run.pacer.is_due():
                        self._scan(run, stack)
        if error is not None:
            try:
                raise error
            finally:
                error = None  # or this frame and the error would keep each other, and the user's frames, alive
