"""Child processes, and the memory that is theirs alone."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from mmap import PAGESIZE

import psutil

_ENTRY = struct.Struct("Q")  # of /proc/PID/pagemap, one for each page
_PRESENT_AND_EXCLUSIVE = 1 << 63 | 1 << 56


def has_children() -> bool:
    """Takes microseconds, and reaps no child."""
    if not hasattr(os, "waitid"):  # `active_children()` would reap
        return bool(getattr(sys.modules.get("multiprocessing.process"), "_children", None))
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def own_bytes_of_children() -> dict[int, int | None]:
    """By process id, for all descendants. Slow: the system walks each one's page tables.

    This is USS. A forked child's RSS repeats nearly all of its parent's, and its PSS still repeats a share of it.
    """
    found: dict[int, int | None] = {}
    for child in psutil.Process().children(recursive=True):
        try:
            info = child.memory_full_info()
        except psutil.AccessDenied:  # macOS tells only root
            found[child.pid] = None
        except psutil.Error:  # it has ended
            continue
        else:
            if info.rss:
                # Linux calls the pages of mapped files `shared`, and USS has those that no other process maps.
                found[child.pid] = min(info.uss, info.rss - getattr(info, "shared", 0))
    return found


def copied_bytes(pid: int, spots: Iterable[tuple[int, int]]) -> int:
    """The bytes on pages that a forked child no longer shares. 0 where the system does not tell.

    Each of `spots` is an address, with the bytes that it stands for.
    """
    total = 0
    with suppress(OSError, struct.error), open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for address, size in spots:
            (flags,) = _ENTRY.unpack(os.pread(pagemap.fileno(), _ENTRY.size, address // PAGESIZE * _ENTRY.size))
            if flags & _PRESENT_AND_EXCLUSIVE == _PRESENT_AND_EXCLUSIVE:
                total += size
    return total


def highest_of_ended_children() -> int:
    """The highest RSS of any child that has ended. It includes what the child shared with this process."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
