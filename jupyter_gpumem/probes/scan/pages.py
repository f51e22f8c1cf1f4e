"""Which of this process's pages are in RAM. Only Linux tells: `mincore` speaks of the file cache for a mapped file."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from mmap import PAGESIZE

_ENTRY_BYTES = 8  # of /proc/self/pagemap, one for each page
_FLAGS_AT = 7 if sys.byteorder == "little" else 0
_IS_PRESENT = bytes(flags >> 7 for flags in range(256))
_WINDOW_PAGES = 16
_FIRST_WINDOWS, _MOST_WINDOWS = 16, 1024


class Pages:
    def __init__(self) -> None:
        self._file: int | None = None

    def __enter__(self) -> Pages:
        with suppress(OSError):
            self._file = os.open("/proc/self/pagemap", os.O_RDONLY)
        return self

    def __exit__(self, *error: object) -> None:
        if self._file is not None:
            os.close(self._file)

    def resident_bytes(self, address: int, size: int, *, is_filled: bool = False) -> int | None:
        """None where the system does not tell. Above 64 MiB it is worked out from evenly spread samples.

        `is_filled` says that the buffer is written as a whole or not at all, as a weight is. One sample then suffices.
        """
        first = address // PAGESIZE
        pages = (address + size - 1) // PAGESIZE - first + 1
        if is_filled and self._share(first + pages // 2, min(_WINDOW_PAGES, pages // 2), 1) == 1:
            return size
        share = self._share(first, pages, _FIRST_WINDOWS)
        if share is not None and share < 1 and pages > _FIRST_WINDOWS * _WINDOW_PAGES:
            share = self._share(first, pages, _MOST_WINDOWS)
        return None if share is None else round(share * size)

    def _share(self, first: int, pages: int, windows: int) -> float | None:
        if self._file is None:
            return None
        if pages <= windows * _WINDOW_PAGES:
            reads = [(first, pages)]
        else:
            reads = [(first + (pages - _WINDOW_PAGES) * at // (windows - 1), _WINDOW_PAGES) for at in range(windows)]
        try:
            entries = b"".join([os.pread(self._file, count * _ENTRY_BYTES, at * _ENTRY_BYTES) for at, count in reads])
        except (OSError, OverflowError):
            return None
        present = entries[_FLAGS_AT::_ENTRY_BYTES].translate(_IS_PRESENT)
        return present.count(1) / len(present) if present else None
