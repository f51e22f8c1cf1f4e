"""The live panel over HTTP, for Colab, whose port proxy answers while a cell runs.

It listens on loopback, answers GET alone, and serves nothing outside a path that holds a secret.
"""

from __future__ import annotations

import json
import threading
from hmac import compare_digest
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit
from uuid import uuid4

from jupyter_gpumem.panel.feed import Feed
from jupyter_gpumem.panel.hosts.scripts import script
from jupyter_gpumem.panel.protocol import Frame, PageUpdate

_LONGEST_WAIT_S = 20.0  # below the time after which proxies give up on a request
_PAGE = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><title>Memory</title>'
    '<body><script type="module" src="page.js"></script>'
)


# Not HTTPServer, which looks up the machine's name when it binds.
class PanelServer(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, feed: Feed) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.path = f"/gpumem-{uuid4().hex}/"
        self._feed = feed
        self._news = threading.Condition()
        self._frame: Frame | None = None
        self._version = self._details_version = 0
        self._closed = False
        self._thread = threading.Thread(target=self.serve_forever, name="gpumem-server", daemon=True)
        self._thread.start()
        feed.watch(self._on_frame)

    def close(self) -> None:
        self._feed.unwatch(self._on_frame)
        with self._news:
            self._closed = True
            self._news.notify_all()
        self.shutdown()
        self._thread.join()
        self.server_close()

    def frame_after(self, version: int) -> PageUpdate | None:
        """Waits for a newer frame, so that an idle kernel is not polled. None means that the panel has closed."""
        with self._news:
            self._news.wait_for(lambda: self._closed or self._version != version, _LONGEST_WAIT_S)
            if self._closed or self._frame is None:
                return None
            update: PageUpdate = {"version": self._version, "now": self._frame["now"]}
            if not self._details_version <= version <= self._version:
                update["details"] = self._frame["details"]
            return update

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A browser that goes away is no fault, and a traceback would land in the user's cell."""

    def _on_frame(self, shown: Frame) -> None:
        with self._news:
            self._version += 1
            if self._frame is None or shown["details"] is not self._frame["details"]:
                self._details_version = self._version
            self._frame = shown
            self._news.notify_all()


class _Handler(BaseHTTPRequestHandler):
    server: PanelServer
    timeout = 10

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        folder, _, name = url.path.rpartition("/")
        after = parse_qs(url.query).get("after", ["0"])[0]
        if not compare_digest(f"{folder}/".encode(), self.server.path.encode()):
            self.send_error(HTTPStatus.NOT_FOUND)
        elif name == "":
            self._answer("text/html", _PAGE)
        elif name == "page.js":
            self._answer("text/javascript", script("page"))
        elif name != "frame" or not (after.isdecimal() and len(after) < 20):
            self.send_error(HTTPStatus.NOT_FOUND)
        elif shown := self.server.frame_after(int(after)):
            self._answer("application/json", json.dumps(shown))
        else:
            self.send_error(HTTPStatus.GONE)

    def log_message(self, format: str, *args: Any) -> None:
        """The log would land in the user's cell."""

    def _answer(self, media_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{media_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)
