"""Runs each operation on fake tensors once for given shapes. A model's layers repeat, and torch's own cache is slow."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch

_MOST = 20_000
_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


@dataclass(frozen=True, slots=True, kw_only=True)
class _Made:
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    shares: int | None  # the input whose storage it has
    offset: int


class _Input(NamedTuple):
    position: int


class _Unusual(Exception):
    """Shapes and types do not say all about this call."""


_results: dict[Hashable, Any] = {}


def fake_of(
    mode: FakeTensorMode, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> FakeTensor:
    with no_dispatch():
        return FakeTensor(mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device)


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """The product of a mixture of experts. On fake tensors torch refuses types that its real kernels take."""
    groups = (len(offs if left.dim() == 2 else left),) if left.dim() == right.dim() else ()
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


_SHAPES = {"aten::_grouped_mm": _grouped_product}


def run_remembered(mode: FakeTensorMode, operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    inputs: list[FakeTensor] = []
    try:
        described = _describe([arguments, list(keywords.values())], inputs)
        key = (operation, described, *keywords, torch.get_default_dtype()) if _leaves_shapes(operation) else None
    except _Unusual:
        key = None
    if key in _results:
        return _make(mode, _results[key], inputs)
    with mode:
        result = _SHAPES.get(operation.name(), operation)(*arguments, **keywords)
    if key is not None:
        if len(_results) >= _MOST:
            _results.clear()
        try:
            _results[key] = _recipe(result, inputs)
        except _Unusual:
            return result
    return result


@cache
def _leaves_shapes(operation: Any) -> bool:
    """Whether the operation leaves the shapes of its inputs as they are."""
    resizes = torch.Tag.inplace_view in operation.tags or any(
        argument.is_out for argument in operation._schema.arguments
    )
    return operation.namespace == "aten" and not resizes


def _check(tensor: Any) -> None:
    is_plain = type(tensor) is FakeTensor and tensor.constant is None and tensor.layout is torch.strided
    if not is_plain or tensor.is_conj() or tensor.is_neg():
        raise _Unusual


def _describe(value: Any, inputs: list[FakeTensor]) -> object:
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind in (list, tuple):
        return tuple([_describe(element, inputs) for element in value])
    _check(value)
    twin = next((index for index, tensor in enumerate(inputs[:4]) if tensor is value), None)
    inputs.append(value)
    return value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device, twin


def _recipe(result: Any, inputs: list[FakeTensor]) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_recipe(element, inputs) for element in result)
    if result is None:
        return None
    _check(result)
    if (same := next((index for index, tensor in enumerate(inputs) if tensor is result), None)) is not None:
        return _Input(same)
    storage, shape, strides = result.untyped_storage(), result.shape, result.stride()
    shares = next((index for index, tensor in enumerate(inputs) if tensor.untyped_storage() is storage), None)
    span = result.numel() and 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if shares is None and storage.nbytes() != span * result.element_size():
        raise _Unusual
    return _Made(
        shape=shape,
        strides=strides,
        dtype=result.dtype,
        device=result.fake_device,
        shares=shares,
        offset=result.storage_offset(),
    )


def _make(mode: FakeTensorMode, recipe: Any, inputs: list[FakeTensor]) -> Any:
    if type(recipe) is _Input:
        return inputs[recipe.position]
    if type(recipe) is not _Made:
        return recipe and type(recipe)(_make(mode, element, inputs) for element in recipe)
    if recipe.shares is None:
        return fake_of(mode, recipe.shape, recipe.strides, recipe.dtype, recipe.device)
    with no_dispatch():
        view = torch.empty(0, dtype=recipe.dtype, device="meta")
        view.set_(inputs[recipe.shares].untyped_storage(), recipe.offset, recipe.shape, recipe.strides)
        return FakeTensor(mode, view, recipe.device)
