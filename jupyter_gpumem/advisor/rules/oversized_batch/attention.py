"""Attention that is written by hand, as the reason why a step is large."""

from __future__ import annotations

from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import request, stops
from jupyter_gpumem.advisor.analyses.step import failed_step
from jupyter_gpumem.advisor.fixes.attention import find_attention, fuse_attention
from jupyter_gpumem.advisor.fixes.retry import attempt
from jupyter_gpumem.advisor.proof.conditions import suggest
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import called_names
from jupyter_gpumem.model.facts.values import Shape
from jupyter_gpumem.model.report import Fix

_SHORTEST_TABLE = 256  # positions; a smaller square is more likely an image's


class ByHand(NamedTuple):
    table: Shape
    why: str
    fix: Fix


def attention_by_hand(evidence: Evidence) -> ByHand | None:
    """If its table of scores is what was asked for, or is much of what the graph has saved."""
    asked, saved = request(evidence), evidence.snapshot.activations.get(evidence.failed_device or "", ())
    most = [
        activation.shape
        for activation in saved
        if "softmax" in activation.operation.lower() and 4 * activation.bytes > sum(x.bytes for x in saved)
    ]
    shapes = [asked.shape] if asked else []
    table = next(
        (shape for shape in (*shapes, *most) if len(shape) > 1 and shape[-1] == shape[-2] >= _SHORTEST_TABLE), None
    )
    step = failed_step(evidence)
    is_picture = bool(table and step and step.model and step.model.convolves and step.shape[-2:] == table[-2:])
    if table is None or is_picture:
        return None
    running = [stop.body for stop in reversed(stops(evidence))]
    defined = [
        function.node.body
        for function in reversed(evidence.program.record.functions)
        if isinstance(function.node.body, list)
    ]
    found = next(
        ((attention, body) for body in running + defined * bool(most) if (attention := find_attention(body))), None
    )
    title = "Use `scaled_dot_product_attention`, which never builds that table"
    if found:
        seen = next((stop.variables for stop in stops(evidence) if stop.body is found[1]), None)
        fix = attempt(evidence, title, None, lambda draft: fuse_attention(draft, *found, len(table), seen))
    elif running and "softmax" in called_names(running[0]):
        fix = suggest(title, refusal=CannotRewrite("it has more steps than a scale, a mask, a softmax and dropout"))
    else:
        return None
    why = (
        f"Attention that is written by hand builds a table of shape {list(table)}, of every position"
        " against every other."
    )
    return ByHand(table, why, fix)
