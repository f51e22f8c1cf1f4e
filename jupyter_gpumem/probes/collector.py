"""Keeps our work out of the schedule of Python's garbage collector.

The collector runs whenever 700 or so more objects have been made than freed. Code can depend on that without knowing:
a sweep that catches an out-of-memory error keeps the failed trial's tensors in a reference cycle, and its next trial
fits only if a collection comes in between. The objects that a scan leaves would move every later collection. So
afterwards as many spare objects are freed, which puts the collector's count back where it was.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from itertools import repeat
from typing import TypeVar

Result = TypeVar("Result")

_SPARES = 60_000  # the first scan imports the advisor, which makes about half as many

# The collector counts an empty dict, and before Python 3.14 it neither visits one nor lists it in `gc.get_objects()`.
_spares: list[dict[None, None]] = []


def stock_up() -> None:
    """Between cells, where one more collection of the youngest objects does no harm."""
    if len(_spares) < _SPARES // 2:
        enabled = gc.isenabled()
        try:
            gc.disable()
            _add(_SPARES - len(_spares))
        finally:
            if enabled:
                gc.enable()


def release_spares() -> None:
    _spares.clear()


def unnoticed(work: Callable[[], Result]) -> Result:
    """No collection runs meanwhile: it would free the user's objects at another moment, and can take 0.2 s."""
    enabled, count = gc.isenabled(), gc.get_count()[0]
    try:
        gc.disable()
        return work()
    finally:
        for _ in range(2):  # Python recycles a few dicts without counting them, which the second turn makes up for
            excess = gc.get_count()[0] - count
            if excess > 0:
                del _spares[-excess:]
            _add(-excess)
        if enabled:
            gc.enable()


def _add(count: int) -> None:
    _spares.extend(map(dict.copy, repeat({}, count)))
