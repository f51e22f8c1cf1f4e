"""Attention that is written by hand, as the reason why a step is large."""

from __future__ import annotations

import ast
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import request, stops
from jupyter_gpumem.advisor.analyses.step import MeasuredStep, failed_step
from jupyter_gpumem.advisor.fixes.attention import Attention, find_attention, fuse_attention
from jupyter_gpumem.advisor.fixes.retry import attempt
from jupyter_gpumem.advisor.proof.conditions import suggest
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import called_names
from jupyter_gpumem.model.facts.values import Shape
from jupyter_gpumem.model.report import Fix

_SHORTEST_TABLE = 256  # positions; a smaller square is more likely an image's
_LARGE_SHARE = 1 / 4  # of all that the graph has saved


class ByHand(NamedTuple):
    table: Shape
    why: str
    fix: Fix


def attention_by_hand(evidence: Evidence) -> ByHand | None:
    """If its table of scores is what was asked for, or is much of what the graph has saved."""
    asked, saved_shapes = request(evidence), _large_softmax_results(evidence)
    shapes = [asked.shape, *saved_shapes] if asked else saved_shapes
    table = next((shape for shape in shapes if len(shape) > 1 and shape[-1] == shape[-2] >= _SHORTEST_TABLE), None)
    step = failed_step(evidence)
    if table is None or _is_picture(table, step):
        return None
    fix = _fused(evidence, table, may_have_returned=bool(saved_shapes))
    if fix is None:
        return None
    why = (
        f"Attention that is written by hand builds a table of shape {list(table)}, of every position"
        " against every other."
    )
    return ByHand(table, why, fix)


def _large_softmax_results(evidence: Evidence) -> list[Shape]:
    saved = evidence.snapshot.activations.get(evidence.failed_device or "", ())
    large_bytes = _LARGE_SHARE * sum(activation.bytes for activation in saved)
    return [
        activation.shape
        for activation in saved
        if "softmax" in activation.operation.lower() and activation.bytes > large_bytes
    ]


def _is_picture(table: Shape, step: MeasuredStep | None) -> bool:
    return bool(step and step.model and step.model.convolves and step.shape[-2:] == table[-2:])


def _fused(evidence: Evidence, table: Shape, *, may_have_returned: bool) -> Fix | None:
    """None where the source shows no attention. A table that the graph has saved may be any function's."""
    title = "Use `scaled_dot_product_attention`, which never builds that table"
    running = [stop.body for stop in reversed(stops(evidence))]
    functions = reversed(evidence.program.record.functions)
    defined = [function.node.body for function in functions if isinstance(function.node.body, list)]
    if first := _first_attention(running + defined if may_have_returned else running):
        attention, body = first
        seen = next((stop.variables for stop in stops(evidence) if stop.body is body), None)
        return attempt(evidence, title, None, lambda draft: fuse_attention(draft, attention, body, len(table), seen))
    if running and "softmax" in called_names(running[0]):
        return suggest(title, refusal=CannotRewrite("it has more steps than a scale, a mask, a softmax and dropout"))
    return None


def _first_attention(bodies: list[list[ast.stmt]]) -> tuple[Attention, list[ast.stmt]] | None:
    for body in bodies:
        if attention := find_attention(body):
            return attention, body
    return None
