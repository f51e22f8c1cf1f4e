"""The kernel's end of the JupyterLab sidebar. `labextension/src/lab/link.ts` is the other.

A request from the browser waits behind every queued cell, so a sidebar cannot wait for `%load_ext` and then ask for
figures. It leaves word as soon as it connects: a silent request sets `shell.meta["gpumem_sidebars"][its id]` to
whether it is open, and calls `shell.meta["gpumem_greet"]` if that exists. A button's request is a silent call of
`shell.meta["gpumem_ask"]`. A sidebar's id starts with that of its notebook's connection to the kernel, and a space.

The kernel answers with `comm_msg` messages that belong to no open comm, which other clients ignore. A page that has
been reloaded knows no comm, but sees them all the same.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jupyter_gpumem.panel.protocol import (
    ASK_KEY,
    COMM_ID,
    GREET_KEY,
    SIDEBARS_KEY,
    Answer,
    Details,
    Frame,
    Request,
    SidebarMessage,
)
from jupyter_gpumem.probes import clock

if TYPE_CHECKING:
    from jupyter_gpumem.model.report import Edit
    from jupyter_gpumem.panel.feed import Feed
    from jupyter_gpumem.recording.recorder import Recorder

Send = Callable[[str, Mapping[str, object]], None]  # takes a comm's id and the data

_MOST_BADGES = 500
# A page that reloads during a cell cannot ask for the details, so they are repeated. Less often in a long cell,
# because the server stores every message for as long as no browser is connected.
_REPEAT_S, _LONGEST_REPEAT_S, _REPEAT_GROWTH = 2.0, 30.0, 1.05
_PREVIEW_AFTER_S, _PREVIEW_S, _SLOWEST_PREVIEW_S = 2.0, 0.45, 5.0


class Sidebars:
    def __init__(
        self,
        instance: str,
        meta: dict[str, Any],
        send: Send,
        recorder: Recorder,
        feed: Callable[[], Feed],
        answer: Callable[[Request], Answer],
    ) -> None:
        self._instance, self._answer = instance, answer
        self._meta, self._send_comm_message, self._recorder, self._feed = meta, send, recorder, feed
        self._unsubscribe: Callable[[], None] | None = None
        self._sent_details: Details | None = None
        self._repeat_s, self._repeat_at = _REPEAT_S, 0.0
        self._preview_at_s = _PREVIEW_AFTER_S  # of the running cell's age

    def connect(self) -> None:
        self._meta[GREET_KEY] = self._greet
        self._meta[ASK_KEY] = lambda request: self._send({"answer": self._answer(request)})
        if self._known:
            self._greet()

    def open(self) -> bool:
        """Opens the sidebar on every page that has one, and says whether there is any."""
        if self._known:
            # The pages' own word that they are open would wait behind any queued cells.
            self._known.update(dict.fromkeys(self._known, True))
            self._send({"open": True})
            self._greet()
        return bool(self._known)

    def write_edits(self, client: str, edits: Sequence[Edit]) -> bool:
        """Says whether that connection is a notebook with our extension."""
        if not any(sidebar.startswith(f"{client} ") for sidebar in self._known):
            return False
        from jupyter_gpumem.panel.findings import edit_for_view

        self._send({"kept": {"client": client, "edits": [edit_for_view(edit) for edit in edits]}})
        return True

    def close(self) -> None:
        self._meta.pop(GREET_KEY, None)
        self._meta.pop(ASK_KEY, None)
        if self._unsubscribe:
            self._feed().unwatch(self._on_frame)
            self._unsubscribe()
            self._send({"unloaded": True})

    @property
    def _known(self) -> dict[str, bool]:
        known: dict[str, bool] = self._meta.get(SIDEBARS_KEY, {})
        return known

    def _greet(self) -> bool:
        if self._unsubscribe is None:
            self._unsubscribe = self._recorder.subscribe(self._on_event)
            self._recorder.on_sample(self._preview)
        if any(self._known.values()):
            self._sent_details = None
            self._feed().watch(self._on_frame)
        else:
            self._feed().unwatch(self._on_frame)
            self._send({"paused": True})
        self.send_badges(_MOST_BADGES)
        return True

    def _on_event(self, event: str) -> None:
        if event == "finish" and self._known:
            self._repeat_s = _REPEAT_S
            self.send_badges(1)
            if self._preview_at_s > _PREVIEW_AFTER_S:
                self._preview_at_s = _PREVIEW_AFTER_S
                self._send({"paused": True})

    def _preview(self) -> None:
        """A sidebar that is opened during a long cell cannot say so, and people open it just then."""
        run = self._recorder.run
        if run is not None and run.span.seconds >= self._preview_at_s and self._known and not any(self._known.values()):
            age_s = run.span.seconds
            self._preview_at_s = age_s + min(_SLOWEST_PREVIEW_S, max(_PREVIEW_S, age_s / 200))
            self._feed().send_once(self._on_frame)

    def _on_frame(self, shown: Frame) -> None:
        if shown["details"] is self._sent_details and clock.monotonic() < self._repeat_at:
            self._send({"now": shown["now"]})
            return
        self._sent_details = shown["details"]
        self._repeat_at = clock.monotonic() + self._repeat_s
        self._repeat_s = min(self._repeat_s * _REPEAT_GROWTH, _LONGEST_REPEAT_S)
        self._send({"now": shown["now"], "details": shown["details"]})

    def send_badges(self, count: int) -> None:
        """Sends the badges of the latest cells, the number of warnings for the icon, and the offer of a retry."""
        if not self._known:
            return
        from jupyter_gpumem.panel import frame
        from jupyter_gpumem.panel.retry import retry_offer

        reports = self._recorder.reports[-count:] if count else []
        findings = self._recorder.open_findings
        latest = {report.cell.id: report for report in reports if report.cell.id}
        self._send(
            {
                "instance": self._instance,
                "badges": [frame.badge(cell_id, report) for cell_id, report in latest.items()],
                "warnings": findings.warnings if findings else 0,
                "retry": retry_offer(self._recorder),
            }
        )

    def _send(self, data: SidebarMessage) -> None:
        self._send_comm_message(COMM_ID, data)
