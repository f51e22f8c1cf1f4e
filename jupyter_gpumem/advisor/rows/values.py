"""What the check knows of a value. Tuples, lists and dicts of these values stand for themselves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jupyter_gpumem.advisor.flow.values import Function
from jupyter_gpumem.model.facts.values import Layer

Abstract = Any  # one of the classes below, a `Layer`, or a container of them


class Unlisted(Exception):
    """The check does not know what this operation does with the rows."""


class Mixes(Exception):
    """A row's result does depend on the other rows. The message completes "line 3 ..."."""


@dataclass(frozen=True)
class Tensor:
    axes: int
    batch_axis: int | None = None  # None if it is the same for any batch, as a weight or a number is
    is_input: bool = False  # it may share its memory with what the caller passed
    single: frozenset[int] = frozenset()  # without a batch: the axes, counted from the last as -1, whose size is 1


@dataclass(frozen=True)
class Constant:
    value: object


@dataclass(frozen=True)
class Count:
    """The number of rows, or a multiple of it."""


@dataclass(frozen=True)
class RowTotal:
    """A sum or a mean over the rows."""

    is_mean: bool


@dataclass(frozen=True)
class LoaderBatch:
    """What a loader gives: tensors with their rows first, alone or in a container."""

    axes: tuple[int, ...] = ()  # of each tensor, where the run shows them


@dataclass(frozen=True)
class Output:
    """What a library's model returns: a record of tensors with their rows first."""

    has_loss: bool
    logit_axes: int


@dataclass(frozen=True)
class Offset:
    """The variable of a loop over `range(0, n, batch_size)`."""


@dataclass(frozen=True)
class Plain:
    """The same for any batch, and no tensor: a device, a type or a setting."""


@dataclass(frozen=True)
class Import:
    dotted: str


@dataclass(frozen=True, eq=False)
class UserMethod:
    """A function of the user's, with the layer that is its `self`."""

    function: Function
    owner: Layer | None = None


@dataclass(frozen=True)
class Unknown:
    """The result of an operation that was not followed."""

    is_from_batch: bool = True


NUMBER = Tensor(0)
FALSE = Constant(value=False)


def fixed_tensor(is_single: Sequence[bool]) -> Tensor:
    """A tensor that is the same for any batch. `is_single` says for each axis whether its size is 1."""
    axes = len(is_single)
    return Tensor(axes, single=frozenset(axis - axes for axis in range(axes) if is_single[axis]))


def has_rows(value: Abstract) -> bool:
    return isinstance(value, Tensor) and value.batch_axis is not None


def may_have_rows(value: Abstract) -> bool:
    return has_rows(value) or isinstance(value, LoaderBatch) or value == Unknown(is_from_batch=True)


def as_tensor(value: Abstract) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Constant) and isinstance(value.value, (int, float)):
        return NUMBER
    if isinstance(value, LoaderBatch) and len(value.axes) == 1:
        return Tensor(value.axes[0], 0, is_input=True)
    raise Unlisted


def as_constant(value: Abstract, kind: type | tuple[type, ...] = object) -> Any:
    if not isinstance(value, Constant) or not isinstance(value.value, kind):
        raise Unlisted
    return value.value


def as_axis(value: Abstract, axes: int) -> int:
    """The axis that a constant such as -1 names, counted from the first."""
    if not isinstance(value, Constant) or type(value.value) is not int or not -axes <= value.value < axes:
        raise Unlisted
    return value.value % axes


def is_same_for_any_batch(value: Abstract) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(is_same_for_any_batch, value))
    if isinstance(value, Tensor):
        return value.batch_axis is None
    return isinstance(value, (Constant, Plain, Import, Layer))
