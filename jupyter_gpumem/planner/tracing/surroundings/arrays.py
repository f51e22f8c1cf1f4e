"""NumPy's arrays, which a step can write to unseen. Small ones are copied back, and large ones are made read-only."""

from __future__ import annotations

import sys
import warnings
from contextlib import ExitStack
from typing import Any

from jupyter_gpumem.model.sizes import MIB

_MOST_COPIED_BYTES, _MOST_COPIED_IN_ALL_BYTES = 8 * MIB, 32 * MIB


def is_array(cls: type) -> bool:
    return "numpy" in sys.modules and issubclass(cls, sys.modules["numpy"].ndarray)


def read_only_view(array: Any) -> Any:
    view = array.view()
    view.setflags(write=False)
    return view


class Arrays:
    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []  # of addresses
        self._copies: list[tuple[Any, Any]] = []
        self._copied_bytes = 0
        self._locked: list[Any] = []

    def add(self, array: Any) -> bool:
        """False if it can neither be copied nor made read-only, so that the step must get a view in its place."""
        numpy = sys.modules["numpy"]
        plain = numpy.ndarray.view(array, numpy.ndarray)
        start, is_read_only = plain.__array_interface__["data"]
        self.ranges.append((start, start + plain.nbytes))
        if is_read_only:
            return True
        has_room = plain.nbytes <= min(_MOST_COPIED_BYTES, _MOST_COPIED_IN_ALL_BYTES - self._copied_bytes)
        can_be_locked = _can_be_unlocked(array)
        is_shared = can_be_locked and not _bases(array)[-1].flags.owndata  # a mapped file, or another process's memory
        if has_room and not is_shared:
            self._copies.append((plain, plain.copy()))
            self._copied_bytes += plain.nbytes
            return True
        if not can_be_locked:
            return False
        self._locked.append(array)
        return True

    def protect(self, exits: ExitStack) -> None:
        exits.callback(self._restore)
        for array in self._locked:
            array.setflags(write=False)
        exits.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # from `torch.from_numpy`

    def _restore(self) -> None:
        for array in sorted(self._locked, key=lambda array: len(_bases(array))):  # a view needs a writable base
            array.setflags(write=True)
        for array, copy in self._copies:
            array[...] = copy


def _bases(array: Any) -> list[Any]:
    """The array, and the arrays that it is a view of."""
    chain = [array]
    while is_array(type(chain[-1].base)):
        chain.append(chain[-1].base)
    return chain


def _can_be_unlocked(array: Any) -> bool:
    """NumPy never makes an array writable again unless it can tell that the memory is, as it cannot for a tensor's."""
    root = _bases(array)[-1]
    if root.flags.owndata:
        return bool(root.flags.writeable)
    try:
        with memoryview(root.base) as memory:
            return not memory.readonly
    except (TypeError, ValueError, BufferError):
        return False
