"""What every memory counter gives."""

from __future__ import annotations

from typing import NamedTuple


class Reading(NamedTuple):
    level: int  # bytes in use
    footprint: int | None = None  # with what the allocator keeps in reserve: RSS, or reserved bytes
    high_water: int | None = None  # the system's own peak counter, which we only read
    ever_allocated: int | None = None
