"""Finds the places where code takes batches from a tensor, and the call that put that on a device."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import (
    Stop,
)
from jupyter_gpumem.advisor.source.syntax import argument, is_call_of, keyword, last_name, nodes_of


@dataclass
class Batches:
    """The places where a cell or a function takes batches from a tensor."""

    stop: Stop
    slices: list[ast.Subscript] = field(default_factory=list)
    loops: list[tuple[ast.For, ast.expr]] = field(default_factory=list)  # each with the target that gets the batch
    others: list[ast.Name] = field(default_factory=list)  # uses of the whole tensor


def batches_of(evidence: Evidence, stop: Stop, name: str) -> Batches:
    found, taken = Batches(stop), set[ast.AST]()
    for loop in nodes_of(ast.For, stop.body):
        for target, source in sources_of(evidence, loop.target, loop.iter):
            if isinstance(source, ast.Name) and source.id == name:
                found.loops.append((loop, target))
                taken.add(source)
        slices = (node for node in nodes_of(ast.Subscript, loop.body) if ast.unparse(node.value) == name)
        found.slices += [cut for cut in slices if isinstance(cut.ctx, ast.Load) and cut not in found.slices]
    taken |= {cut.value for cut in found.slices}
    taken |= {node.value for node in nodes_of(ast.Attribute, stop.body) if node.attr in ("shape", "size")}
    taken |= {counted for call in nodes_of(ast.Call, stop.body) if is_call_of(call, "len") for counted in call.args}
    taken |= {
        node
        for _, value in (pair for statement in stop.body for pair in assignments(statement) if pair[0] == name)
        for node in ast.walk(value)
    }
    reads = (node for node in nodes_of(ast.Name, stop.body) if node.id == name and isinstance(node.ctx, ast.Load))
    found.others = [read for read in reads if read not in taken]
    return found


def sources_of(
    evidence: Evidence, target: ast.expr, items: ast.expr, depth: int = 0
) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each of a loop's variables, with the tensor that its batches come from."""
    if isinstance(items, ast.Name) and depth < 4:
        made = [source.node for value in evidence.program.record.values.get(items, [])[-1:] for source in value.objects]
        if made and isinstance(made[0], ast.ListComp):  # of batches
            batch = made[0].elt
            is_pair = isinstance(batch, ast.Tuple) and isinstance(target, ast.Tuple)
            yield from (
                zip(getattr(target, "elts", ()), getattr(batch, "elts", ()), strict=False)
                if is_pair
                else [(target, batch)]
            )
        if made and isinstance(made[0], ast.Call) and is_call_of(made[0], "DataLoader", "TensorDataset", "tqdm"):
            items = made[0]
    if not isinstance(items, ast.Call):
        return
    parts, first = target.elts if isinstance(target, ast.Tuple) else [], argument(items, 0, "dataset")
    if is_call_of(items, "split", "chunk") and isinstance(items.func, ast.Attribute):
        yield target, first if last_name(items.func.value) == "torch" and first else items.func.value
    elif is_call_of(items, "TensorDataset"):
        yield from zip(parts, items.args, strict=False)
    elif is_call_of(items, "zip"):
        for part, inner in zip(parts, items.args, strict=False):
            yield from sources_of(evidence, part, inner, depth + 1)
    elif first and (is_call_of(items, "DataLoader", "tqdm") or (is_call_of(items, "enumerate") and len(parts) == 2)):
        yield from sources_of(evidence, parts[1] if is_call_of(items, "enumerate") else target, first, depth + 1)


def assignments(statement: ast.stmt) -> list[tuple[str, ast.expr]]:
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return list(zip(map(ast.unparse, targets), values, strict=False))
        case ast.Assign([target], value):
            return [(ast.unparse(target), value)]
    return []


def move_in(value: ast.expr) -> ast.Call | None:
    def is_move(call: ast.Call) -> bool:
        is_to = (
            is_call_of(call, "to")
            and len(call.args) == 1
            and not call.keywords
            and "float" not in last_name(call.args[0])
        )
        return is_to or is_call_of(call, "cuda") or keyword(call, "device") is not None

    return next(filter(is_move, nodes_of(ast.Call, value)), None)
