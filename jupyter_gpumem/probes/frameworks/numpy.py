"""Sizes NumPy's arrays, and through them pandas' frames. Attributes are read through the base class's descriptors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from mmap import mmap
from typing import Any

from jupyter_gpumem.model.facts.contents import Narrowing
from jupyter_gpumem.model.facts.values import Array, Described
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.probes.contents import Deadline, equal_arrays, narrower_array
from jupyter_gpumem.probes.scan import plain_data
from jupyter_gpumem.probes.scan.kinds import Form, Kind, LibraryType, Storage, buffer_address
from jupyter_gpumem.probes.scan.ledger import Role
from jupyter_gpumem.probes.scan.position import Position
from jupyter_gpumem.probes.scan.reader import Describer, Reader
from jupyter_gpumem.probes.scan.walk import Walk

_SAMPLE = 128


class NumpyReader(Reader):
    def types(self) -> list[LibraryType]:
        return [LibraryType(sys.modules["numpy"].ndarray, Form.ARRAY, _array)]

    def describe(self, value: object, describer: Describer) -> Described | None:
        ndarray = sys.modules["numpy"].ndarray
        if describer.kinds.of(value).base is not ndarray:
            return None
        dtype = ndarray.dtype.__get__(value)
        return Array(ndarray.shape.__get__(value), dtype.name, dtype.itemsize)

    def objects_in(self, data: Any) -> list[Any]:
        ndarray = sys.modules["numpy"].ndarray
        if not issubclass(type(data), ndarray) or not ndarray.dtype.__get__(data).hasobject:
            return []
        plain = ndarray.view(data, ndarray)
        return [plain.tolist(), ndarray.base.__get__(data)]

    def narrowings(self, value: Any, describer: Describer, deadline: Deadline) -> list[Narrowing] | None:
        if type(value) is not sys.modules["numpy"].ndarray:  # a subclass may map a file, or mask values
            return None
        narrowing = narrower_array(value, deadline)
        return [narrowing] if narrowing else []

    def are_equal(self, one: Any, other: Any, describer: Describer, deadline: Deadline) -> bool:
        return type(one) is type(other) is sys.modules["numpy"].ndarray and equal_arrays(one, other, deadline)


def _array(walk: Walk, array: Any, kind: Kind, position: Position) -> None:
    ndarray, ledger, tally = kind.base, walk.ledger, position.tally
    owner, base = array, ndarray.base.__get__(array)
    while issubclass(type(base), ndarray):
        owner, base = base, ndarray.base.__get__(base)
    base_kind = walk.kinds.of(base)
    viewed = ndarray.nbytes.__get__(array)
    tally.arrays += 1
    if tally.identity == id(array):
        tally.capacity = next(iter(ndarray.shape.__get__(array)), None)
    if base_kind.library and base_kind.library.storages:
        storages = base_kind.library.storages(base)
    elif type(base) is bytes:
        storages = [(id(base), sys.getsizeof(base), RAM)]
    elif type(base) is bytearray:
        storages = [(buffer_address(base), len(base), RAM)]
    elif issubclass(type(base), mmap):  # a slice pins nothing, since the system can drop the rest of the file's pages
        storages = _extent(array, ndarray)
        ledger.mapped.update(address for address, _, _ in storages)
    else:
        storages = _extent(owner, ndarray)
        if base is not None:  # a window view, for one, has its array behind a plain object
            walk.unnamed([base], position)
        if storages and ndarray.dtype.__get__(owner).kind == "O":
            _hold_objects(walk, array, owner, ndarray, position)
    for storage in storages:
        ledger.hold(tally, storage, position.role, min(viewed, storage[1]), "array")


def _extent(array: Any, ndarray: Any) -> list[Storage]:
    """From its lowest byte to its highest. `nbytes` counts a byte once for each index that leads to it."""
    if not (size := ndarray.nbytes.__get__(array)):
        return []
    address = ndarray.__array_interface__.__get__(array)["data"][0]
    if not ndarray.flags.__get__(array).forc:
        steps = zip(ndarray.shape.__get__(array), ndarray.strides.__get__(array), strict=True)
        reaches = [(length - 1) * stride for length, stride in steps]
        address += sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + ndarray.itemsize.__get__(array)
    return [(address, size, RAM)]


def _hold_objects(walk: Walk, array: Any, owner: Any, ndarray: Any, position: Position) -> None:
    """An array of objects keeps all the items of its `owner`, also those that it does not show."""
    ledger, tally = walk.ledger, position.tally
    shown, length = ndarray.size.__get__(array), ndarray.size.__get__(owner)
    key = -id(owner)  # of a block whose addresses are not known
    if key not in ledger.blocks:
        picked = [ndarray.item(owner, index) for index in range(0, length, max(1, length // _SAMPLE))]
        sizes = plain_data.item_sizes(picked, walk.kinds)
        ledger.add(key, plain_data.scaled(sizes or [], length), RAM, Role.OTHER)
        if sizes is None and shown < length:
            walk.unnamed(_out_of_view(walk, owner, ndarray, position), position._replace(item=None))
    if size := ledger.blocks[key][0]:
        tally.blocks[key] = min(size, tally.blocks.get(key, 0) + size * shown // length)
    elif walk.is_first_visit(array):  # its items lead to tensors or arrays, so no sample stands for them
        walk.unnamed(_items(array if shown < length else owner, ndarray), position._replace(item=None))


def _items(array: Any, ndarray: Any) -> Iterator[Any]:
    return (ndarray.item(array, index) for index in range(ndarray.size.__get__(array)))


def _out_of_view(walk: Walk, owner: Any, ndarray: Any, position: Position) -> Iterator[object]:
    """Enters the items that are arrays as kept but not shown. The walk gets None for those, and so keeps its pace."""
    for item in _items(owner, ndarray):
        if type(item) is ndarray and item.base is None and not item.dtype.hasobject:
            for storage in _extent(item, ndarray):
                walk.ledger.hold(position.tally, storage, position.role, viewed=0, view="array")
            yield None
        else:
            yield item


READER = NumpyReader
