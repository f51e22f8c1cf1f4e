"""Runs a scan on a thread of its own, while the user's thread waits.

Python raises Ctrl-C and a signal handler's exception on the main thread, between any two bytecodes. In the middle of a
scan, an `except` of ours or of a library could swallow one, and its traceback would keep all that the scan had met.
While the main thread only waits, neither can happen. Its profiler, torch modes and recursion depth stay out of it too.
"""

from __future__ import annotations

import threading
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable
from contextvars import copy_context
from traceback import clear_frames, walk_tb
from types import FrameType, TracebackType
from typing import Any, TypeVar

from jupyter_gpumem.probes.collector import unnoticed
from jupyter_gpumem.probes.frames import arguments_of
from jupyter_gpumem.probes.headroom import has_room
from jupyter_gpumem.probes.user_code import is_ours

Result = TypeVar("Result")

_THREAD_BYTES = 256 * 2**20  # of address space: a stack, and what glibc reserves for a new heap
_WAIT_S = 0.05  # on Windows, Ctrl-C does not end a wait for a lock

_local = threading.local()


class _Cancelled(BaseException):
    """The thread that waited for this work was interrupted."""


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work: Callable[[], Any] | None = work  # None once nobody waits for it
        self.result: Any = None
        self.fault: BaseException | None = None
        self.working, self.unfinished = allocate_lock(), allocate_lock()
        self.unfinished.acquire()

    def run(self) -> None:
        with self.working:
            _local.job = self
            try:
                self.result = unnoticed(self.work) if self.work else None
            except BaseException as fault:
                clear_frames(fault.__traceback__)
                self.fault = fault.with_traceback(None)
                self.fault.__context__ = self.fault.__cause__ = None
            del _local.job
        self.unfinished.release()

    def wait(self) -> None:
        while not self.unfinished.acquire(timeout=_WAIT_S):
            pass


def on_scan_thread(work: Callable[[], Result]) -> Result:
    """An exception that arrives meanwhile ends `work` at its next `stop_if_cancelled`, and is then raised here."""
    if hasattr(_local, "job") or not has_room(_THREAD_BYTES):
        return unnoticed(work)
    job = _Job(work)
    try:
        try:
            start_new_thread(copy_context().run, (job.run,))
        except RuntimeError as error:  # the process may have no more threads
            if is_interruption(error):
                raise
            return unnoticed(work)
        job.wait()
        if job.fault is not None:
            raise job.fault
        return job.result  # type: ignore[no-any-return]
    finally:
        job.work = None
        with job.working:
            job.fault = None


def stop_if_cancelled() -> None:
    if hasattr(_local, "job") and _local.job.work is None:
        raise _Cancelled


def is_interruption(error: BaseException) -> bool:
    """Whether it only passed through our code: Ctrl-C, or what a signal handler or another thread raised there."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(frame.f_code is _Job.wait.__code__ for frame in frames) or any(map(_is_handler_call, frames, frames[1:]))


def _is_handler_call(caller: FrameType, called: FrameType) -> bool:
    """A signal handler is given the frame that it interrupts."""
    return not is_ours(called.f_code.co_filename) and any(argument is caller for argument in arguments_of(called))


def below_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The part of an interruption's traceback that is the user's: their signal handler, if any."""
    rest = traceback
    while traceback is not None:
        if is_ours(traceback.tb_frame.f_code.co_filename):
            rest = traceback.tb_next
        traceback = traceback.tb_next
    return rest
