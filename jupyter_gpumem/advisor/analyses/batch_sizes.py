"""Finds where the source sets the size of the batches that the failed code was given."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence, once
from jupyter_gpumem.advisor.analyses.failure import stops
from jupyter_gpumem.advisor.flow.values import Place, Value, freeze, upstream
from jupyter_gpumem.advisor.source.syntax import PATHS, argument, last_name, own_expressions, walk

_NAMES_A_BATCH = re.compile(r"(?i)batch_?s(ize|z)|^batch$|(^|_)bsz?$|^(train|mini|micro)_?batch$")
_POSITIONS = {"DataLoader": 1, "range": 2, "split": -1, "batch": 0, "batched": 1}  # of the size, in each call


class BatchSize(NamedTuple):
    size: int
    node: ast.Constant
    place: Place
    value: Value


@once
def batch_sizes(evidence: Evidence) -> list[BatchSize]:
    """The numbers that are used as a batch size and lead to the failed code, nearest first."""
    record = evidence.program.record
    used = _used(evidence)
    found: dict[ast.AST, BatchSize] = {}
    for nodes in _surroundings(evidence):
        for value in (it for start in leading_to(evidence, nodes) for it in start.objects):
            if value in used and (written := record.numbers.get(value)) and isinstance(written[0].value, int):
                found.setdefault(written[0], BatchSize(written[0].value, *written, value))
    return list(found.values())


def sole_batch_sizes(evidence: Evidence) -> list[BatchSize]:
    """Those that are written only once in the whole notebook. A library may call the code that uses them."""
    found: dict[int, dict[str, BatchSize]] = {}
    for value, (node, place) in evidence.program.record.numbers.items():
        if value in _used(evidence) and isinstance(node.value, int):  # a cell that ran again counts once
            found.setdefault(node.value, {})[ast.unparse(place.stmt)] = BatchSize(node.value, node, place, value)
    return [it for its in found.values() if len(its) == 1 for it in its.values()]


@once
def _used(evidence: Evidence) -> set[Value]:
    values = evidence.program.record.values
    return {it for node in _uses(evidence) for value in values.get(node, ()) for it in value.objects}


def leading_to(evidence: Evidence, nodes: Iterable[ast.AST]) -> list[Value]:
    """The values that those expressions were last computed from."""
    values = evidence.program.record.values
    return upstream((freeze(it) for node in walk(list(nodes)) for it in values.get(node, [])[-1:]), lambda _: True)


def _surroundings(evidence: Evidence) -> Iterator[list[ast.AST]]:
    """The failed statements with their loops' iterables, and then all of those loops' bodies."""
    places = stops(evidence)[::-1]
    for stop in places:
        yield [*own_expressions(stop.statement), *([stop.loop.iter] if stop.loop else [])]
    for stop in places:
        yield [*stop.loop.body] if stop.loop else []


def _uses(evidence: Evidence) -> Iterator[ast.AST]:
    record = evidence.program.record
    for node in record.values:
        match node:
            case ast.Subscript(_, ast.Slice(ast.BinOp(left, ast.Mult(), right), ast.expr())):  # `X[i * 64 : ...]`
                yield from (left, right)
        if isinstance(node, PATHS):
            key = node.slice.value if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) else None
            yield from [node] * bool(_NAMES_A_BATCH.search(str(key or last_name(node))))
        elif isinstance(node, ast.Call):
            yield from (it.value for it in node.keywords if _NAMES_A_BATCH.search(it.arg or ""))
            if (at := _POSITIONS.get(last_name(node))) is not None:
                at = at if at >= 0 else int(last_name(getattr(node.func, "value", None)) == "torch")
                yield from filter(None, [argument(node, at)])
