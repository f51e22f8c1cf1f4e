"""The condition on which a copy serves as well as what it was taken from."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import Effect
from jupyter_gpumem.advisor.flow.values import Value, aliases, thawed
from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.advisor.proof.obstacles import described, unread_code
from jupyter_gpumem.advisor.source.syntax import words

_CHANGE_ALL = words("add_ clamp_ copy_ div_ fill fill_ mul_ normal_ relu_ sigmoid_ sub_ tanh_ uniform_ zero_")
_CLAIM = "nothing writes to the copy or to its original afterwards"


def nothing_writes_to(evidence: Evidence, copied: Iterable[tuple[Value, int]], was_written: bool = False) -> Condition:
    """Each value comes with the number of effects that came before its copy.

    `was_written` says that the run has seen a write, which a layer that works in place may then have made.
    """
    writing = ("write", "library", *["forward"] * was_written)
    effects = evidence.program.record.effects
    for value, after in copied:
        shared = set(aliases(value))
        for effect in evidence.program.effects.with_callbacks(
            it for it in effects[after:] if not it.place.scope.supposed
        ):
            given = (part for it in effect.targets for part in (aliases(it) if effect.kind != "write" else thawed(it)))
            is_given = effect.kind in writing and not shared.isdisjoint(given)
            if is_given and effect.kind == "write" and _changes_all(effect):
                return change(f"{described(effect)}, and the copy and its original would no longer change together")
            if is_given or effect.kind == "unknown":
                return unless(_CLAIM, described(replace(effect, kind="write") if effect.kind == "forward" else effect))
    return unless(_CLAIM, unread_code(evidence, ()))


def _changes_all(write: Effect) -> bool:
    """As `x.relu_()`, `x *= 2` and `x[:] = y` do. A write to a part may miss the part that is copied."""
    match write.node:
        case ast.Call(ast.Attribute(ast.Name(), method)):
            return method in _CHANGE_ALL
        case ast.AugAssign(ast.Name()):
            return True
        case ast.Assign([ast.Subscript(ast.Name(), key)]):
            return ast.unparse(key) in (":", "...")
    return False
