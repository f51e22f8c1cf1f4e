"""What reading all the values of an array or a frame has shown. It holds ranges and counts, and none of the data."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True, slots=True)
class Narrowing:
    """A narrower type that holds every value of an array, or of one column."""

    dtype: str
    narrower: str  # as NumPy spells it, or "category"
    saved_bytes: int
    _: KW_ONLY
    column: str | int | None = None
    position: int = 0  # of that column
    is_whole: bool = False  # its floats are all whole numbers
    is_crowded: bool = False  # some of its floats are too close together for float32 to keep them apart


@dataclass(frozen=True, slots=True)
class Contents:
    path: str
    library: str
    narrowings: tuple[Narrowing, ...]

    @property
    def saved_bytes(self) -> int:
        return sum(narrowing.saved_bytes for narrowing in self.narrowings)
