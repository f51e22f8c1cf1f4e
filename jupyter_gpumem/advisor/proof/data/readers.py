"""The condition on which a value may take another form: the code does nothing with it that could tell."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.value_uses import Use, uses_in
from jupyter_gpumem.advisor.flow.effects import first_of
from jupyter_gpumem.advisor.flow.values import Value
from jupyter_gpumem.advisor.proof.obstacles import described, line_of, unread_code
from jupyter_gpumem.advisor.source.syntax import is_call_of


def asks_for_size(use: Use) -> bool:
    is_shape = isinstance(use.parent, ast.Attribute) and use.parent.attr in ("ndim", "shape")
    return is_shape or is_call_of(use.parent, "len")


def other_reader(
    evidence: Evidence, values: Sequence[Value], what: str, is_harmless: Callable[[Use], bool] = asks_for_size
) -> str | None:
    """The first line that uses the values in any other way, or that may. `what` names them for the user."""
    if not values:
        return f"the analysis has not reached {what}"
    for use in uses_in(evidence).of(values):
        if use.is_inside or not is_harmless(use):
            return f"{line_of(use.place, use.node)} uses {what}"
    return unfollowed_since(evidence, values)


def unfollowed_since(evidence: Evidence, values: Sequence[Value]) -> str | None:
    """Code that may use any variable, without the source showing it."""
    return unread_code(evidence, ()) or described(first_of(evidence.program.effects.since(values), "unknown"))
