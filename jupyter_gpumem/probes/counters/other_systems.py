"""The process's RAM on systems that have no /proc and no glibc."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import psutil

from jupyter_gpumem.probes.counters.reading import Reading

# `rusage_info_v4` of <sys/resource.h>, as 64-bit words. The first two are a UUID.
_RUSAGE_VERSION, _RUSAGE_WORDS = 4, 37
_FOOTPRINT, _HIGHEST_FOOTPRINT = 9, 30


@cache
def _libsystem() -> Any:
    return ctypes.PyDLL(None)


def _macos() -> Reading | None:
    """The footprint, as Activity Monitor shows it. RSS would leave out compressed pages, and keep freed ones."""
    query, words = getattr(_libsystem(), "proc_pid_rusage", None), (ctypes.c_uint64 * _RUSAGE_WORDS)()
    if query is None or query(os.getpid(), _RUSAGE_VERSION, words) != 0 or not words[_FOOTPRINT]:
        return None
    return Reading(words[_FOOTPRINT], words[_FOOTPRINT], words[_HIGHEST_FOOTPRINT] or None)


def _windows() -> Reading:
    """In use is the commit size, which psutil calls `vms`. The working set also shrinks when Windows pages it out."""
    info = psutil.Process().memory_info()
    return Reading(info.vms, info.rss)


READERS: dict[str, Callable[[], Reading | None]] = {"darwin": _macos, "win32": _windows}
