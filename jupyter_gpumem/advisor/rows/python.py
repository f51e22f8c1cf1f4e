"""What Python's own operators and built-in functions do with the values of the check."""

from __future__ import annotations

import ast
from dataclasses import replace

from jupyter_gpumem.advisor.rows import axes
from jupyter_gpumem.advisor.rows.operations import Arguments
from jupyter_gpumem.advisor.rows.values import (
    NUMBER,
    Abstract,
    Constant,
    Count,
    LoaderBatch,
    Offset,
    Plain,
    RowTotal,
    Tensor,
    Unknown,
    Unlisted,
    has_rows,
    is_same_for_any_batch,
)
from jupyter_gpumem.model.facts.values import Layer

_MOST_TURNS = 200
_MEAN = RowTotal(is_mean=True)
_SUM = RowTotal(is_mean=False)


def require_own(value: Abstract) -> None:
    """A write to an input or to a layer's state outlasts the call."""
    if not has_rows(value) or value.is_input:
        raise Unlisted("changes a tensor in place")


def members_of(value: Abstract) -> list[Abstract]:
    if isinstance(value, (tuple, list)):
        return list(value)
    if isinstance(value, LoaderBatch) and value.axes:
        return [Tensor(count, 0, is_input=True) for count in value.axes]
    if isinstance(value, Layer) and value.kind in ("ModuleList", "Sequential"):
        return list(value.parts.values())
    raise Unlisted


def agreed(options: list[Abstract]) -> Abstract:
    """What a value is, whichever of several ways the code has taken."""
    if all(option == options[0] for option in options):
        return options[0]
    if all(map(has_rows, options)) and len({(option.axes, option.batch_axis) for option in options}) == 1:
        return replace(options[0], is_input=True)
    return Unknown()


def arithmetic(left: Abstract, operator: ast.operator, right: Abstract) -> Abstract:
    if isinstance(operator, ast.MatMult):
        return axes.product(left, right)
    if isinstance(left, list) and isinstance(right, list) and isinstance(operator, ast.Add):
        return [*left, *right]
    sides = [NUMBER if isinstance(side, Constant) else side for side in (left, right)]
    return _of_figures(sides, operator) or axes.broadcast([left, right])


def _of_figures(sides: list[Abstract], operator: ast.operator) -> Offset | Count | RowTotal | None:
    """What arithmetic on offsets, counts and totals gives, where the result is again one of those."""
    match operator:
        case ast.Add() if sides == [Offset(), NUMBER]:
            return Offset()
        case ast.Add() | ast.Sub():
            return _sum_of_figures(sides)
        case ast.Mult():
            return _product_of_figures(sides)
        case ast.Div() if sides == [_SUM, Count()]:
            return _MEAN
        case ast.Div() if isinstance(sides[0], RowTotal) and sides[1] == NUMBER:
            return sides[0]
    return None


def _sum_of_figures(sides: list[Abstract]) -> RowTotal | None:
    if isinstance(sides[0], RowTotal) and sides[0] == sides[1]:
        return sides[0]
    if _MEAN in sides and NUMBER in sides:  # such as a penalty on the weights
        return _MEAN
    return None


def _product_of_figures(sides: list[Abstract]) -> Count | RowTotal | None:
    if NUMBER in sides:
        return next((side for side in sides if isinstance(side, (Count, RowTotal))), None)
    if Count() in sides and _MEAN in sides:
        return _SUM
    return None


def comparison(left: Abstract, operator: ast.cmpop, right: Abstract) -> Abstract:
    if isinstance(operator, (ast.Is, ast.IsNot)):
        if right != Constant(None) or isinstance(left, (Plain, Unknown)):
            return Plain()
        return Constant((left == right) == isinstance(operator, ast.Is))
    if not isinstance(left, Tensor) and is_same_for_any_batch([left, right]):
        return Plain()
    return axes.broadcast([left, right])


def negated(value: Abstract) -> Abstract:
    if isinstance(value, Constant):
        return Constant(not value.value)
    if is_same_for_any_batch(value):
        return Plain()
    raise Unlisted


def builtin(name: str, arguments: Arguments) -> Abstract:
    first = arguments.get(0)
    if name == "len":
        return _length(first)
    if name == "enumerate" and len(arguments.given) == 1:
        return [(Constant(number), member) for number, member in enumerate(members_of(first))]
    if name == "zip":
        return list(zip(*map(members_of, arguments.given), strict=False))
    if name == "range":
        return _range(arguments)
    if name in ("float", "int") and (isinstance(first, RowTotal) or first == NUMBER):
        return first
    raise Unlisted


def _length(value: Abstract) -> Abstract:
    if isinstance(value, Tensor) and value.axes:
        return axes.shape_of(value)[0]
    return Constant(len(members_of(value)))


def _range(arguments: Arguments) -> list[Abstract]:
    """A range of unknown length gets two turns."""
    first = arguments.get(0)
    if len(arguments.given) == 1 and isinstance(first, Constant) and isinstance(first.value, int):
        return [Constant(number) for number in range(min(first.value, _MOST_TURNS))]
    if is_same_for_any_batch(list(arguments.given)):
        return [NUMBER, NUMBER]
    raise Unlisted
