"""The panel as an ipywidget. `labextension/src/widget.ts` is its other half."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import cast
from uuid import uuid4

from anywidget import AnyWidget
from IPython.display import display
from traitlets import Bool, Dict, Unicode

from jupyter_gpumem.panel.feed import Feed
from jupyter_gpumem.panel.frame import without_true_text
from jupyter_gpumem.panel.hosts.picture import picture_html, picture_text
from jupyter_gpumem.panel.hosts.scripts import script
from jupyter_gpumem.panel.protocol import Answer, Details, Frame, Request, WidgetMessage


class PanelWidget(AnyWidget):
    _esm = script("widget")
    now = Dict().tag(sync=True)
    details = Dict().tag(sync=True)
    instance = Unicode().tag(sync=True)
    narrow = Bool().tag(sync=True)
    picture_class = Unicode().tag(sync=True)


class OutputPanel:
    """The widget and its static picture, in as many outputs as `show` was called for.

    They are two outputs, because replacing a widget's output would rebuild its view after every cell.
    """

    def __init__(
        self, instance: str, feed: Feed, answer: Callable[[Request], Answer], *, narrow: bool, ticks: bool
    ) -> None:
        self._feed, self._answer, self._ticks = feed, answer, ticks
        self._name = f"gpumem-{uuid4().hex}"
        self._widget = PanelWidget(instance=instance, narrow=narrow, picture_class=self._name)
        self._displayed = False
        self._details: Details | None = None
        self._widget.on_msg(self._on_message)

    def show(self) -> None:
        self._feed.watch(self._on_frame)
        # ipywidgets 7 would ignore extra forms in the widget's own bundle, so this one is published raw.
        bundle, metadata = self._widget._repr_mimebundle_() or ({}, {})
        display({**bundle, "text/plain": "", "text/html": "<span></span>"}, metadata=metadata, raw=True)
        display(self._picture(), raw=True, display_id=self._name)
        self._displayed = True
        self._send_details()

    def close(self) -> None:
        self._feed.unwatch(self._on_frame)
        self._widget.layout.close()
        self._widget.close()

    def _on_message(self, widget: object, request: Request, buffers: object) -> None:
        if request:
            self._widget.send(WidgetMessage(answer=self._answer(request)))
        else:  # from a new view
            self._send_details()

    def _on_frame(self, shown: Frame) -> None:
        is_tick = threading.current_thread().name == Feed.THREAD
        if is_tick and not self._ticks:
            return
        self._widget.now = dict(shown["now"])
        if shown["details"] is not self._details:
            self._details = shown["details"]
            self._widget.details = dict(without_true_text(self._details))
            self._send_details()
        if self._displayed and not is_tick:
            display(self._picture(), raw=True, display_id=self._name, update=True)

    def _send_details(self) -> None:
        """With the code that the buttons apply and copy. Unlike the widget's state, a message is never saved."""
        if self._details is not None:
            self._widget.send(WidgetMessage(details=self._details))

    def _picture(self) -> dict[str, str]:
        shown = cast(Frame, self._widget.get_state(["now", "details"]))
        return {"text/plain": picture_text(shown), "text/html": picture_html(shown, self._name)}
