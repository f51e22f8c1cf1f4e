"""Every panel of one kernel. The widget libraries and the HTTP server are imported only on request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from jupyter_gpumem.panel.hosts.sidebar import Send, Sidebars
from jupyter_gpumem.panel.protocol import Answer, Request

if TYPE_CHECKING:
    from jupyter_gpumem.model.crash import Crash
    from jupyter_gpumem.model.report import Edit
    from jupyter_gpumem.panel.feed import Feed
    from jupyter_gpumem.panel.hosts.server import PanelServer
    from jupyter_gpumem.panel.hosts.widget import OutputPanel
    from jupyter_gpumem.recording.recorder import Recorder


class Panels:
    def __init__(
        self,
        recorder: Recorder,
        *,
        on_colab: bool,
        meta: dict[str, Any],
        send: Send,
        requesting_client: Callable[[], str | None],
        answer: Callable[[Request], Answer],
        crash: Callable[[], Crash | None],
    ) -> None:
        """`meta` and `send` are the kernel's ends of the line to the sidebar. `answer` does what a button asks."""
        self.on_colab = on_colab
        self.instance = uuid4().hex  # from it a page can tell which kernel a panel or a request belongs to
        self._requesting_client = requesting_client
        self._recorder, self._press, self._crash = recorder, answer, crash
        self.sidebars = Sidebars(self.instance, meta, send, recorder, lambda: self._feed, self._answer)
        self._outputs: dict[bool, OutputPanel] = {}
        self._server: PanelServer | None = None

    @cached_property
    def _feed(self) -> Feed:
        from jupyter_gpumem.panel.feed import Feed

        return Feed(self._recorder, self._crash)

    def _answer(self, request: Request) -> Answer:
        """The panels have their new frame by the time that the answer arrives."""
        answer = self._press(request)
        self._feed.refresh()
        self.sidebars.send_badges(0)
        return answer

    def write_edits(self, edits: Sequence[Edit]) -> bool:
        """Asks the notebook that started the running execution to put the edits into its cells.

        False if that front end has no Lab extension. True does not say that they were written: the page leaves
        alone a cell that no longer has the edit's `original`, and offers the code to copy.
        """
        client = self._requesting_client()
        return client is not None and self.sidebars.write_edits(client, edits)

    @property
    def is_serving(self) -> bool:
        return self._server is not None

    def show_widget(self, *, narrow: bool) -> None:
        from jupyter_gpumem.panel.hosts.widget import OutputPanel

        if narrow not in self._outputs:
            # Colab drops a widget's updates from other threads, and would then miss what they changed.
            self._outputs[narrow] = OutputPanel(
                self.instance, self._feed, self._answer, narrow=narrow, ticks=not self.on_colab
            )
        self._outputs[narrow].show()

    def show_live_page(self) -> None:
        """On Colab. Raises OSError when no port can be opened."""
        from jupyter_gpumem.panel.hosts import colab
        from jupyter_gpumem.panel.hosts.server import PanelServer

        self._server = self._server or PanelServer(self._feed)
        colab.show_live_page(self._server.port, self._server.path)

    def close_outputs(self) -> None:
        while self._outputs:
            self._outputs.popitem()[1].close()
        if self._server:
            self._server.close()
            self._server = None

    def close(self) -> None:
        self.close_outputs()
        self.sidebars.close()
