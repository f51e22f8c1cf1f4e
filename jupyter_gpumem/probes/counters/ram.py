"""The process's RAM: what is resident, and what of that is in use.

Free room that was never touched can be told from freed blocks only at the main heap's end, so the bytes in use can be a
few MiB low.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Callable
from mmap import PAGESIZE
from typing import Any, ClassVar

import psutil

from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.counters.other_systems import READERS, commit_limit
from jupyter_gpumem.probes.counters.reading import Reading

_STATUS = re.compile(
    rb"VmHWM:\s*(\d+).*?VmRSS:\s*(\d+).*?RssAnon:\s*(\d+).*?RssFile:\s*(\d+).*?VmData:\s*(\d+)", re.DOTALL
)
_AVAILABLE = re.compile(rb"MemAvailable:\s*(\d+)")
_Buffer = ctypes.c_char * 8192
_READ_BYTES = ctypes.c_size_t(ctypes.sizeof(_Buffer) - 1)
_START_BRK = 44  # among the fields of /proc/self/stat that follow the name
_LIBC = ctypes.PyDLL(None, use_errno=True) if sys.platform == "linux" else None
_HEAP_TIME_SHARE = 0.003  # of the time, the most that routine readings spend walking malloc's free lists


class _Mallinfo2(ctypes.Structure):
    _fields_: ClassVar[Any] = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def _glibc_function(name: str, returns: Any) -> Callable[..., Any] | None:
    if sys.platform != "linux":
        return None
    # PyDLL keeps the interpreter lock. Giving it up would cost the sampler another wait for it.
    function = getattr(ctypes.PyDLL(None), name, None)
    if function is not None:
        function.restype = returns
    return function


class Ram:
    _heap_start: ClassVar[int | None] = None  # once a trim has left holes all over the process's main heap

    def __init__(self) -> None:
        self._mallinfo2 = _glibc_function("mallinfo2", _Mallinfo2)
        self.can_trim = self._mallinfo2 is not None
        self._sbrk = _glibc_function("sbrk", ctypes.c_size_t)
        self._mincore = _glibc_function("mincore", ctypes.c_int)
        self._other_system = READERS.get(sys.platform)
        self._heap = (0, 0)
        self._heap_due = 0.0
        self.exact_cost_s = 0.0  # what the last walk of the free lists took
        self._heap_rss = 0
        self.heap_counts = 0  # how often the free lists have been walked
        self._trimmed_bytes = 0  # from the heaps of other threads

    def read(self, *, exact: bool = True, cached_bytes: int = 0, gpu_bytes: int = 0) -> Reading:
        """Bytes in use are RSS less the freed blocks that malloc keeps resident, and less a framework's `cached_bytes`.

        Counting those takes long on a fragmented heap. Unless `exact`, a recent count is used again, and RSS that
        came since is taken to be in use.
        """
        if self._other_system and (reading := self._other_system(gpu_bytes)):
            return reading
        rss, high_water, anonymous, files, requested = _resident()
        used = max(0, rss - cached_bytes)
        if self._mallinfo2 is None:
            return Reading(used, rss, high_water, droppable=files, requested=requested)
        if exact or rss < self._heap_rss or clock.monotonic() >= self._heap_due:
            started = clock.thread_time()
            info = self._mallinfo2()
            self.heap_counts += 1
            free = max(0, info.fordblks - self._untouched_bytes(info.keepcost))
            self._heap, self._heap_rss = (info.uordblks + info.hblkhd, free), rss
            self.exact_cost_s = clock.thread_time() - started
            self._heap_due = clock.monotonic() + self.exact_cost_s / _HEAP_TIME_SHARE
            self._trimmed_bytes = min(self._trimmed_bytes, free)
        taken, free = self._heap
        # Free blocks that were never touched, or were trimmed, are not resident, so they cannot be taken off RSS.
        used -= max(0, min(free - self._trimmed_bytes, anonymous - taken))
        return Reading(used, rss, high_water, droppable=files, requested=requested)

    def _untouched_bytes(self, top_bytes: int) -> int:
        """The main heap's pages that are not resident. Before a trim they lie in its last free block, `top_bytes`."""
        if self._sbrk is None or self._mincore is None or (top_bytes < MIB and self._heap_start is None):
            return 0
        end = self._sbrk(ctypes.c_ssize_t(0))
        pages = max(0, end - self._heap_start if self._heap_start else top_bytes) // PAGESIZE
        start, flags = (end // PAGESIZE - pages) * PAGESIZE, ctypes.create_string_buffer(pages)
        failed = self._mincore(ctypes.c_void_p(start), ctypes.c_size_t(pages * PAGESIZE), flags)
        return 0 if failed else flags.raw.count(0) * PAGESIZE

    def trim(self) -> None:
        """Hand malloc's free blocks back to the operating system."""
        if self._mallinfo2 and (malloc_trim := _glibc_function("malloc_trim", ctypes.c_int)):
            Ram._heap_start = int(_read(b"/proc/self/stat").rpartition(b")")[2].split()[_START_BRK]) or None
            before = self._outside_main_heap()
            malloc_trim(0)
            self._trimmed_bytes += max(0, before - self._outside_main_heap())

    def _outside_main_heap(self) -> int:
        """The resident bytes there, up to a constant."""
        end = self._sbrk(ctypes.c_ssize_t(0)) if self._sbrk else 0
        return int(_resident()[0] - end + self._untouched_bytes(0))


def available_bytes() -> int:
    """What the machine can still give to any program."""
    if sys.platform == "win32":
        return commit_limit().available
    match = _AVAILABLE.search(_read(b"/proc/meminfo")) if sys.platform == "linux" else None
    return int(match[1]) * 1024 if match else int(psutil.virtual_memory().available)


def _read(path: bytes) -> bytes:
    """Without giving up the interpreter lock: each time it changes hands, the user's thread is stopped once more."""
    assert _LIBC is not None
    descriptor = _LIBC.open(path, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        buffer = _Buffer()
        _LIBC.read(descriptor, buffer, _READ_BYTES)
        return buffer.value
    finally:
        _LIBC.close(descriptor)


def _resident() -> tuple[int, int | None, int, int, int | None]:
    """RSS, its high-water mark, its anonymous and file-backed parts, and the writable address space."""
    if sys.platform == "linux":
        # Sandboxes such as gVisor leave some of these lines out.
        if match := _STATUS.search(_read(b"/proc/self/status")):
            high_water, rss, anonymous, files, requested = (int(kib) * 1024 for kib in match.groups())
            return rss, high_water, anonymous, files, requested
    rss = psutil.Process().memory_info().rss
    return rss, None, rss, 0, None
