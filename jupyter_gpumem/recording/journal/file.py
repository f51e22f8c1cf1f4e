"""One kernel's journal on disk: a header, the finished cells, and then a tail about the running cell.

Every change is one plain write. The operating system keeps that when the process is killed, so nothing is synced or
renamed, and a cell does not wait for a disk or a file server. A tail is erased by writing spaces over it.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

_MOST_LOG_BYTES = 2**19
_MOST_TAIL_BYTES = 2**16  # of updates, besides the latest of each kind

# Closing any descriptor of a file gives up this process's lock on it, so a reader must not open these.
own_paths: set[Path] = set()


class JournalFile:
    def __init__(self, path: Path, header: bytes) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)
        own_paths.add(path)
        self._log: deque[bytes] = deque()
        self._latest: dict[str, bytes] = {}
        self._log_at = self._tail_at = self._updates_at = len(header)
        self._end = 0
        try:
            with suppress(OSError):  # not every file system has locks
                lock(self._descriptor, exclusive=True)
            self._write(0, header)
        except BaseException:
            self.remove()
            raise

    def begin(self, tail: bytes) -> None:
        self._latest = {}
        self._write(self._tail_at, tail)
        self._updates_at = self._end

    def update(self, kind: str, line: bytes) -> None:
        """Add to the tail. Only the latest line of each kind has to stay."""
        self._latest[kind] = line
        if self._end - self._updates_at <= _MOST_TAIL_BYTES + sum(map(len, self._latest.values())):
            self._write(self._end, line)
        else:
            self._write(self._updates_at, b"".join(self._latest.values()))

    def finish(self, line: bytes) -> None:
        """Put a finished cell's line in the place of the tail."""
        self._write(self._tail_at, line)
        self._log.append(line)
        if self._end - self._log_at > _MOST_LOG_BYTES:
            # Less than half stays, so the copy is whole before it is written over the original.
            size = self._end - self._log_at
            while size > _MOST_LOG_BYTES * 2 // 5:
                size -= len(self._log.popleft())
            self._write(self._log_at, b"".join(self._log))
        self._tail_at = self._updates_at = self._end

    def remove(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)
        with suppress(OSError):
            self.path.unlink()
        own_paths.discard(self.path)

    def _write(self, offset: int, data: bytes) -> None:
        """Make `data` the end of the contents."""
        rest = data.ljust(self._end - offset)
        self._end = offset + len(rest)  # so that the next write erases this one, should an interrupt cut it short
        while rest:
            rest = rest[_write_at(self._descriptor, rest, self._end - len(rest)) :]
        self._end = offset + len(data)


def _write_at(descriptor: int, data: bytes, offset: int) -> int:
    if sys.platform == "win32":
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)
    return os.pwrite(descriptor, data, offset)


def lock(descriptor: int, *, exclusive: bool) -> None:
    """Raises OSError if it cannot be had. Unlike `flock`, this kind of lock does not pass to a forked worker."""
    if sys.platform == "win32":
        raise OSError("no locks")
    import fcntl

    fcntl.lockf(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
