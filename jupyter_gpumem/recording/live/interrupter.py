"""Runs a function on the main thread, between two steps of the user's code.

A scan from the sampler's own thread could race with backward. `interrupt_main` only sets Python's flag for a signal:
no real signal is sent, so no system call is cut short.
"""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from jupyter_gpumem.probes.frameworks.torch.access import loaded_torch
from jupyter_gpumem.probes.user_code import is_ours

# Under these, objects may be half built, or tensors not what they seem.
_BAD_MOMENTS: tuple[str, ...] = (
    "<frozen importlib",
    "/torch/_dynamo/convert_frame",
    "/torch/_inductor/",
    "/torch/fx/",
    "/torch/jit/",
)
# And these may hold a lock that showing an early warning needs.
_BAD_MOMENTS += ("/ipykernel/", "/jupyter_client/", "/zmq/", "/IPython/core/display", "/threading.py")


class Interrupter:
    def __init__(self, visit: Callable[[FrameType], None]) -> None:
        self._visit = visit
        self._handler = self._handle
        self._signal = _free_signal() if threading.current_thread() is threading.main_thread() else None
        self._hidden = False
        if self._signal is not None:
            signal.signal(self._signal, self._handler)

    def request(self) -> None:
        """From any thread. Does nothing if there is no signal to use, or someone else has taken ours."""
        if self._signal is None or signal.getsignal(self._signal) is not self._handler:
            return
        if not self._hidden and (torch := loaded_torch()):
            torch.hide_from_compiler(self._handle.__code__)
            self._hidden = True
        _thread.interrupt_main(self._signal)  # type: ignore[arg-type]

    def close(self) -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if self._signal is not None and on_main_thread and signal.getsignal(self._signal) is self._handler:
            signal.signal(self._signal, signal.SIG_DFL)
        self._signal = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if frame is not None:
            self._visit(frame)


def is_good_moment(stack: list[tuple[FrameType, int]]) -> bool:
    """`stack` starts at the user's outermost frame."""
    files = [frame.f_code.co_filename.replace("\\", "/") for frame, _ in stack]
    if any(is_ours(frame.f_code.co_filename) for frame, _ in stack):
        return False
    if any(part in file for file in files for part in _BAD_MOMENTS):
        return False
    torch = loaded_torch()
    return not (torch and torch.is_busy())


def _free_signal() -> int | None:
    """One that nobody uses. SIGUSR1 and SIGUSR2 are out: Lightning and submitit requeue jobs on them."""
    if sys.platform == "linux":
        candidates = list(range(signal.SIGRTMAX - 5, signal.SIGRTMIN, -1))
    else:
        candidates = [getattr(signal, name) for name in ("SIGEMT",) if hasattr(signal, name)]
    return next((number for number in candidates if signal.getsignal(number) == signal.SIG_DFL), None)
