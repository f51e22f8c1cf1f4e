"""Sizes NumPy's arrays, and through them pandas' frames. Attributes are read through the base class's descriptors."""

from __future__ import annotations

import sys
from typing import Any

from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.probes.scan import plain_data
from jupyter_gpumem.probes.scan.kinds import Form, Kind, LibraryType
from jupyter_gpumem.probes.scan.position import Position
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.scan.walk import Walk


class NumpyReader(Reader):
    def types(self) -> list[LibraryType]:
        return [LibraryType(sys.modules["numpy"].ndarray, Form.ARRAY, _array)]


def _array(walk: Walk, array: Any, kind: Kind, position: Position) -> None:
    ndarray = kind.base
    owner, base = array, ndarray.base.__get__(array)
    while issubclass(type(base), ndarray):
        owner, base = base, ndarray.base.__get__(base)
    base_kind = walk.kinds.of(base)
    if base_kind.name == "mmap":  # the file holds the data, and the system can drop its pages
        return
    viewed, size = ndarray.nbytes.__get__(array), ndarray.nbytes.__get__(owner)
    position.tally.arrays += 1
    if base_kind.library and base_kind.library.storages:
        storages = base_kind.library.storages(base)
    elif type(base) in (bytes, bytearray):
        storages = [(id(base), sys.getsizeof(base), RAM)]
    elif size:
        if ndarray.dtype.__get__(owner).kind == "O" and walk.is_first_visit(owner):
            contents = _objects_in(walk, owner, ndarray, position)
            viewed, size = viewed + contents * viewed // size, size + contents
        storages = [(ndarray.__array_interface__.__get__(owner)["data"][0], size, RAM)]
    else:
        return
    for storage in storages:
        walk.ledger.hold(position.tally, storage, position.role, viewed, "array")


def _objects_in(walk: Walk, array: Any, ndarray: Any, position: Position) -> int:
    """The size of an object array's plain items. Items that are not plain are queued instead."""
    length = ndarray.size.__get__(array)
    picked = [ndarray.item(array, index) for index in range(0, length, max(1, length // 32))]
    size = plain_data.contents_size(picked, length, walk.kinds)
    if size is None:
        walk.unnamed((ndarray.item(array, index) for index in range(length)), position._replace(item=None))
    return size or 0


READER = NumpyReader
