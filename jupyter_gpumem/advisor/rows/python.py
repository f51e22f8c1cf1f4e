"""What Python's own operators and built-in functions do with the values of the check."""

from __future__ import annotations

import ast
from dataclasses import replace

from jupyter_gpumem.advisor.rows import operations
from jupyter_gpumem.advisor.rows.operations import Arguments
from jupyter_gpumem.advisor.rows.values import (
    NUMBER,
    Abstract,
    Batch,
    Constant,
    Count,
    Offset,
    Plain,
    Tensor,
    Total,
    Unknown,
    Unlisted,
    has_rows,
    is_same_for_any_batch,
)
from jupyter_gpumem.model.facts.values import Layer

_MOST_TURNS = 200


def require_own(value: Abstract) -> None:
    """A write to an input or to a layer's state outlasts the call."""
    if not has_rows(value) or value.is_input:
        raise Unlisted("changes a tensor in place")


def members_of(value: Abstract) -> list[Abstract]:
    if isinstance(value, (tuple, list)):
        return list(value)
    if isinstance(value, Batch) and value.axes:
        return [Tensor(axes, 0, is_input=True) for axes in value.axes]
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
        return operations.product(left, right)
    if isinstance(left, list) and isinstance(right, list) and isinstance(operator, ast.Add):
        return [*left, *right]
    sides = [NUMBER if isinstance(side, Constant) else side for side in (left, right)]
    is_sum, is_product = isinstance(operator, (ast.Add, ast.Sub)), isinstance(operator, ast.Mult)
    is_scaled = (is_product and NUMBER in sides) or (isinstance(operator, ast.Div) and sides[1] == NUMBER)
    if sides == [Offset(), NUMBER] and isinstance(operator, ast.Add):
        return Offset()
    if is_product and Count() in sides and NUMBER in sides:
        return Count()
    if is_product and Count() in sides and Total(is_mean=True) in sides:
        return Total(is_mean=False)
    if isinstance(operator, ast.Div) and sides == [Total(is_mean=False), Count()]:
        return Total(is_mean=True)
    totals = [side for side in sides if isinstance(side, Total)]
    if totals and (is_scaled or (is_sum and sides[0] == sides[1])):
        return totals[0]
    if is_sum and Total(is_mean=True) in sides and NUMBER in sides:  # such as a penalty on the weights
        return Total(is_mean=True)
    return operations.broadcast([left, right])


def comparison(left: Abstract, operator: ast.cmpop, right: Abstract) -> Abstract:
    if isinstance(operator, (ast.Is, ast.IsNot)):
        if right != Constant(None) or isinstance(left, (Plain, Unknown)):
            return Plain()
        return Constant((left == right) == isinstance(operator, ast.Is))
    if not isinstance(left, Tensor) and is_same_for_any_batch([left, right]):
        return Plain()
    return operations.broadcast([left, right])


def negated(value: Abstract) -> Abstract:
    if isinstance(value, Constant):
        return Constant(not value.value)
    if is_same_for_any_batch(value):
        return Plain()
    raise Unlisted


def builtin(name: str, arguments: Arguments) -> Abstract:
    first = arguments.get(0)
    if name == "len" and isinstance(first, Tensor) and first.axes:
        return operations.shape_of(first)[0]
    if name == "len":
        return Constant(len(members_of(first)))
    if name == "enumerate" and len(arguments.given) == 1:
        return [(Constant(number), member) for number, member in enumerate(members_of(first))]
    if name == "zip":
        return list(zip(*map(members_of, arguments.given), strict=False))
    if name == "range" and len(arguments.given) == 1 and isinstance(first, Constant) and isinstance(first.value, int):
        return [Constant(number) for number in range(min(first.value, _MOST_TURNS))]
    if name == "range" and is_same_for_any_batch(list(arguments.given)):
        return [NUMBER, NUMBER]
    if name in ("float", "int") and (isinstance(first, Total) or first == NUMBER):
        return first
    raise Unlisted
