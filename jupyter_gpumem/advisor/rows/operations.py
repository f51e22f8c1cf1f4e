"""What torch's functions and methods do with the axis of the batch. A method's owner is its first argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from jupyter_gpumem.advisor.rows.axes import (
    COMPARES_SAMPLES,
    OVER_THE_BATCH,
    along,
    broadcast,
    by_sample,
    flattened,
    loss,
    permuted,
    product,
    shape_of,
    swapped,
    transposed,
    without_axes,
)
from jupyter_gpumem.advisor.rows.values import (
    FALSE,
    Abstract,
    Constant,
    Count,
    Mixes,
    RowTotal,
    Tensor,
    Unlisted,
    as_axis,
    as_constant,
    as_tensor,
    fixed_tensor,
    is_same_for_any_batch,
    may_have_rows,
)
from jupyter_gpumem.advisor.source.syntax import words

DROPOUTS = words("alpha_dropout dropout dropout1d dropout2d dropout3d")
DRAWS = words("rand rand_like randn randn_like")
CONVERSIONS = words("""
    bfloat16 bool contiguous cpu cuda data detach double float half int long numpy to tolist type type_as
""")
_ELEMENTWISE = words("""
    abs add ceil celu clamp clamp_max clamp_min clip clone cos div elu eq erf exp expm1 floor full_like ge gelu gt
    hardsigmoid hardswish hardtanh le leaky_relu lerp log log1p logical_and logical_not logical_or logsigmoid lt
    masked_fill maximum minimum mish mul nan_to_num ne neg ones_like pow rand_like randn_like relu relu6 round rsqrt
    selu sigmoid sign silu sin softplus softsign sqrt square sub tanh where zeros_like
""")
_REDUCTIONS = words("all amax amin any argmax argmin logsumexp max mean min norm prod std sum var")
_BY_SAMPLE = words("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d avg_pool1d
    avg_pool2d avg_pool3d group_norm interpolate max_pool1d max_pool2d max_pool3d pixel_shuffle upsample
""")
_LOSSES = words("""
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss l1_loss mse_loss smooth_l1_loss
""")


@dataclass(frozen=True)
class Arguments:
    given: Sequence[Abstract]
    named: dict[str, Abstract] = field(default_factory=dict)

    @property
    def first(self) -> Tensor:
        return as_tensor(self.get(0, "input"))

    def get(self, position: int, *names: str, default: Abstract = None) -> Abstract:
        if position < len(self.given):
            return self.given[position]
        return next((self.named[name] for name in names if name in self.named), default)

    def sizes(self, start: int) -> list[Abstract]:
        """The sizes from that position on, which may be written one by one or as one tuple."""
        sizes = list(self.given[start:])
        return list(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes

    def require_fixed_options(self) -> None:
        if not is_same_for_any_batch([*self.given[1:], *self.named.values()]):
            raise Unlisted


def apply(name: str, arguments: Arguments) -> Abstract:
    if name in CONVERSIONS:
        return arguments.first
    if name in _ELEMENTWISE:
        operands = [*arguments.given, *arguments.named.values()]
        return broadcast(
            [operand for operand in operands if isinstance(operand, Tensor) or not is_same_for_any_batch(operand)]
        )
    if name in _REDUCTIONS:
        return _reduce(name, arguments)
    if name in DROPOUTS:
        arguments.require_fixed_options()
        return arguments.first
    if name in _BY_SAMPLE:
        arguments.require_fixed_options()
        return by_sample(arguments.first, least_axes=3)
    if name in _LOSSES or name in ("cross_entropy", "nll_loss"):
        return _loss_function(name, arguments)
    if name in _OTHERS:
        return _OTHERS[name](arguments)
    raise Unlisted


def _loss_function(name: str, arguments: Arguments) -> Abstract:
    reduction = as_constant(arguments.named.get("reduction", Constant("mean")))
    if len(arguments.given) != 2:
        raise Unlisted
    if not set(arguments.named) <= {"reduction", "label_smoothing", "beta", "delta", "pos_weight"}:
        raise Unlisted
    return loss(arguments.first, as_tensor(arguments.given[1]), str(reduction), is_by_class=name not in _LOSSES)


def _reduce(name: str, arguments: Arguments) -> Abstract:
    tensor = arguments.first
    position = 2 if name == "norm" else 1
    chosen = arguments.get(position, "dim", "axis")
    if name in ("max", "min") and isinstance(chosen, Tensor):
        return broadcast([tensor, chosen])
    if chosen is None:
        axes = list(range(tensor.axes))
    else:
        axes = [as_axis(axis, tensor.axes) for axis in (chosen if isinstance(chosen, (tuple, list)) else [chosen])]
    if tensor.batch_axis in axes:
        if name in ("sum", "mean"):
            return RowTotal(is_mean=name == "mean")
        raise Mixes(OVER_THE_BATCH)
    if name in ("std", "var") and len(arguments.given) > 2:  # the third is `unbiased`
        raise Unlisted
    keeps = as_constant(arguments.get(position + 1, "keepdim", "keepdims", default=FALSE))
    result = Tensor(tensor.axes, tensor.batch_axis) if keeps else without_axes(tensor, axes)
    return (result, result) if name in ("max", "min") and chosen is not None else result


def _reshape(arguments: Arguments) -> Tensor:
    """A row's elements stay together only if the rows come first before and after."""
    tensor, sizes = arguments.first, arguments.sizes(1)
    if tensor.batch_axis is None and is_same_for_any_batch(sizes):
        return _of_sizes(sizes)
    if tensor.batch_axis != 0 or not sizes or not is_same_for_any_batch(sizes[1:]):
        raise Unlisted
    if sizes[0] == Count():
        return replace(tensor, axes=len(sizes))
    has_whole_rows = tensor.axes > 1 or all(size == Constant(1) for size in sizes[1:])
    if sizes[0] == Constant(-1) and has_whole_rows:  # the first axis may now have several entries for each row
        return replace(tensor, axes=len(sizes), is_input=tensor.is_input and tensor.axes == 1)
    raise Unlisted


def _of_sizes(sizes: list[Abstract]) -> Tensor:
    positions = [axis for axis, size in enumerate(sizes) if not is_same_for_any_batch(size)]
    if len(positions) > 1 or any(sizes[axis] != Count() for axis in positions):
        raise Unlisted
    return Tensor(len(sizes), positions[0]) if positions else fixed_tensor([size == Constant(1) for size in sizes])


def _expand(arguments: Arguments) -> Tensor:
    tensor, wanted = arguments.first, _of_sizes(arguments.sizes(1))
    if wanted.batch_axis is not None:
        return broadcast([tensor, wanted])
    if tensor.batch_axis is None:
        return Tensor(wanted.axes)
    if wanted.axes < tensor.axes or arguments.sizes(1)[tensor.batch_axis - tensor.axes] != Constant(-1):
        raise Unlisted
    return Tensor(wanted.axes, tensor.batch_axis + wanted.axes - tensor.axes)


def _repeat(arguments: Arguments) -> Tensor:
    tensor, sizes = arguments.first, arguments.sizes(1)
    if tensor.batch_axis is None:
        return _expand(arguments)
    if len(sizes) != tensor.axes or sizes[tensor.batch_axis] != Constant(1) or not is_same_for_any_batch(sizes):
        raise Unlisted
    return Tensor(tensor.axes, tensor.batch_axis)


def _unsqueeze(arguments: Arguments) -> Tensor:
    tensor = arguments.first
    axis = as_axis(arguments.get(1, "dim"), tensor.axes + 1)
    if tensor.batch_axis is None:
        is_single = [old in tensor.single for old in range(-tensor.axes, 0)]
        return fixed_tensor([*is_single[:axis], True, *is_single[axis:]])
    if axis <= tensor.batch_axis:
        return replace(tensor, axes=tensor.axes + 1, batch_axis=tensor.batch_axis + 1)
    return replace(tensor, axes=tensor.axes + 1)


def _squeeze(arguments: Arguments) -> Tensor:
    """The axis is taken to have a size of 1. A bare `squeeze()` is refused: it drops the batch axis of a single row."""
    tensor = arguments.first
    axis = as_axis(arguments.get(1, "dim"), tensor.axes)
    if axis == tensor.batch_axis:
        raise Unlisted
    return replace(without_axes(tensor, [axis]), is_input=tensor.is_input)


def _joined(arguments: Arguments) -> Tensor:
    members = arguments.get(0, "tensors")
    if not isinstance(members, (tuple, list)) or not members:
        raise Unlisted
    tensors = {Tensor(member.axes, member.batch_axis) for member in map(as_tensor, members)}
    if len(tensors) != 1:
        raise Unlisted
    return tensors.pop()


def _concatenate(arguments: Arguments) -> Tensor:
    tensor = _joined(arguments)
    if as_axis(arguments.get(1, "dim", "axis", default=Constant(0)), tensor.axes) == tensor.batch_axis:
        raise Unlisted
    return tensor


def _stack(arguments: Arguments) -> Tensor:
    return _unsqueeze(Arguments([_joined(arguments), arguments.get(1, "dim", default=Constant(0))]))


def _chunk(arguments: Arguments) -> tuple[Tensor, ...]:
    tensor, count = arguments.first, int(as_constant(arguments.get(1, "chunks"), int))
    axis = as_axis(arguments.get(2, "dim", default=Constant(0)), tensor.axes)
    if axis == tensor.batch_axis:
        raise Unlisted
    return (tensor,) * count


def _pad(arguments: Arguments) -> Tensor:
    tensor, widths = arguments.first, arguments.get(1, "pad")
    arguments.require_fixed_options()
    if not isinstance(widths, (tuple, list)) or tensor.axes - len(widths) // 2 <= (tensor.batch_axis or 0):
        raise Unlisted
    return Tensor(tensor.axes, tensor.batch_axis)


def _size(arguments: Arguments) -> Abstract:
    tensor, axis = arguments.first, arguments.get(1, "dim")
    return shape_of(tensor) if axis is None else shape_of(tensor)[as_axis(axis, tensor.axes)]


def _attention(arguments: Arguments) -> Tensor:
    tensors = [as_tensor(argument) for argument in arguments.given[:3]]
    if len(tensors) != 3 or any(tensor.batch_axis != 0 or tensor.axes < 3 for tensor in tensors):
        raise Unlisted
    if arguments.get(4, "dropout_p", default=Constant(0)) != Constant(0):
        raise Unlisted
    mask = arguments.get(3, "attn_mask", default=Constant(None))
    return broadcast(tensors if mask == Constant(None) else [*tensors, mask])


def _range(arguments: Arguments) -> Tensor:
    if not is_same_for_any_batch(list(arguments.given)):
        raise Unlisted
    return Tensor(1)


def _between_rows(arguments: Arguments) -> Tensor:
    sides = arguments.given[:2]
    has_own_points = any(isinstance(side, Tensor) and side.axes > 2 for side in sides)  # as a point cloud has
    if all(map(may_have_rows, sides)) and not has_own_points:
        raise Mixes(COMPARES_SAMPLES)
    raise Unlisted


def _softmax(arguments: Arguments) -> Tensor:
    implicit = Constant(0 if arguments.first.axes in (1, 3) else 1)  # torch's choice where none is given
    return along(arguments.first, arguments.get(1, "dim", default=implicit))


def _permute(arguments: Arguments) -> Tensor:
    return permuted(arguments.first, [as_axis(size, arguments.first.axes) for size in arguments.sizes(1)])


def _flatten(arguments: Arguments) -> Tensor:
    start = arguments.get(1, "start_dim", default=Constant(0))
    return flattened(arguments.first, start, arguments.get(2, "end_dim", default=Constant(-1)))


def _top(arguments: Arguments) -> tuple[Tensor, Tensor]:
    result = along(arguments.first, arguments.get(2, "dim", default=Constant(-1)))
    return result, result


def _product(arguments: Arguments) -> Tensor:
    return product(arguments.get(0), arguments.get(1, "other"))


_OTHERS: dict[str, Callable[[Arguments], Abstract]] = {
    **dict.fromkeys(("zeros", "ones", "rand", "randn"), lambda call: _of_sizes(call.sizes(0))),
    **dict.fromkeys(("new_zeros", "new_ones"), lambda call: _of_sizes(call.sizes(1))),
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concatenate),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("matmul", "mm", "bmm"), _product),
    **dict.fromkeys(("cdist", "pdist"), _between_rows),
    "arange": _range,
    "chunk": _chunk,
    "cumsum": lambda call: along(call.first, call.get(1, "dim")),
    "expand": _expand,
    "flatten": _flatten,
    "normalize": lambda call: along(call.first, call.get(2, "dim", default=Constant(1))),
    "pad": _pad,
    "permute": _permute,
    "repeat": _repeat,
    "scaled_dot_product_attention": _attention,
    "size": _size,
    "squeeze": _squeeze,
    "stack": _stack,
    "t": lambda call: transposed(call.get(0)),
    "topk": _top,
    "transpose": lambda call: swapped(call.first, call.get(1, "dim0"), call.get(2, "dim1")),
    "unsqueeze": _unsqueeze,
}
