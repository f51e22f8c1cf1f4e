"""The one output that shows a running cell's early warning, and that comes back when the cell clears its output."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from uuid import uuid4

from jupyter_gpumem.probes import clock
from jupyter_gpumem.shell import ipython_compat
from jupyter_gpumem.shell.output.show import Output, announce, joined

_WHAT = "The early warning"
_BLANK = {"text/plain": ""}
_UPDATE_EVERY_S = 0.5
_SHOW_EVERY_S = 0.01  # however often the cell clears its output
_PATIENCE_S = 1.5  # for a moment at which a new output disturbs nothing
_IN_CELL: frozenset[int] = frozenset()
_ENDS_A_WAIT = ("stream", "display_data", "execute_result", "error")


class EarlyNotice:
    """Safe from any thread. From its first output until `close`, it watches what the kernel sends to the notebook.

    It must be made in the context of its cell.
    """

    def __init__(self, publisher: Any, contained: Callable[[str], AbstractContextManager[None]]) -> None:
        self._publisher, self._contained = publisher, contained
        self._lock = threading.RLock()
        self._wanted: Output | None = None
        self._sent: Output | None = None
        self._sent_at = self._shown_at = -float("inf")
        self._missing_since = clock.monotonic()
        self._display_id: str | None = None  # of the output that is on the screen
        self._place: frozenset[int] | None = _IN_CELL  # the Output widgets that captured it; None if that is unsure
        # Where a `clear_output(wait=True)` waits for the next output, with the id of ours if it will remove that.
        self._waiting: dict[frozenset[int], str | None] = {}
        self._stop_watching: Callable[[], None] | None = None
        self._send_directly = ipython_compat.direct_display(publisher)
        self._is_closed = False

    @property
    def is_warning(self) -> bool:
        return self._wanted is not None

    def show(self, output: Output | None) -> None:
        """Called after each sample. None withdraws the warning."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._is_closed:
                self._wanted = output
                self._refresh()
        finally:
            self._lock.release()

    def close(self, last: Sequence[Output] = ()) -> bool:
        """Takes the warning away. True if `last` has taken its place, since a new output would wipe the user's."""
        with self._lock:
            self._is_closed = True
            try:
                self._update(_BLANK)  # which also sends what the cell has printed
                if not last or self._display_id is None or self._waiting.get(_IN_CELL) != self._display_id:
                    return False
                self._update(joined(last))
                return True
            finally:
                if self._stop_watching:
                    self._stop_watching()
                self._display_id = self._stop_watching = None

    def _refresh(self) -> None:
        now = clock.monotonic()
        if self._display_id and (self._wanted or _BLANK) != self._sent and now - self._sent_at >= _UPDATE_EVERY_S:
            self._update(self._wanted or _BLANK)
        if self._wanted is None or (self._display_id and self._place == _IN_CELL):
            self._missing_since = now
            return
        is_good_moment = _IN_CELL not in self._waiting and ipython_compat.capturing_widgets() == _IN_CELL
        if is_good_moment or (self._display_id is None and now - self._missing_since >= _PATIENCE_S):
            self._display()

    def _display(self) -> None:
        if self._wanted is None or self._is_closed or clock.monotonic() - self._shown_at < _SHOW_EVERY_S:
            return
        if self._stop_watching is None:
            self._stop_watching = ipython_compat.watch_outputs(self._publisher, self._after_output, self._around_clear)
        self._update(_BLANK)  # of one that a widget has captured
        place, display_id = ipython_compat.capturing_widgets(), uuid4().hex
        if self._send_directly:
            self._send_directly(self._wanted, display_id)
        else:
            announce(self._publisher, self._wanted, display_id)
        self._display_id, self._sent = display_id, self._wanted
        self._place = place if place == ipython_compat.capturing_widgets() else None
        self._sent_at = self._shown_at = clock.monotonic()

    def _update(self, output: Output) -> None:
        if display_id := self._display_id:
            announce(self._publisher, output, display_id, update=True)
            self._sent, self._sent_at = output, clock.monotonic()

    def _after_output(self, kind: str) -> None:
        """It waits for no lock, since whoever holds that may be waiting for the thread that sends printed text."""
        if kind not in _ENDS_A_WAIT or not self._waiting:
            return
        with self._contained(_WHAT):
            removed = self._waiting.pop(ipython_compat.capturing_widgets(), None)
            if removed is None or removed != self._display_id:
                return
            self._display_id, self._missing_since = None, clock.monotonic()
            if self._lock.acquire(blocking=False):
                try:
                    self._display()
                finally:
                    self._lock.release()

    @contextmanager
    def _around_clear(self, *, waits: bool) -> Iterator[None]:
        """`clear_output(wait=True)` takes effect at the next output, which must be the user's. So ours goes first."""
        with self._lock:
            place = _IN_CELL
            with self._contained(_WHAT):
                place = ipython_compat.capturing_widgets()
                if waits and place not in self._waiting and self._is_missing_from(place):
                    self._display()
            yield
            with self._contained(_WHAT):
                self._after_clear(place, waits=waits)

    def _is_missing_from(self, place: frozenset[int]) -> bool:
        """A widget gets it only if the cell's own output was out of reach, as in a loop inside `with output:`."""
        return self._display_id is None and (place == _IN_CELL or place == self._place)

    def _after_clear(self, place: frozenset[int], *, waits: bool) -> None:
        is_hit = self._place in (None, place)
        if self._place is None:  # it may have survived this clear, and must not show twice
            self._update(_BLANK)
            self._display_id, self._place = None, place
        if waits:
            self._waiting[place] = self._display_id if is_hit else None
            return
        self._waiting.pop(place, None)
        if is_hit:
            self._display_id, self._missing_since = None, clock.monotonic()
            self._display()
