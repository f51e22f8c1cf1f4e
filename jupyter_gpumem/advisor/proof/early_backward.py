"""The conditions on which each term of a sum may have its own backward pass, inside the loop."""

from __future__ import annotations

import ast
from collections.abc import Collection

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import Effect
from jupyter_gpumem.advisor.flow.values import upstream
from jupyter_gpumem.advisor.proof.conditions import Condition, unless
from jupyter_gpumem.advisor.proof.obstacles import described, unread_code, writes_weights

CLAIM = "the loss is a sum of the terms, so their gradients add up to the same"

_TOUCH_GRADIENTS = ("backward", "step", "clears-grad", "reads-grad")


def touches_gradients(
    evidence: Evidence, statements: list[ast.stmt], after_term: list[ast.stmt], moved: Collection[ast.AST]
) -> str | None:
    """What would now see or clear gradients that used to come later. `after_term` need a graph that is then freed."""
    effects = evidence.program.effects
    found = [it for it in effects.of(statements) if it.kind in _TOUCH_GRADIENTS and it.node not in moved]
    found += [it for it in effects.of(after_term) if it.kind == "gradient"]
    found += filter(writes_weights, effects.of(statements))
    return described(next(iter(found), None))


def nothing_else_sees_gradients(evidence: Evidence, statements: list[ast.stmt]) -> list[Condition]:
    """The statements lie between the start of the loop and backward."""
    effects, program = evidence.program.effects.of(statements), evidence.program
    hidden = next((it for it in effects if it.kind in ("unknown", "awaits") or _may_reach_weights(it)), None)
    hooks = (it for it in program.record.calls if it.name.startswith(".register_") and "forward" not in it.name)
    hook = next((Effect("callback", it.place, it.node) for it in hooks if it.name.endswith("hook")), None)
    return [
        unless(CLAIM, unread_code(evidence, effects)),
        unless("nothing clears or reads gradients before the sum is complete", described(hidden)),
        unless("no hook sees the gradients one term at a time", described(hook)),
    ]


def _may_reach_weights(effect: Effect) -> bool:
    given = upstream(effect.targets, lambda _: True) if effect.kind == "library" else []
    return bool(effect.kind == "library" and effect.code) or any(it.is_model or it.graph for it in given)
