"""Ctrl-C at a moment that is safe. Halfway into one of torch's modes, it would leave that mode on for good."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from jupyter_gpumem.probes.user_code import is_user_file


@contextmanager
def interrupts_deferred() -> Iterator[Callable[[], None]]:
    """An interrupt waits for the function that this gives, or for the end. A second one does not wait.

    Nor does one in the user's own code, which may be busy for long with no call of torch.
    """
    is_pending = False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal is_pending
        is_users = frame and (frame.f_globals.get("__name__") == "__main__" or is_user_file(frame.f_code.co_filename))
        was_pending, is_pending = is_pending, True
        if was_pending or is_users:
            check()

    def check() -> None:
        nonlocal is_pending
        if is_pending:
            is_pending = False
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield check
        return
    try:
        signal.signal(signal.SIGINT, note)
        yield check
    finally:
        if signal.getsignal(signal.SIGINT) is note:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        check()
