"""The conditions on which a library's own switch, such as a fused kernel, leaves the numbers as they are."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.proof.conditions import Condition, change, doubt, unless
from jupyter_gpumem.advisor.proof.obstacles import line_of
from jupyter_gpumem.model.facts.values import Model


def same_with_fused_attention(model: Model) -> Condition:
    return same_when_fused(has_dropout=_has_dropout(model))


def _has_dropout(model: Model) -> bool:
    return model.layer is not None and any(part.is_random for part in model.layer.walk())


def same_when_fused(*, has_dropout: bool, finite_filler: ast.expr | None = None) -> Condition:
    """`finite_filler` is what attention by hand sets its masked scores to, unless that is minus infinity."""
    if has_dropout:
        return change("while dropout is on, it gets other random numbers, as with another seed")
    if finite_filler is None:
        return unless("it computes the same attention", None)
    return unless(
        "no row of the mask hides every position",
        f"line {finite_filler.lineno} fills with `{ast.unparse(finite_filler)}`, which gives such a row the mean of the"
        " values, where the fused form gives zeros",
    )


def same_with_fused_optimizer(model: Model) -> Condition:
    if "16" in model.dtype:
        return change(f"the fused form rounds less often, which shows in weights of {model.dtype}")
    return unless("the optimizer takes the same steps", None)


def only_moves(what: str) -> Condition:
    """For a switch that keeps something in RAM in place of the device."""
    return unless(f"only the place of {what} changes", None)


def nothing_else_reads_logits(evidence: Evidence) -> Condition:
    for call in evidence.program.record.calls:
        if call.name != ".predict" or not call.receiver:
            continue
        # An object of the user's class has no maker, and may be a trainer too.
        if any(receiver.maker.endswith("Trainer") or not receiver.maker for receiver in call.receiver.objects):
            return change(f"`predict()` on {line_of(call.place, call.node)} then gives ids in place of logits")
    return unless("the metrics get the same ids, and no cell so far asks `predict()` for the logits", None)


def each_has_its_generator() -> Condition:
    return unless("each image has its own generator, and so starts from the same noise", None)


def same_with_cached_loss(model: Model | None) -> Condition:
    if model and _has_dropout(model):
        return change("the loss sees the same negatives, but dropout gets other random numbers, as with another seed")
    return unless("the loss sees the same negatives, and gives the same gradients", None)


def of_the_switch_itself(text: str, *, is_exact: bool | None) -> Condition:
    """For a library's switch whose effect on the results does not depend on the user's code."""
    if is_exact is None:
        return doubt(text)
    return unless(text, None) if is_exact else change(text)
