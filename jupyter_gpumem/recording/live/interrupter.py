"""Runs a function on the main thread, between two steps of the user's code.

`Py_AddPendingCall` needs no signal, so it works on every system and cuts no system call short. It takes a C function:
`PyObject_IsTrue` calls the `__bool__` of an object of ours, and what that raises reaches the user's code.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from types import FrameType

from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.frames import Stack, is_top_level
from jupyter_gpumem.probes.frameworks.torch.access import loaded_torch
from jupyter_gpumem.probes.scan_thread import below_our_frames
from jupyter_gpumem.probes.user_code import is_ours

# Under these, objects may be half built, or tensors not what they seem.
_HALF_BUILT = ("<frozen importlib", "/torch/_dynamo/convert_frame", "/torch/_inductor/", "/torch/fx/", "/torch/jit/")
# And these may hold a lock that showing an early warning needs.
_LOCKING = ("/ipykernel/", "/jupyter_client/", "/zmq/", "/IPython/core/display", "/threading.py")
_FIRST_REPEAT_S = 0.5

_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_IS_TRUE = ctypes.cast(ctypes.pythonapi["PyObject_IsTrue"], ctypes.c_void_p)

_waiting: dict[Interrupter, None] = {}


class _PendingCall:
    def __bool__(self) -> bool:
        try:
            while _waiting:
                _waiting.popitem()[0].answer(sys._getframe(1))
        except BaseException as error:
            raise error.with_traceback(below_our_frames(error.__traceback__))  # noqa: B904
        return False


_CALL = _PendingCall()
ctypes.pythonapi["Py_IncRef"](ctypes.py_object(_CALL))  # Python's queue has only its address


class Interrupter:
    def __init__(self, visit: Callable[[FrameType], None]) -> None:
        self._visit, self._pid = visit, os.getpid()
        self._is_hidden = False
        self._asked = self._repeat_at = 0.0

    def request(self) -> None:
        """From any thread."""
        now = clock.monotonic()
        if self not in _waiting:
            self._asked = now
        elif now < self._repeat_at:
            return
        # An interrupt can end a call before its first line, so ask again. Ever more rarely, since the queue is short.
        self._repeat_at = now + max(_FIRST_REPEAT_S, now - self._asked)
        if not self._is_hidden and (torch := loaded_torch()):
            torch.hide_from_compiler(_PendingCall.__bool__.__code__)
            self._is_hidden = True
        _waiting[self] = None
        _add_pending_call(_IS_TRUE, id(_CALL))

    def answer(self, frame: FrameType) -> None:
        if os.getpid() == self._pid:  # a forked child inherits the queue
            self._visit(frame)

    def cancel(self) -> None:
        _waiting.pop(self, None)


def is_good_moment(stack: Stack) -> bool:
    """`stack` starts at the user's outermost frame. A magic such as `%%capture` runs a whole cell further in."""
    files = [frame.f_code.co_filename for frame, _ in stack]
    namespace = stack[0][0].f_globals
    cells = [at for at, (frame, _) in enumerate(stack) if frame.f_globals is namespace and is_top_level(frame)]
    in_cell = files[max(cells, default=0) :]
    if any(map(is_ours, in_cell)) or _is_in(files, _HALF_BUILT) or _is_in(in_cell, _LOCKING):
        return False
    torch = loaded_torch()
    return not (torch and torch.is_busy())


def _is_in(files: list[str], places: tuple[str, ...]) -> bool:
    return any(place in file.replace("\\", "/") for file in files for place in places)
