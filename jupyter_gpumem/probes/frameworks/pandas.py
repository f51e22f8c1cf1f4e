"""The shapes and values of pandas' frames and series. A walk sizes them through their arrays."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from jupyter_gpumem.model.facts.contents import Narrowing
from jupyter_gpumem.model.facts.values import Array, Described
from jupyter_gpumem.probes.contents import PIECE, Deadline, as_category, equal_arrays, narrower_array
from jupyter_gpumem.probes.scan.reader import Describer, Reader

_USUAL_ITEM_BYTES = 8


class PandasReader(Reader):
    def describe(self, value: object, describer: Describer) -> Described | None:
        manager = describer.get(value, "_mgr") if describer.is_a(value, "pandas", "NDFrame") else None
        if manager is None:
            return None
        # The manager is pandas' own object, also in a subclass of the user's. It lists the columns first.
        return Array(tuple(map(len, manager.axes))[::-1], "object", _USUAL_ITEM_BYTES, library="pandas")

    def narrowings(self, value: Any, describer: Describer, deadline: Deadline) -> list[Narrowing] | None:
        if type(value) is not sys.modules["pandas"].DataFrame:
            return None
        names = list(value.columns)
        if any(type(name) not in (str, int) for name in names) or len(set(names)) < len(names):
            return []
        found = ((name, _narrower(column, deadline)) for name, column in zip(names, _columns(value), strict=True))
        return [replace(column, column=name, position=at) for at, (name, column) in enumerate(found) if column]

    def are_equal(self, one: Any, other: Any, describer: Describer, deadline: Deadline) -> bool:
        if not type(one) is type(other) is sys.modules["pandas"].DataFrame or one.shape != other.shape:
            return False
        axes = (
            (first.array, second.array)
            for first, second in zip(one.axes, other.axes, strict=True)
            if _differ(first, second)
        )
        columns = zip(_columns(one), _columns(other), strict=True)
        return all(axis.nlevels == 1 for axis in (*one.axes, *other.axes)) and all(
            _equal(*pair, deadline) for part in (axes, columns) for pair in part
        )


def _differ(one: Any, other: Any) -> bool:
    """False where that is plain without reading them. The values of a range would first have to be made."""
    return not (one.is_(other) or (type(one) is type(other) is sys.modules["pandas"].RangeIndex and one.equals(other)))


def _columns(frame: Any) -> Any:
    """The arrays themselves. A Series of each would be noted in the frame."""
    return map(frame._mgr.iget_values, range(frame.shape[1]))


def _is_text(piece: Any) -> bool:
    """Then comparing and hashing its items runs no code of the user's."""
    return bool(sys.modules["pandas"].api.types.infer_dtype(piece, skipna=True) == "string")


def _narrower(column: Any, deadline: Deadline) -> Narrowing | None:
    pandas, name = sys.modules["pandas"], str(column.dtype.name)
    if name not in ("object", "str", "string"):
        return narrower_array(column, deadline) if type(column) is sys.modules["numpy"].ndarray else None
    if not all(_is_text(column[rows]) for rows in deadline.slices(len(column))):
        return None
    # Of an object column, only its pointers are sure to go: equal texts are often one object already.
    pieces = (pandas.unique(column[rows]).tolist() for rows in deadline.slices(len(column), PIECE // 4))
    return as_category(
        name, column.nbytes, len(column), ([text for text in piece if type(text) is str] for piece in pieces)
    )


def _equal(one: Any, other: Any, deadline: Deadline) -> bool:
    if type(one) is not type(other) or one.dtype != other.dtype:
        return False
    is_object = one.dtype.name == "object"
    if type(one) is sys.modules["numpy"].ndarray and not is_object:
        return equal_arrays(one, other, deadline)
    wrap = sys.modules["pandas"].arrays.NumpyExtensionArray if type(one) is sys.modules["numpy"].ndarray else None
    pairs = ((one[rows], other[rows]) for rows in deadline.slices(len(one)))
    return all(
        (not is_object or (_is_text(first) and _is_text(second)))
        and (wrap(first).equals(wrap(second)) if wrap else first.equals(second))
        for first, second in pairs
    )


READER = PandasReader
