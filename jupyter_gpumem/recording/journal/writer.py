"""Keeps a journal up to date with the recorder."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping

from jupyter_gpumem.model.report import RAM, Report, Usage
from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.probes.counters.ram import available_bytes
from jupyter_gpumem.recording.journal import records
from jupyter_gpumem.recording.journal.file import JournalFile
from jupyter_gpumem.recording.journal.records import Counters, Seen
from jupyter_gpumem.recording.live.run import Run
from jupyter_gpumem.recording.recorder import Event, Recorder

# The counters are written whenever one has risen by this share, and otherwise at this interval.
_RISE = 0.01
_INTERVAL_S = 0.5
# The lines cost more, and are written each time the cell's peak of RAM has risen by this share of its rise so far.
_LINES_RISE, _FIRST_LINES_BYTES = 0.04, 32 * MIB


class Writer:
    """Only the process that made it writes: a forked worker has a copy of it, and of the descriptor."""

    def __init__(self, recorder: Recorder, file: JournalFile) -> None:
        self.failure: OSError | None = None
        self._recorder = recorder
        self._file: JournalFile | None = file
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._run: Run | None = None
        self._number = 0
        self._standing: tuple[object, bytes] = (None, b"")  # what the last report found, and that as JSON
        self._marks: dict[str, float] = {}  # the level of each device at which its counters are due
        self._due_s = 0.0
        self._lines_due_bytes = _FIRST_LINES_BYTES

    def on_event(self, event: Event) -> None:
        self._guarded({"start": self._begin, "scan": self._scanned, "finish": self._finish}.get(event))

    def on_sample(self) -> None:
        """On the sampler's thread, which goes on while the cell's thread is inside a long call."""
        if (run := self._run) is not None:
            latest = run.span.latest.items()
            has_risen = any(
                (reading.footprint or reading.level) >= self._marks.get(device, 0) for device, reading in latest
            )
            if has_risen or run.span.seconds >= self._due_s:
                self._guarded(self._count)

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                file, self._file, self._run = self._file, None, None
                if file is not None:
                    file.remove()

    def _guarded(self, write: Callable[[JournalFile], None] | None) -> None:
        if write is None or os.getpid() != self._pid:
            return
        with self._lock:
            try:
                if self._file is not None:
                    write(self._file)
            except OSError as error:
                # A journal that stopped in the middle of a cell would later blame that cell.
                self.failure = error.with_traceback(None)
                self.close()

    def _begin(self, file: JournalFile) -> None:
        if (run := self._recorder.run) is None:
            return
        last = self._recorder.reports[-1] if self._recorder.reports else Report(run.cell(), {})
        state = (last.holders, last.findings, last.graph.nodes, last.truncated)
        if state != self._standing[0]:
            standing = Seen(
                graph=last.graph,
                holders=last.holders,
                findings=tuple(finding for finding in last.findings if finding.standing),
                truncated=last.truncated,
                typed_keys=last.typed_keys,
            )
            self._standing = (state, records.seen_body(standing))
        self._number += 1
        line = records.running(self._number, run.code, run.started, _at_start(run, last.memory))
        file.begin(line + records.seen(self._number, self._standing[1]))
        self._run, self._due_s, self._lines_due_bytes = run, 0.0, _FIRST_LINES_BYTES

    def _scanned(self, file: JournalFile) -> None:
        if self._run is not None:
            live = self._recorder.live()
            body = records.seen_body(Seen(live.graph, live.holders, live.findings, live.truncated, live.typed_keys))
            file.update("seen", records.seen(self._number, body))
            self._count(file)

    def _count(self, file: JournalFile) -> None:
        if (run := self._run) is None or run is not self._recorder.run:
            return
        now = Counters(run.span.seconds, self._recorder.memory(run), _available_bytes())
        file.update("counters", records.counters(self._number, now))
        levels = {device: reading.footprint or reading.level for device, reading in run.span.latest.items()}
        self._marks = {device: level + max(MIB, level * _RISE) for device, level in levels.items()}
        self._due_s = run.span.seconds + _INTERVAL_S
        if (rise := run.span.peak(RAM) - run.span.before(RAM)) >= self._lines_due_bytes:
            self._lines_due_bytes = round(rise * (1 + _LINES_RISE))
            file.update("rises", records.rises(self._number, run.lines.so_far()))

    def _finish(self, file: JournalFile) -> None:
        run, self._run = self._run, None
        if run is not None:
            file.finish(records.finished(self._number, self._recorder.reports[-1]))


def _at_start(run: Run, earlier: Mapping[str, Usage]) -> dict[str, dict[str, object]]:
    """With the limits of the cell before, since reading them anew is too dear for every trivial cell."""
    memory: dict[str, dict[str, object]] = {}
    for device, reading in run.span.latest.items():
        memory[device] = {
            "before": reading.level,
            "after": reading.level,
            "rss" if device == RAM else "reserved": reading.footprint,
        }
        if known := earlier.get(device):
            memory[device].update(limit=known.limit, limit_source=known.limit_source)
    return memory


def _available_bytes() -> int | None:
    try:
        return available_bytes()
    except OSError:  # no file descriptor left, for one
        return None
