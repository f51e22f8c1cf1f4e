"""Where the axis of the batch goes when tensors are broadcast, multiplied, reordered or reduced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jupyter_gpumem.advisor.rows.values import (
    NUMBER,
    Abstract,
    Count,
    Mixes,
    RowTotal,
    Tensor,
    Unlisted,
    as_axis,
    as_tensor,
    fixed_tensor,
    has_rows,
    may_have_rows,
)

COMPARES_SAMPLES = "compares the samples of a batch with each other"
OVER_THE_BATCH = "computes something over the whole batch"


def broadcast(operands: Sequence[Abstract]) -> Tensor:
    if any(isinstance(operand, RowTotal) for operand in operands) and any(map(has_rows, operands)):
        raise Mixes("uses a figure that is computed over the whole batch")
    tensors = [as_tensor(operand) for operand in operands]
    axes = max((tensor.axes for tensor in tensors), default=0)
    positions = {axes - tensor.axes + tensor.batch_axis for tensor in tensors if tensor.batch_axis is not None}
    if len(positions) > 1:
        raise Mixes(COMPARES_SAMPLES)
    fixed = [tensor for tensor in tensors if tensor.batch_axis is None]
    if not positions:
        return fixed_tensor([all(_is_stretched(other, axis) for other in fixed) for axis in range(-axes, 0)])
    batch_axis = positions.pop()
    if not all(_is_stretched(other, batch_axis - axes) for other in fixed):
        raise Unlisted("uses a tensor that may be made for one batch size")
    return Tensor(axes, batch_axis)


def _is_stretched(tensor: Tensor, axis_from_last: int) -> bool:
    return axis_from_last < -tensor.axes or axis_from_last in tensor.single


def by_sample(tensor: Tensor, least_axes: int) -> Tensor:
    """An operation that takes the first axis for the batch, and keeps the number of axes."""
    if tensor.batch_axis is not None and (tensor.batch_axis != 0 or tensor.axes < least_axes):
        raise Unlisted
    return Tensor(tensor.axes, tensor.batch_axis)


def along(tensor: Tensor, axis: Abstract) -> Tensor:
    """An operation that works along one axis, and keeps it."""
    if as_axis(axis, tensor.axes) == tensor.batch_axis:
        raise Mixes(OVER_THE_BATCH)
    return Tensor(tensor.axes, tensor.batch_axis)


def without_axes(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    if tensor.batch_axis is None:
        return Tensor(tensor.axes - len(axes))
    before = sum(axis < tensor.batch_axis for axis in axes)
    return Tensor(tensor.axes - len(axes), tensor.batch_axis - before)


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(tensor.axes)):
        raise Unlisted
    if tensor.batch_axis is None:
        return fixed_tensor([axis - tensor.axes in tensor.single for axis in order])
    return replace(tensor, batch_axis=order.index(tensor.batch_axis))


def swapped(tensor: Tensor, one: Abstract, other: Abstract) -> Tensor:
    order, first, second = list(range(tensor.axes)), as_axis(one, tensor.axes), as_axis(other, tensor.axes)
    order[first], order[second] = second, first
    return permuted(tensor, order)


def transposed(value: Abstract) -> Tensor:
    """`.T`. Whatever was computed from a batch and is then transposed is taken to have had its rows first."""
    tensor = Tensor(2, 0) if may_have_rows(value) and not has_rows(value) else as_tensor(value)
    return permuted(tensor, range(tensor.axes)[::-1])


def product(left: Abstract, right: Abstract) -> Tensor:
    second = as_tensor(right)
    if second.axes > 1 and second.batch_axis == second.axes - 1 and may_have_rows(left):
        raise Mixes(COMPARES_SAMPLES)
    first = as_tensor(left)
    if first.batch_axis == first.axes - 1 or second.batch_axis == max(0, second.axes - 2):
        raise Mixes(OVER_THE_BATCH)
    if first.axes < 2 or second.axes < 1:
        raise Unlisted
    if second.axes == 1:
        return without_axes(first, [first.axes - 1])
    if second.batch_axis is None and second.axes == 2:  # a matrix of weights, whose axes are not stretched
        return Tensor(first.axes, first.batch_axis)
    return broadcast([first, second])


def flattened(tensor: Tensor, start: Abstract, end: Abstract) -> Tensor:
    first, last = as_axis(start, tensor.axes), as_axis(end, tensor.axes)
    merged = range(first + 1, last + 1)
    if tensor.batch_axis in merged:
        raise Unlisted
    return replace(without_axes(tensor, merged), is_input=tensor.is_input)


def loss(outputs: Tensor, targets: Tensor, reduction: str, *, is_by_class: bool) -> Abstract:
    """With a label for each position, some are often ignored, so that the mean is not one over the rows."""
    if is_by_class:
        is_table_of_scores = outputs.axes == 2 and outputs.batch_axis == 0
        if not (is_table_of_scores and has_rows(targets) and targets.is_input):
            raise Unlisted
        each = Tensor(1, 0)
    else:
        each = broadcast([outputs, targets])
    if not has_rows(each):
        raise Unlisted
    return each if reduction == "none" else RowTotal(is_mean=reduction == "mean")


def shape_of(tensor: Tensor) -> tuple[Abstract, ...]:
    return tuple(Count() if axis == tensor.batch_axis else NUMBER for axis in range(tensor.axes))
