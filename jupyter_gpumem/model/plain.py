"""Records to plain JSON values and back."""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [to_plain(item) for item in value]
    return value


def from_plain(kind: type[T], data: object) -> T:
    """Build the record `kind`. Keys that it does not know are skipped, and a wrong value raises ValueError."""
    return cast(T, _build(kind, data, kind.__name__.lower()))


def _build(kind: Any, data: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):  # always `X | None`
        return None if data is None else _build(arguments[0], data, where)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, Mapping):
        return _build_record(kind, data, where)
    if origin is Mapping and isinstance(data, Mapping):
        return {key: _build(arguments[1], item, f"{where}.{key}") for key, item in data.items()}
    if origin is tuple and isinstance(data, list):
        return tuple(_build(arguments[0], item, where) for item in data)
    if (origin is Literal and data in arguments) or type(data) is kind or (kind is float and type(data) is int):
        return data
    raise ValueError(f"{where} cannot be {data!r:.60}")


def _build_record(kind: Any, data: Mapping[str, Any], where: str) -> Any:
    hints = _types_of_fields(kind)
    try:
        return kind(**{key: _build(hints[key], data[key], f"{where}.{key}") for key in hints if key in data})
    except TypeError as error:
        raise ValueError(f"{where} is incomplete: {error}") from None


@cache
def _types_of_fields(kind: Any) -> dict[str, Any]:
    """Python 3.10's `get_type_hints` fails on the class itself, at its `KW_ONLY`."""
    annotated = types.SimpleNamespace(__annotations__={field.name: field.type for field in fields(kind)})
    return get_type_hints(annotated, vars(sys.modules[kind.__module__]))
