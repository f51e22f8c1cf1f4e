"""Sizes a large container of plain Python data from a sample, without visiting every item."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from itertools import compress, islice
from typing import Any, NamedTuple

from jupyter_gpumem.probes.scan.estimators import is_estimator_class
from jupyter_gpumem.probes.scan.kinds import Form, Kind, Kinds

_SAMPLE, _WIDE_SAMPLE = 32, 512
_UNEVEN = 4  # the wide sample is taken where an item is this many times the mean
_MOST_OBJECTS, _MOST_OBJECTS_EACH = 4000, 64  # in one sample; data that is more tangled than this gets a real walk
_MOST_SKIPPED = 20_000  # items, to spread a sample over a container that has no index
_LONG, _MUCH_LONGER = 4096, 32  # an item is sized by itself above this length, and this many times the median
_WITH_LENGTH = set(map(id, (str, bytes, bytearray, list, tuple, dict, set)))
_OUR_REFERENCES = 3  # the sample's list, the loop variable and getrefcount's argument
_WEIGHTLESS = (Form.SKIP, Form.CLASS, Form.FUNCTION)
_PLAIN = (Form.COLLECTION, Form.MAPPING, Form.OBJECT)


class Sized(NamedTuple):
    bytes: int  # of the items, without the odd ones
    odd: list[Any]  # left to the walk


def own_size(value: Any, kind: Kind) -> int:
    """The object alone. sys.getsizeof would call a `__sizeof__` that may be the user's."""
    if kind.form in (Form.COLLECTION, Form.MAPPING):
        return int(kind.base.__sizeof__(value)) + 16
    return kind.size + 16


def members(container: Any, kind: Kind) -> Iterable[Any]:
    return dict.values(container) if kind.form is Form.MAPPING else kind.base.__iter__(container)


def sample(container: Any, kind: Kind, count: int = _SAMPLE) -> list[Any]:
    length = kind.base.__len__(container)
    if length <= count:
        return list(members(container, kind))
    if kind.base in (list, tuple):
        return [kind.base.__getitem__(container, (length - 1) * i // (count - 1)) for i in range(count)]
    if length <= _MOST_SKIPPED:
        return list(islice(members(container, kind), 0, None, length // count))
    if kind.form is Form.MAPPING:
        values = dict.values(container)
        return [*islice(values, count // 2), *islice(reversed(values), count // 2)]
    return list(islice(members(container, kind), count))


def sized(container: Any, kind: Kind, kinds: Kinds, *, sift: bool) -> Sized | None:
    """None if its items lead to tensors or arrays. With `sift`, each item is checked for being unlike the sample."""
    length, picked = kind.base.__len__(container), sample(container, kind)
    sizes = item_sizes(picked, kinds)
    if sizes is None:
        return None
    if max(sizes) * len(sizes) > _UNEVEN * sum(sizes):
        del picked  # or its references would count as owners
        picked = sample(container, kind, _WIDE_SAMPLE)
        sizes = item_sizes(picked, kinds)
        if sizes is None:
            return None
    odd = _odd_members(container, kind, picked, kinds) if sift else []
    apart = set(map(id, odd))
    usual_sizes = [size for item, size in zip(picked, sizes, strict=True) if id(item) not in apart]
    return Sized(scaled(usual_sizes, length), odd)


def scaled(sizes: list[float], length: int) -> int:
    """The bytes of `length` items like these. One that outweighs all the others is taken to be the only one."""
    largest, total = max(sizes, default=0), sum(sizes)
    if len(sizes) > 2 and 2 * largest > total:
        return round(largest + (total - largest) * (length - 1) / (len(sizes) - 1))
    return round(total * length / max(1, len(sizes)))


def item_sizes(picked: list[Any], kinds: Kinds) -> list[float] | None:
    """The estimated bytes of each, or None if they lead to tensors, arrays or models."""
    sizes, visited = [0.0] * len(picked), 0
    checked: set[int] = set()  # ids of the classes that are no estimator's
    pending: list[tuple[list[Any], float, int | None]] = [(picked, 1.0, None)]
    while pending:
        items, scale, owner = pending.pop()
        visited += len(items)
        if visited > _MOST_OBJECTS + _MOST_OBJECTS_EACH * len(picked):
            return None
        for at in range(len(items)):
            item, at = items[at], at if owner is None else owner
            kind = kinds.of(item)
            # An object with several owners, such as a word of a vocabulary, is shared out among them.
            weight = scale / max(1, sys.getrefcount(item) - _OUR_REFERENCES)
            if kind.form is Form.ATOM:
                sizes[at] += weight * sys.getsizeof(item)
            elif kind.form in _PLAIN:
                sizes[at] += weight * own_size(item, kind)
                if kind.form is Form.OBJECT:
                    if id(type(item)) not in checked and is_estimator_class(type(item)):
                        return None
                    checked.add(id(type(item)))
                    pending.append((gc.get_referents(item), weight, at))
                elif inner := sample(item, kind):
                    pending.append((inner, weight * kind.base.__len__(item) / len(inner), at))
            elif kind.form not in _WEIGHTLESS:
                return None
    return sizes


def _odd_members(container: Any, kind: Kind, picked: list[Any], kinds: Kinds) -> list[Any]:
    """The items that a sample cannot stand for: one tensor among a million numbers, or one book among short texts."""
    items = list(members(container, kind))
    types = set(map(id, map(type, items)))
    unusual = types - {id(type(item)) for item in picked}
    unusual = {key for key in unusual if key not in kinds.known or kinds.known[key].form is not Form.ATOM}
    odd = [item for item in items if id(type(item)) in unusual] if unusual else []
    for key in (types - unusual) & _WITH_LENGTH:
        lengths = sorted(len(member) for member in picked if id(type(member)) == key)
        least = max(_LONG, _MUCH_LONGER * lengths[len(lengths) // 2] if lengths else 0)
        alike = items if len(types) == 1 else list(compress(items, map(key.__eq__, map(id, map(type, items)))))
        if max(map(len, alike)) > least:
            odd += [item for item in alike if len(item) > least]
    return odd
