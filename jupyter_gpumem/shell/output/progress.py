"""Shows the planner's progress to the user of a notebook or of a Python prompt."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jupyter_gpumem.planner.progress import Say, in_terminal
from jupyter_gpumem.shell.ipython_compat import has_kernel, running_shell


@contextmanager
def on_screen() -> Iterator[Say]:
    """Output that has been redirected gets nothing."""
    with _in_notebook() if has_kernel(running_shell()) else in_terminal(sys.stderr) as say:
        yield say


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
