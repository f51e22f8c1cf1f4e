"""Address space that we hold back, so that an out-of-memory error can still be explained."""

from __future__ import annotations

import mmap
from contextlib import suppress

from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.probes.headroom import has_room

_BYTES = 24 * MIB


class Reserve:
    """It is never touched, so it takes no RAM. It counts only against limits on address space."""

    def __init__(self) -> None:
        self._mapping: mmap.mmap | None = None

    def take(self) -> None:
        if self._mapping is None and has_room(4 * _BYTES):  # the last of the room is the user's
            with suppress(OSError, MemoryError):
                self._mapping = mmap.mmap(-1, _BYTES)

    def release(self) -> None:
        if self._mapping is not None:
            self._mapping.close()
            self._mapping = None
