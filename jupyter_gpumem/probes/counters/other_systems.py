"""The process's RAM on systems that have no /proc and no glibc."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import psutil

from jupyter_gpumem.probes.counters.reading import Reading

# `rusage_info_v4` of <sys/resource.h>, as 64-bit words. The first two are a UUID.
_RUSAGE_VERSION, _RUSAGE_WORDS = 4, 37
_FOOTPRINT, _HIGHEST_FOOTPRINT = 9, 30
_STATUS_WORDS, _TOTAL_COMMIT, _AVAILABLE_COMMIT = 8, 3, 4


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
    """The commit size, which psutil calls `vms`. Windows refuses memory by that, and pages the working set out."""
    committed = psutil.Process().memory_info().vms
    return Reading(committed, committed)


class Commit(NamedTuple):
    total: int
    available: int


def _kernel32() -> Any:
    return ctypes.windll.kernel32  # type: ignore[attr-defined]


def commit_limit() -> Commit:
    """On Windows: RAM and the page file together."""
    words = (ctypes.c_uint64 * _STATUS_WORDS)(_STATUS_WORDS * 8)  # MEMORYSTATUSEX starts with its own size
    if not _kernel32().GlobalMemoryStatusEx(words):
        raise OSError("GlobalMemoryStatusEx failed")
    return Commit(words[_TOTAL_COMMIT], words[_AVAILABLE_COMMIT])


READERS: dict[str, Callable[[], Reading | None]] = {"darwin": _macos, "win32": _windows}
