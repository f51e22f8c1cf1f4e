"""The conditions on which a library's own switch, such as a fused kernel, leaves the numbers as they are."""

from __future__ import annotations

from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.model.facts.values import Model


def same_with_fused_attention(model: Model) -> Condition:
    if model.layer and any(part.is_random for part in model.layer.walk()):
        return change("dropout gets other random numbers, as with another seed")
    return unless("it computes the same attention", None)


def same_with_fused_optimizer(model: Model) -> Condition:
    if "16" in model.dtype:
        return change(f"the fused form rounds less often, which shows in weights of {model.dtype}")
    return unless("the optimizer takes the same steps", None)


def only_moves(what: str) -> Condition:
    """For a switch that keeps something in RAM in place of the device."""
    return unless(f"only the place of {what} changes", None)
