"""The shape that each known function of NumPy, torch, SciPy and scikit-learn gives, and where its axes come from."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jupyter_gpumem.advisor.shapes.links import (
    UNKNOWN,
    Axes,
    AxisLink,
    Operand,
    ShapeOutcome,
    ValuesAndIndices,
    aligned,
    as_floats,
    by_entry,
    combined,
    is_none,
    kept_axes,
    link_of,
    made_from,
    no_axes,
    product,
    rearranged,
    with_type,
)
from jupyter_gpumem.advisor.source.syntax import last_name, words
from jupyter_gpumem.model.facts.operands import NUMBER
from jupyter_gpumem.model.facts.values import Array
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.sizing.shapes import ITEM_BYTES

MOVES = words("cpu cuda to")
REDUCTIONS = words("""
    all amax amin any argmax argmin count_nonzero logsumexp max mean median min nanargmax nanargmin nanmax nanmean
    nanmin nansum norm prod std sum var vector_norm
""")
_CASTS = {"bool": "bool", "double": "float64", "float": "float32", "half": "float16", "int": "int32", "long": "int64"}
_COPIES = words("array as_tensor asarray astype clone contiguous copy detach from_numpy numpy tensor type type_as")
_TO_FLOATS = words("""
    acos arccos arcsin arctan arctan2 asin atan atan2 cos deg2rad degrees div divide exp expm1 hypot log log10 log1p
    log2 logaddexp rad2deg radians reciprocal rsqrt sigmoid sin sqrt tan tanh
""")
_TO_TRUTH = words("""
    eq equal ge greater gt isclose isfinite isnan le less logical_and logical_not logical_or logical_xor lt ne not_equal
""")
_SAME_TYPE = words("""
    abs absolute add bitwise_xor ceil clamp clamp_max clamp_min clip fabs floor gelu masked_fill maximum minimum mod mul
    multiply nan_to_num neg negative pow power relu round sign square sub subtract where
""")
_PAIR_FUNCTIONS = words("""
    cdist cos_sim cosine_distances cosine_similarity distance_matrix dot_score euclidean_distances haversine_distances
    linear_kernel manhattan_distances pairwise_distances pytorch_cos_sim rbf_kernel
""")
# Others, such as "seuclidean" and "mahalanobis", take their scale from all the rows.
_METRICS_BY_PAIR = words("""
    braycurtis canberra chebyshev cityblock correlation cosine euclidean hamming haversine jaccard l1 l2 manhattan
    minkowski sqeuclidean
""")


@dataclass(frozen=True)
class ArrayCall:
    node: ast.Call
    name: str
    given: list[Operand]  # by position; the owner of a method comes first
    named: Mapping[str | None, Operand]
    is_method: bool

    @property
    def array(self) -> Array:
        """The first operand. Only for the functions that `outcome_of` has checked it for."""
        return self.given[0].value  # type: ignore[no-any-return]

    def argument(self, position: int, *names: str) -> Operand | None:
        """None too where the call passes `None`."""
        named = next((self.named[name] for name in names if name in self.named), None)
        operand = self.given[position] if position < len(self.given) else named
        return None if operand is None or is_none(operand.node) else operand

    def value(self, position: int, *names: str, default: Any = None) -> Any:
        operand = self.argument(position, *names)
        return default if operand is None else operand.value

    def numbers_from(self, position: int) -> tuple[int, ...] | None:
        """Of `x.view(2, 3)` and `x.view((2, 3))` alike."""
        values = tuple(operand.value for operand in self.given[position:])
        if len(values) == 1 and isinstance(values[0], tuple):
            values = values[0]
        return values if values and all(type(value) is int for value in values) else None


def outcome_of(call: ArrayCall) -> ShapeOutcome:
    if "out" in call.named or None in call.named or not call.given:
        return UNKNOWN
    if call.name in _FROM_ANYTHING:
        return _FROM_ANYTHING[call.name](call)
    if call.name in _FROM_ARRAY and isinstance(call.given[0].value, Array):
        return _FROM_ARRAY[call.name](call)
    return UNKNOWN


def _axes(written: Any, count: int) -> list[int] | None:
    """The written axes, with none negative. None unless each is one of the `count` axes."""
    listed = written if isinstance(written, tuple) else (written,)
    if not listed or any(type(axis) is not int or not -count <= axis < count for axis in listed):
        return None
    return [axis % count for axis in listed]


def _named_type(call: ArrayCall) -> str | None:
    if call.name in _CASTS:
        return _CASTS[call.name]
    values = (operand.value for operand in (*call.given, *call.named.values()))
    return next((value for value in values if type(value) is str and value in ITEM_BYTES), None)


def _copy(call: ArrayCall) -> ShapeOutcome:
    result = call.array
    if "ndmin" in call.named:
        return UNKNOWN
    if result.is_frame:
        result = values_of(result)
    if dtype := _named_type(call):
        result = with_type(result, dtype)
    if call.name in ("detach", "numpy", "tensor"):
        result = replace(result, has_graph=False)
    if call.name in ("array", "asarray", "numpy"):
        result = replace(result, library="numpy", device=RAM)
    if call.name in ("as_tensor", "from_numpy", "tensor"):
        result = replace(result, library="torch")
    if call.name == "cpu":
        result = replace(result, device=RAM)
    if call.array.is_frame and call.name in ("astype", "copy"):
        result = replace(result, library=call.array.library)
    link = link_of([(call.given[0], kept_axes(result))])
    return ShapeOutcome(result, link, is_view=call.name in ("asarray", "detach", "from_numpy", "numpy"))


def values_of(frame: Array) -> Array:
    """Its columns each have their own type, so this takes the widest."""
    return Array(frame.shape, dtype="float64", item_bytes=8)


def _each_entry(call: ArrayCall) -> ShapeOutcome:
    passed = [operand for name, operand in call.named.items() if name != "dtype"]
    operands = [operand for operand in (*call.given, *passed) if not is_none(operand.node)]
    if not operands or (call.name == "where" and len(operands) != 3):
        return UNKNOWN
    outcome = by_entry(operands)
    if outcome.value is None:
        return UNKNOWN
    result = as_floats(outcome.value) if call.name in _TO_FLOATS else outcome.value
    if call.name == "equal" and result.library == "torch":  # which gives one answer for all entries
        return UNKNOWN
    dtype = "bool" if call.name in _TO_TRUTH else _named_type(call)
    if dtype:
        result = with_type(result, dtype)
    return replace(outcome, value=result)


def _reduction(call: ArrayCall) -> ShapeOutcome:
    array, name = call.array, call.name
    if isinstance(call.node.func, ast.Name) and name in ("all", "any", "max", "min", "sum") and not call.named:
        return UNKNOWN  # Python's own
    if name in ("max", "min") and isinstance(call.value(1), Array):
        return by_entry(call.given)
    axis_position = 2 if name.endswith("norm") else 1  # a norm's order comes first
    if (axes := _axes_after_reduction(call, axis_position)) is None:
        return UNKNOWN
    outcome = rearranged(call.given[0], axes)
    result = _reduced_type(call, outcome.value)
    has_axis = call.argument(axis_position, "axis", "dim") is not None
    if has_axis and array.library == "torch" and name in ("max", "median", "min"):
        return ShapeOutcome(ValuesAndIndices(result, name), outcome.link)
    inner_bytes = 2 * as_floats(array).bytes if array.library == "numpy" and name in ("norm", "std", "var") else 0
    return ShapeOutcome(result, outcome.link and replace(outcome.link, inner_bytes=inner_bytes))


def _axes_after_reduction(call: ArrayCall, axis_position: int) -> Axes | None:
    """None if the arguments are not understood."""
    rank = len(call.array.shape)
    written = call.argument(axis_position, "axis", "dim")
    reduced = _axes(written.value, rank) if written else list(range(rank))
    # In torch `keepdim` may follow the axis. For the others only its keyword is understood.
    follows_axis = call.array.library == "torch" and call.name not in ("std", "var")
    keepdim_position = axis_position + 1 if follows_axis else len(call.given)
    keepdim = call.value(keepdim_position, "keepdim", "keepdims", default=False)
    if reduced is None or type(keepdim) is not bool or len(call.given) > max(axis_position, keepdim_position) + 1:
        return None
    if keepdim:
        return tuple(None if axis in reduced else axis for axis in range(rank))
    return tuple(axis for axis in range(rank) if axis not in reduced)


def _reduced_type(call: ArrayCall, result: Array) -> Array:
    if dtype := _named_type(call):
        return with_type(result, dtype)
    if call.name in ("all", "any"):
        return with_type(result, "bool")
    if "arg" in call.name or call.name == "count_nonzero" or (call.name == "sum" and not result.is_floating):
        return with_type(result, "int64")
    return result if call.name.endswith(("max", "min")) else as_floats(result)


# For each: the position of its axis among the arguments, and the axis that it takes if none is given.
_ALONG_ONE_AXIS = {
    "argpartition": (2, -1),
    "argsort": (1, -1),
    "cumsum": (1, None),
    "log_softmax": (1, None),
    "normalize": (2, 1),
    "partition": (2, -1),
    "softmax": (1, None),
    "sort": (1, -1),
    "topk": (2, -1),
}


def _along_one_axis(call: ArrayCall) -> ShapeOutcome:
    array = call.array
    position, default = _ALONG_ONE_AXIS[call.name]
    is_torch = array.library == "torch"
    if call.name in ("partition", "sort") and call.is_method and not is_torch:  # these work in place
        return UNKNOWN
    is_flattened = any(is_none(operand.node) for operand in (*call.given, *call.named.values()))
    along = _axes(call.value(position, "axis", "dim", default=default), len(array.shape))
    if along is None or is_flattened:
        return UNKNOWN
    result = with_type(array, "int64") if call.name.startswith("arg") else array
    if call.name == "topk":
        if type(count := call.value(1, "k")) is not int:
            return UNKNOWN
        result = replace(
            array, shape=tuple(count if axis in along else length for axis, length in enumerate(array.shape))
        )
    link = link_of([(call.given[0], kept_axes(array))], mixed=frozenset(along))
    return ShapeOutcome(
        ValuesAndIndices(result, call.name) if is_torch and call.name in ("sort", "topk") else result, link
    )


def _picked_along_axis(call: ArrayCall) -> ShapeOutcome:
    if call.name == "gather":
        index, written = call.argument(2, "index"), call.value(1, "dim")
    else:
        index, written = call.argument(1, "indices"), call.value(2, "axis", "dim")
    along = _axes(written, len(call.array.shape))
    if not along or not index or not isinstance(index.value, Array) or len(index.value.shape) != len(call.array.shape):
        return UNKNOWN
    lengths = enumerate(zip(call.array.shape, index.value.shape, strict=True))
    mixed = frozenset(axis for axis, (one, other) in lengths if axis in along or one != other)
    link = link_of(((operand, kept_axes(call.array)) for operand in (call.given[0], index)), mixed=mixed)
    return ShapeOutcome(replace(call.array, shape=index.value.shape), link)


def _with_new_axis(call: ArrayCall) -> ShapeOutcome:
    axes: list[int | None] = list(kept_axes(call.array))
    written = call.value(1, "axis", "dim")
    if type(written) is not int or not (new := _axes(written, len(axes) + 1)):
        return UNKNOWN
    axes.insert(new[0], None)
    return rearranged(call.given[0], tuple(axes))


def _squeezed(call: ArrayCall) -> ShapeOutcome:
    shape = call.array.shape
    if call.argument(1, "axis", "dim") is None:  # it would also take the axis of a last block that has one row
        return ShapeOutcome(replace(call.array, shape=_without_ones(shape)), is_view=True)
    if (gone := _axes(call.value(1, "axis", "dim"), len(shape))) is None:
        return UNKNOWN
    axes = tuple(axis for axis, length in enumerate(shape) if axis not in gone or length != 1)
    return rearranged(call.given[0], axes, mixed=(position for position, axis in enumerate(axes) if axis in gone))


def _transposed(call: ArrayCall) -> ShapeOutcome:
    axes = list(kept_axes(call.array))[::-1]
    if len(call.given) > 1 or call.named:
        written = _axes(call.numbers_from(1), len(axes))
        is_swap = call.name == "swapaxes" or (call.name == "transpose" and call.array.library == "torch")
        if written is None or len(set(written)) != (2 if is_swap else len(axes)):
            return UNKNOWN
        swaps = dict(zip(written, written[::-1], strict=True))
        axes = [swaps.get(axis, axis) for axis in range(len(axes))] if is_swap else list(written)
    return rearranged(call.given[0], tuple(axes))


def _reshaped(call: ArrayCall) -> ShapeOutcome:
    old = call.array.shape
    written = (-1,) if call.name in ("flatten", "ravel") else call.numbers_from(1)
    if written is None or 0 in written or call.named or (call.name == "flatten" and len(call.given) > 1):
        return UNKNOWN
    rest = math.prod(old) // abs(math.prod(written))
    new = tuple(rest if length == -1 else length for length in written)
    if math.prod(new) != math.prod(old):
        return UNKNOWN
    if _without_ones(old) != _without_ones(new):  # axes are split or joined, so none can be followed
        return ShapeOutcome(replace(call.array, shape=new), is_view=True)
    long_axes = [axis for axis, length in enumerate(old) if length != 1]
    axes = tuple(None if length == 1 else long_axes.pop(0) for length in new)
    return rearranged(call.given[0], axes, mixed=(axis for axis, length in enumerate(written) if length != -1))


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _expanded(call: ArrayCall) -> ShapeOutcome:
    other = call.value(1)
    written = other.shape if call.name == "expand_as" and isinstance(other, Array) else call.numbers_from(1)
    if written is None or len(written) < len(call.array.shape):
        return UNKNOWN
    old = (1,) * (len(written) - len(call.array.shape)) + call.array.shape
    shape = tuple(length if wanted == -1 else wanted for wanted, length in zip(written, old, strict=True))
    return ShapeOutcome(replace(call.array, shape=shape), is_view=True)


def _product(call: ArrayCall) -> ShapeOutcome:
    if len(call.given) != 2 or not isinstance(other := call.value(1), Array):
        return UNKNOWN
    if call.name == "dot" and len(other.shape) > 2:  # which differs from `@`
        return UNKNOWN
    return product(*call.given)


def _outer(call: ArrayCall) -> ShapeOutcome:
    if len(call.given) != 2 or not isinstance(other := call.value(1), Array):
        return UNKNOWN
    one, ufunc = call.array, last_name(getattr(call.node.func, "value", None))
    is_of_ufunc = ufunc in _TO_FLOATS | _TO_TRUTH | _SAME_TYPE
    if not is_of_ufunc and (len(one.shape), len(other.shape)) != (1, 1):  # `np.outer` flattens them
        return UNKNOWN
    result = made_from([one, other], (*one.shape, *other.shape))
    first: Axes = (*kept_axes(one), *no_axes(len(other.shape)))
    second: Axes = (*no_axes(len(one.shape)), *kept_axes(other))
    link = link_of(zip(call.given, (first, second), strict=True))
    return ShapeOutcome(with_type(result, "bool") if ufunc in _TO_TRUTH else result, link)


def _einsum(call: ArrayCall) -> ShapeOutcome:
    formula, operands = call.value(0), call.given[1:]
    if type(formula) is not str or "->" not in formula or "." in formula:
        return UNKNOWN
    inputs, _, output = formula.replace(" ", "").partition("->")
    terms = inputs.split(",")
    lengths = _lengths_of_letters(terms, operands)
    if lengths is None or not set(output) <= set(lengths):
        return UNKNOWN
    mixed = frozenset(axis for axis, letter in enumerate(output) if any(term.count(letter) > 1 for term in terms))
    axes = [tuple(term.index(letter) if letter in term else None for letter in output) for term in terms]
    result = made_from([operand.value for operand in operands], tuple(lengths[letter] for letter in output))
    return ShapeOutcome(result, link_of(zip(operands, axes, strict=True), mixed=mixed))


def _lengths_of_letters(terms: list[str], operands: list[Operand]) -> dict[str, int] | None:
    """None unless each operand has the axes of its term, and none is broadcast."""
    if len(terms) != len(operands):
        return None
    lengths: dict[str, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        if not isinstance(operand.value, Array) or len(operand.value.shape) != len(term):
            return None
        for letter, length in zip(term, operand.value.shape, strict=True):
            if lengths.setdefault(letter, length) != length:
                return None
    return lengths


def _all_pairs(call: ArrayCall) -> ShapeOutcome:
    """Of a function that compares each row of one matrix with each row of another."""
    is_torch = call.array.library == "torch"
    if call.name == "cosine_similarity" and is_torch:
        return _cosine_of_torch(call)
    first, second = call.given[0], call.argument(1, "Y", "XB", "x2", "y", "b")
    sides = [first.value, (second or first).value]
    if not all(isinstance(side, Array) and len(side.shape) == 2 for side in sides):
        return UNKNOWN
    result = _table_of_pairs(call, sides)
    takes_metric = call.name in ("cdist", "pairwise_distances") and not is_torch
    if takes_metric and call.value(2, "metric", default="euclidean") not in _METRICS_BY_PAIR:
        return ShapeOutcome(result)
    if "dense_output" in call.named or _has_third_array(call, second):
        return UNKNOWN
    if second:
        return ShapeOutcome(result, AxisLink(operands={first.node: (0, None), second.node: (None, 0)}))
    if len(call.given) > 1 or "Y" in call.named:  # `None` is passed for the second
        return ShapeOutcome(result)
    return ShapeOutcome(
        result, AxisLink(operands={first.node: (0, None)}, mixed=frozenset({1}), is_against_itself=True)
    )


def _table_of_pairs(call: ArrayCall, sides: list[Array]) -> Array:
    floats = [as_floats(values_of(side) if side.is_frame else side) for side in sides]
    table = made_from(floats, (sides[0].shape[0], sides[1].shape[0]))
    if call.name in ("cos_sim", "dot_score", "pytorch_cos_sim"):  # of sentence-transformers
        return replace(table, library="torch")
    if call.array.library == "torch":
        return table
    return replace(with_type(table, "float64") if call.name == "cdist" else table, library="numpy")


def _has_third_array(call: ArrayCall, second: Operand | None) -> bool:
    others = [operand.value for operand in (*call.given[2:], *call.named.values()) if operand is not second]
    return any(isinstance(other, Array) and other.shape for other in others)


def _cosine_of_torch(call: ArrayCall) -> ShapeOutcome:
    sides = call.given[:2]
    table = combined(*(side.value for side in sides)) if len(sides) == 2 else None
    if table is None or not (gone := _axes(call.value(2, "dim", default=1), len(table.shape))):
        return UNKNOWN
    kept = [axis for axis in range(len(table.shape)) if axis not in gone]
    axes = [(side, tuple(aligned(side.value.shape, len(table.shape))[axis] for axis in kept)) for side in sides]
    result = replace(table, shape=tuple(table.shape[axis] for axis in kept))
    return ShapeOutcome(result, link_of(axes, inner_bytes=3 * table.bytes))


def _size(call: ArrayCall) -> ShapeOutcome:
    shape = call.array.shape
    if call.name == "size" and len(call.given) == 1:
        return ShapeOutcome(shape) if call.is_method else UNKNOWN
    axis = _axes(call.value(1, default=0), len(shape))
    return ShapeOutcome(shape[axis[0]]) if axis else UNKNOWN


def _new_array(call: ArrayCall) -> ShapeOutcome:
    if (shape := call.numbers_from(0)) is None or (call.name == "arange" and len(shape) > 1):
        return UNKNOWN
    dtype = _named_type(call) or ("int64" if call.name == "arange" else "float32")
    library = "torch" if last_name(getattr(call.node.func, "value", None)) == "torch" else "numpy"
    return ShapeOutcome(
        with_type(Array(shape, dtype="", item_bytes=0, library=library), dtype), is_random=call.name.startswith("rand")
    )


def _number(call: ArrayCall) -> ShapeOutcome:
    """Python's `float("inf")`, or a tensor's method of that name."""
    if call.is_method and isinstance(call.value(0), Array):
        return _copy(call)
    return UNKNOWN if call.is_method else ShapeOutcome(NUMBER)


_FROM_ARRAY: dict[str, Callable[[ArrayCall], ShapeOutcome]] = {
    **dict.fromkeys({*MOVES, *_CASTS, *_COPIES}, _copy),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(_ALONG_ONE_AXIS, _along_one_axis),
    **dict.fromkeys(_PAIR_FUNCTIONS, _all_pairs),
    **dict.fromkeys(words("gather take_along_axis take_along_dim"), _picked_along_axis),
    **dict.fromkeys(words("expand_dims unsqueeze"), _with_new_axis),
    **dict.fromkeys(words("permute swapaxes t transpose"), _transposed),
    **dict.fromkeys(words("flatten ravel reshape view"), _reshaped),
    **dict.fromkeys(words("broadcast_to expand expand_as"), _expanded),
    **dict.fromkeys(words("bmm dot matmul mm"), _product),
    **dict.fromkeys(words("dropout randn_like"), lambda call: ShapeOutcome(call.array, is_random=True)),
    **dict.fromkeys(words("len size"), _size),
    "outer": _outer,
    "squeeze": _squeezed,
    "to_numpy": lambda call: ShapeOutcome(values_of(call.array)),
}
_FROM_ANYTHING: dict[str, Callable[[ArrayCall], ShapeOutcome]] = {
    **dict.fromkeys(_TO_FLOATS | _TO_TRUTH | _SAME_TYPE, _each_entry),
    **dict.fromkeys(words("arange empty ones rand randn zeros"), _new_array),
    "einsum": _einsum,
    "float": _number,
}
