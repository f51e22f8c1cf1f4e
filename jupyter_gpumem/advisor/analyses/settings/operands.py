"""The numbers that an index or a count was computed with, such as the two in `range(0, n, 64)` and `i + 64`."""

from __future__ import annotations

import ast
from typing import Literal, NamedTuple

from jupyter_gpumem.advisor.analyses.settings.trails import Site, site_of
from jupyter_gpumem.advisor.flow.machine import Record
from jupyter_gpumem.advisor.flow.values import REFERENCES, Data, Value, upstream
from jupyter_gpumem.advisor.source.syntax import is_call_of, words

Role = Literal["step", "addend", "factor", "divisor", "modulus"]

_RANGES = words("arange range trange")
_PASS_NUMBERS_ON = _RANGES | words("ceil enumerate floor int list max min permutation randperm round tqdm zip")


class SizeOperand(NamedTuple):
    site: Site
    role: Role


def operands_behind(record: Record, value: Value | None) -> list[SizeOperand]:
    if value is None:
        return []
    found = []
    for earlier in upstream([value], _passes_numbers_on):
        node, place = earlier.node, earlier.place
        if not isinstance(earlier, Data) or place is None:
            continue
        match node:
            case ast.AugAssign(_, ast.Add(), step):
                found.append(SizeOperand(Site(step, place), "step"))
            case ast.BinOp(_, ast.Div() | ast.FloorDiv(), divisor):
                found.append(SizeOperand(Site(divisor, place), "divisor"))
            case ast.BinOp(_, ast.Mod(), modulus):
                found.append(SizeOperand(Site(modulus, place), "modulus"))
            case ast.BinOp(left, operation, right):
                role: Role = "factor" if isinstance(operation, ast.Mult) else "addend"
                found += [SizeOperand(Site(side, place), role) for side in (left, right)]
            case ast.Call(args=[_, _, step]) if is_call_of(node, *_RANGES) and site_of(record, earlier):
                found.append(SizeOperand(Site(step, place), "step"))
    return found


def bounds_of(record: Record, cut: Site) -> tuple[list[SizeOperand], list[SizeOperand]]:
    """Of a slice: what moves its start, and what else its end was computed with."""
    assert isinstance(cut.node, ast.Slice)
    if cut.node.lower is None or cut.node.upper is None:
        return [], []
    start = operands_behind(record, cut.part(cut.node.lower).value(record))
    end = operands_behind(record, cut.part(cut.node.upper).value(record))
    in_start = {operand.site.node for operand in start}
    # After `start = at` and `at += 64`, both bounds of `X[start:at]` come from that one step.
    added = [operand for operand in end if isinstance(operand.site.place.stmt, ast.AugAssign)]
    return start, [operand for operand in end if operand.site.node not in in_start] or added


def _passes_numbers_on(value: Value) -> bool:
    if isinstance(value, REFERENCES) or value.item_of is not None:
        return True
    return isinstance(value.node, (ast.BinOp, ast.AugAssign)) or is_call_of(value.node, *_PASS_NUMBERS_ON)
