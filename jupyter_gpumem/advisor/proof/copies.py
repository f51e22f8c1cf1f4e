"""The condition on which a copy serves as well as what it was taken from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.values import Value, aliases, thawed
from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.advisor.proof.obstacles import described, unread_code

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
            effect for effect in effects[after:] if not effect.place.scope.supposed
        ):
            given = (
                part
                for target in effect.targets
                for part in (aliases(target) if effect.kind != "write" else thawed(target))
            )
            is_given = effect.kind in writing and not shared.isdisjoint(given)
            if is_given and effect.kind == "write":
                return change(f"{described(effect)}, and the copy and its original would no longer change together")
            if is_given or effect.kind == "unknown":
                return unless(_CLAIM, described(replace(effect, kind="write") if effect.kind == "forward" else effect))
    return unless(_CLAIM, unread_code(evidence, ()))
