"""Sizes polars' frames column by column, so that frames which share a column count it once."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from jupyter_gpumem.model.facts.contents import Narrowing
from jupyter_gpumem.model.facts.values import Array, Described
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.probes.contents import Deadline, as_category, narrower_float, narrower_integer
from jupyter_gpumem.probes.scan.kinds import Form, Kind, LibraryType, variables_of
from jupyter_gpumem.probes.scan.position import Position
from jupyter_gpumem.probes.scan.reader import Describer, Reader
from jupyter_gpumem.probes.scan.walk import Walk

_USUAL_ITEM_BYTES = 8
_CODE_BYTES = 4  # of a Categorical
_VIEW_BYTES = 16  # that each text has besides its characters, and that polars leaves out of its estimate


class PolarsReader(Reader):
    def types(self) -> list[LibraryType]:
        polars = sys.modules["polars"]
        return [LibraryType(polars.DataFrame, Form.ARRAY, _frame), LibraryType(polars.Series, Form.ARRAY, _series)]

    def describe(self, value: object, describer: Describer) -> Described | None:
        inner = describer.get(value, "_df") if describer.is_a(value, "polars", "DataFrame") else None
        return None if inner is None else Array(tuple(inner.shape()), "object", _USUAL_ITEM_BYTES, library="polars")

    def narrowings(self, value: Any, describer: Describer, deadline: Deadline) -> list[Narrowing] | None:
        if type(value) is not sys.modules["polars"].DataFrame:
            return None
        narrowings = []
        for position, column in enumerate(value.get_columns()):
            if narrowing := _narrower(column, deadline):
                narrowings.append(replace(narrowing, column=column.name, position=position))
        return narrowings

    def are_equal(self, one: Any, other: Any, describer: Describer, deadline: Deadline) -> bool:
        polars = sys.modules["polars"]
        if not type(one) is type(other) is polars.DataFrame or (one.shape, one.schema) != (other.shape, other.schema):
            return False
        if polars.Object in one.dtypes:
            return False
        return all(one[rows].equals(other[rows]) for rows in deadline.slices(len(one)))


def _narrower(column: Any, deadline: Deadline) -> Narrowing | None:
    name, pieces = str(column.dtype).lower(), (column[rows] for rows in deadline.slices(len(column)))
    if name == "string":  # the characters are left out, since short texts lie inside their views
        distinct = (piece.unique().to_list() for piece in pieces)
        return as_category(name, _VIEW_BYTES * len(column), len(column), distinct, _CODE_BYTES)
    if name == "float64":  # to polars, NaN is the greatest number
        numbers = (piece.drop_nulls().drop_nans() for piece in pieces)
        return narrower_float(len(column), numbers, lambda piece: piece.sort())
    ranges = ((piece.min(), piece.max()) for piece in pieces if piece.null_count() < len(piece))
    return narrower_integer(name, 8 if name.endswith("64") else 4, len(column), ranges)


def _frame(walk: Walk, frame: object, kind: Kind, position: Position) -> None:
    if (inner := variables_of(frame, kind).get("_df")) is not None:
        for column in inner.get_columns():
            _column(walk, column, position)


def _series(walk: Walk, series: object, kind: Kind, position: Position) -> None:
    if (inner := variables_of(series, kind).get("_s")) is not None:
        _column(walk, inner, position)


def _column(walk: Walk, column: Any, position: Position) -> None:
    """`column` is polars' own Rust object, of which there are no subclasses."""
    size, length, dtype = column.estimated_size(), column.len(), column.dtype()
    position.tally.arrays += 1
    if size and dtype.is_numeric() and column.n_chunks() == 1 and not dtype.is_decimal():
        address = column.as_single_ptr()
        walk.ledger.hold(position.tally, (address, size - _null_mask_bytes(column), RAM), position.role)
    else:
        # polars gives no address for these. Columns that agree in all of this are nearly always the same memory.
        identity = hash((column.name(), str(dtype), length, size))
        views = _VIEW_BYTES * length if str(dtype) in ("String", "Binary") else 0
        walk.ledger.hold_scattered(position.tally, identity, size + views)


def _null_mask_bytes(column: Any) -> int:
    """polars' estimate includes the mask of nulls, which lies apart from the values."""
    return int(column.estimated_size() % column.len())


READER = PolarsReader
