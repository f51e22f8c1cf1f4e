"""One line that says what the planner is doing, and goes when it is done."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

Say = Callable[[str], None]
Progress = Callable[[], AbstractContextManager[Say]]


@contextmanager
def in_log() -> Iterator[Say]:
    """For the command line, which keeps its standard output for the answer."""
    with in_terminal(sys.stderr) as say:
        yield say if sys.stderr.isatty() else lambda text: print(f"{text}...", file=sys.stderr, flush=True)


@contextmanager
def in_terminal(stream: Any) -> Iterator[Say]:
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
