"""What every library's reader needs to read values: a deadline, and the choice of a narrower type."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from jupyter_gpumem.model.facts.contents import Narrowing
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.scan_thread import stop_if_cancelled

PIECE = 2**17  # values at a time, so that no temporary result is larger than 1 MiB
MOST_CATEGORIES = 2**15 - 1

# The name and bytes of each type, its least value, and the first value that is too great for it.
_INTEGERS = (
    ("int8", 1, -(2**7), 2**7),
    ("uint8", 1, 0, 2**8),
    ("int16", 2, -(2**15), 2**15),
    ("int32", 4, -(2**31), 2**31),
)
_EXACT_IN_FLOAT32 = 2**24  # above it, ids and timestamps would merge
_SMALLEST_IN_FLOAT32 = 1e-30
_LEAST_RELATIVE_GAP = 2**-17  # between neighbours, of which float32's rounding then takes about a hundredth
_SORTED_PIECES = 4


class OutOfTime(Exception):
    """What has been read so far is of no use, since the other rows may lie outside its range."""


class Deadline:
    def __init__(self, budget_s: float) -> None:
        self._end = clock.monotonic() + budget_s  # by the wall, since a library may read on threads of its own

    def slices(self, length: int, step: int = PIECE) -> Iterator[slice]:
        for start in range(0, length, max(1, step)):
            self.check()
            yield slice(start, start + max(1, step))

    def check(self) -> None:
        stop_if_cancelled()
        if clock.monotonic() > self._end:
            raise OutOfTime


def narrower_integer(dtype: str, item_bytes: int, length: int, ranges: Iterable[tuple[int, int]]) -> Narrowing | None:
    """`ranges` has the least and the greatest value of each piece."""
    if dtype not in ("int64", "int32", "uint64", "uint32") or not length:
        return None
    ends = [bound for pair in ranges for bound in pair]
    low, high = min(ends, default=0), max(ends, default=0)
    for name, size, least, beyond in _INTEGERS:
        if least <= low and high < beyond and size < item_bytes:
            return Narrowing(dtype, name, (item_bytes - size) * length)
    return None


def narrower_float(length: int, parts: Iterable[Any], ordered: Callable[[Any], Any]) -> Narrowing | None:
    """For float64 in pieces, which are arrays, tensors or polars' series. `ordered` sorts one.

    Sorting is slow, so only some pieces are searched for close values. Values on a fine grid show in any of them.
    """
    stride = max(1, length // PIECE // _SORTED_PIECES)
    is_crowded, piece = False, None
    for number, piece in enumerate(parts):
        size = abs(piece)
        if ((size > _EXACT_IN_FLOAT32) | ((size < _SMALLEST_IN_FLOAT32) & (size > 0))).any():
            return None
        if number % stride == 0 and not is_crowded:
            is_crowded = _has_close_values(ordered(piece))
    if piece is not None and not is_crowded:  # the last has the latest timestamps
        is_crowded = _has_close_values(ordered(piece))
    return Narrowing("float64", "float32", 4 * length, is_crowded=is_crowded)


def _has_close_values(ordered: Any) -> bool:
    gaps = ordered[1:] - ordered[:-1]
    return bool(((gaps > 0) & (gaps < abs(ordered[1:]) * _LEAST_RELATIVE_GAP)).any())


def as_category(
    dtype: str, size: int, length: int, pieces: Iterable[Iterable[Any]], code_bytes: int = 0
) -> Narrowing | None:
    """For a column of text that takes `size` bytes. `pieces` have its distinct values, a few rows at a time."""
    distinct: set[Any] = set()
    for piece in pieces:
        distinct.update(piece)
        if len(distinct) > min(MOST_CATEGORIES, length // 4):
            return None
    codes = length * (code_bytes or (1 if len(distinct) < 2**7 - 1 else 2))
    saved = size - codes - sum(map(sys.getsizeof, distinct))
    return Narrowing(dtype, "category", saved) if saved > 0 else None


def narrower_array(array: Any, deadline: Deadline) -> Narrowing | None:
    """For a plain NumPy array, which is also what pandas and torch keep their numbers in."""
    numpy = sys.modules["numpy"]
    parts = (piece for (piece,) in pieces(deadline, array))
    if array.dtype.name != "float64":
        ranges = ((part.min().item(), part.max().item()) for part in parts)
        return narrower_integer(array.dtype.name, array.itemsize, array.size, ranges)
    with numpy.errstate(all="ignore"):
        found = narrower_float(array.size, parts, numpy.sort)
        if found and all((piece == numpy.rint(piece)).all() for (piece,) in pieces(deadline, array)):
            return replace(found, is_whole=True)
    return found


def equal_arrays(one: Any, other: Any, deadline: Deadline) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype) or one.dtype.hasobject:  # comparing objects runs their code
        return False
    return all(first.tobytes() == second.tobytes() for first, second in pieces(deadline, one, other))


def pieces(deadline: Deadline, *arrays: Any) -> Iterator[tuple[Any, ...]]:
    """Flat pieces of arrays of one shape, whatever their strides."""
    flags = ["external_loop", "buffered", "zerosize_ok"]
    for piece in sys.modules["numpy"].nditer(arrays, flags, [["readonly"]] * len(arrays), buffersize=PIECE):
        deadline.check()
        yield piece if len(arrays) > 1 else (piece,)
