"""One line that says what the planner is doing, and goes when it is done."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

Say = Callable[[str], None]
Progress = Callable[[], AbstractContextManager[Say]]


@contextmanager
def on_screen() -> Iterator[Say]:
    """In a notebook or a terminal. Output that has been redirected gets nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    with _in_notebook() if hasattr(shell, "kernel") else _in_terminal(sys.stderr) as say:
        yield say


@contextmanager
def in_log() -> Iterator[Say]:
    """For the command line, which keeps its standard output for the answer."""
    with _in_terminal(sys.stderr) as say:
        yield say if sys.stderr.isatty() else lambda text: print(f"{text}...", file=sys.stderr, flush=True)


@contextmanager
def _in_notebook() -> Iterator[Say]:
    from IPython.display import DisplayHandle

    handle, is_shown = DisplayHandle(), False

    def say(text: str) -> None:
        nonlocal is_shown
        (handle.update if is_shown else handle.display)({"text/plain": f"{text}..."}, raw=True)
        is_shown = True

    try:
        yield say
    finally:
        if is_shown:
            handle.update({"text/plain": ""}, raw=True)


@contextmanager
def _in_terminal(stream: Any) -> Iterator[Say]:
    width = 0

    def say(text: str) -> None:
        nonlocal width
        if stream and stream.isatty():
            print(f"\r{text:{width}.79}", end="" if text else "\r", file=stream, flush=True)
            width = min(79, len(text))

    try:
        yield say
    finally:
        if width:
            say("")
