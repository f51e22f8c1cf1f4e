"""Gives a column and a vector the same shape, so that each row meets only its own."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import place_of, statement_with
from jupyter_gpumem.advisor.fixes.blocks.regions import evaluate, sites
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.retry import attempt
from jupyter_gpumem.advisor.proof.conditions import change
from jupyter_gpumem.advisor.shapes import broadcasts
from jupyter_gpumem.advisor.shapes.broadcasts import Broadcast
from jupyter_gpumem.advisor.shapes.evaluation import Operation, ShapeEvaluation
from jupyter_gpumem.advisor.shapes.links import ShapeOutcome
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.model.facts.values import Array
from jupyter_gpumem.model.report import Fix


class _Way(NamedTuple):
    title: str
    node: ast.expr | None
    suffix: str
    result: Array  # of the operation afterwards


def with_same_shape(evidence: Evidence, found: Broadcast, hedge: str = "") -> Fix:
    """It drops the column's axis, unless the lines below need a column: then the vector gets that axis too."""
    dropping, adding = _dropping(found), _adding(found)
    misfits = {way: _misfits(evidence, found, way.result) for way in (dropping, adding)}
    way = adding if misfits[adding] < misfits[dropping] else dropping
    other = adding if way is dropping else dropping

    def edit(draft: Draft) -> None:
        if way.node is None:
            raise CannotRewrite("the line does not show which operand has that axis")
        if lines := misfits[way] - misfits[other]:
            raise CannotRewrite(
                f"line {min(lines)[0]} needs the other shape, and line {min(misfits[other])[0]} this one"
            )
        draft.at(place_of(evidence, statement_with(found.operation.code, way.node))).call_method(way.node, way.suffix)

    outcome = f"each row now meets only its own, which gives the shape {list(way.result.shape)}"
    return attempt(evidence, f"{way.title}, so that both have the same shape{hedge}", change(outcome), edit)


def _dropping(broadcast: Broadcast) -> _Way:
    axis = broadcast.extra_axis or 0
    suffix = f".squeeze({axis})"
    if broadcast.wide.library == "tensorflow":  # whose tensors have no such method
        suffix = "[..., 0]" if axis == -1 else f"[{':, ' * axis}0]"
    title = f"Drop the extra axis of {list(broadcast.wide.shape)} with `{suffix}`"
    return _Way(title, broadcast.nodes[0], suffix, replace(broadcast.table, shape=broadcast.narrow.shape))


def _adding(broadcast: Broadcast) -> _Way:
    axis = (broadcast.extra_axis or 0) % len(broadcast.wide.shape)
    suffix = f"[{':, ' * axis}None]"
    title = f"Give {list(broadcast.narrow.shape)} the missing axis with `{suffix}`"
    return _Way(title, broadcast.nodes[1], suffix, replace(broadcast.table, shape=broadcast.wide.shape))


def _misfits(evidence: Evidence, broadcast: Broadcast, result: Array) -> set[tuple[int, int]]:
    """The line and column of each later expression that would fail, or pair all rows again, with that result."""
    node = broadcast.operation.node
    site = next((site for site, _ in sites(evidence)), None)
    if site is None or broadcast.is_loss or not (statements := site.block_with(node)):
        return set()
    evaluation = evaluate(evidence, site, statements, supposed={node: result})
    misfits = [operation.node for operation in evaluation.operations if _broadcasts_both(operation)]
    misfits += [later for later, outcome in evaluation.outcomes.items() if _fails(evaluation, later, outcome)]
    return {(misfit.lineno, misfit.col_offset) for misfit in misfits if misfit.lineno >= node.lineno}


def _broadcasts_both(operation: Operation) -> bool:
    """Whether it works entry by entry, and its result has the shape of none of its operands."""
    if not broadcasts.is_by_entry(operation) or not operation.result:
        return False
    return all(operation.result.shape != side.shape for _, side in operation.operands)


def _fails(evaluation: ShapeEvaluation, node: ast.expr, outcome: ShapeOutcome) -> bool:
    """Whether it works on a known array and still has no known result, as when it asks for an axis that is gone."""
    owner = node.func if isinstance(node, ast.Call) else node
    children = (*ast.iter_child_nodes(node), *ast.iter_child_nodes(owner))
    values = (evaluation.outcomes[child].value for child in children if child in evaluation.outcomes)
    return outcome.value is None and any(isinstance(value, Array) and value.shape for value in values)
