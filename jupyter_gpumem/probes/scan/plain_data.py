"""Sizes a large container of plain Python data from a sample, without visiting every item."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any

from jupyter_gpumem.probes.scan.kinds import Form, Kind, Kinds

_SAMPLE = 32
_MOST_OBJECTS = 6000  # in one sample; data that is more tangled than this gets a real walk
_OUR_REFERENCES = 3  # the sample's list, the loop variable and getrefcount's argument
_WEIGHTLESS = (Form.SKIP, Form.CLASS, Form.FUNCTION)
_PLAIN = (Form.COLLECTION, Form.MAPPING, Form.OBJECT)


def own_size(value: Any, kind: Kind) -> int:
    """The object alone. sys.getsizeof would call a `__sizeof__` that may be the user's."""
    if kind.form in (Form.COLLECTION, Form.MAPPING):
        return int(kind.base.__sizeof__(value)) + 16
    return kind.size + 16


def members(container: Any, kind: Kind) -> Iterable[Any]:
    return dict.values(container) if kind.form is Form.MAPPING else kind.base.__iter__(container)


def sample(container: Any, kind: Kind) -> list[Any]:
    length = kind.base.__len__(container)
    if length <= _SAMPLE:
        return list(members(container, kind))
    if kind.base in (list, tuple):
        return [kind.base.__getitem__(container, (length - 1) * i // (_SAMPLE - 1)) for i in range(_SAMPLE)]
    if kind.form is Form.MAPPING:
        values = dict.values(container)
        return [*islice(values, _SAMPLE // 2), *islice(reversed(values), _SAMPLE // 2)]
    return list(islice(members(container, kind), _SAMPLE))


def contents_size(picked: list[Any], length: int, kinds: Kinds) -> int | None:
    """The estimated bytes of `length` items like those picked, or None if they lead to tensors or arrays."""
    size, visited = 0.0, 0
    pending = [(picked, length / max(1, len(picked)))]
    while pending:
        items, scale = pending.pop()
        visited += len(items)
        if visited > _MOST_OBJECTS:
            return None
        for item in items:
            kind = kinds.of(item)
            # An object with several owners, such as a word of a vocabulary, is shared out among them.
            weight = scale / max(1, sys.getrefcount(item) - _OUR_REFERENCES)
            if kind.form is Form.ATOM:
                size += weight * sys.getsizeof(item)
            elif kind.form in _PLAIN:
                size += weight * own_size(item, kind)
                if kind.form is Form.OBJECT:
                    pending.append((gc.get_referents(item), weight))
                elif inner := sample(item, kind):
                    pending.append((inner, weight * kind.base.__len__(item) / len(inner)))
            elif kind.form not in _WEIGHTLESS:
                return None
    return round(size)


def odd_members(container: Any, kind: Kind, picked: list[Any], kinds: Kinds) -> list[Any]:
    """The items of a type that the sample did not show, such as one tensor among a million numbers."""
    usual = {id(type(item)) for item in picked}
    unusual = set(map(id, map(type, members(container, kind)))) - usual
    unusual = {key for key in unusual if key not in kinds.known or kinds.known[key].form is not Form.ATOM}
    return [item for item in members(container, kind) if id(type(item)) in unusual] if unusual else []
