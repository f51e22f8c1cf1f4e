"""The condition on which a result that has left a cache can be computed again."""

from __future__ import annotations

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import Effect, first_of, running_code
from jupyter_gpumem.advisor.flow.values import Function, Scope, aliases
from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.advisor.proof.data.readers import unfollowed_since
from jupyter_gpumem.advisor.proof.obstacles import changes_to, described, line_of, unlisted, writes_to


def gives_the_same_again(evidence: Evidence, function: Function) -> Condition:
    program = evidence.program
    claim = f"`{function.name}` gives the same each time, and nothing changes what it has given"
    effects = [effect for effect in program.effects.of([function.node]) if not _writes_its_own(effect, function)]
    if random := first_of(effects, "draws", "random"):
        return change(f"a result that has left the cache is computed anew, and {described(random)}")
    calls = [scope for scope in program.record.scopes.get(function.name, []) if scope.function is function]
    if not calls:
        return unless(claim, f"the analysis has not gone through `{function.name}`")
    if changed := _changed_input(evidence, function, calls[0]) or _changed_result(evidence, function, calls):
        return change(f"a result that has left the cache is computed anew, and {changed}")
    results = [result for call in calls for result in call.results]
    return unless(claim, described(unlisted(effects, "shows")) or unfollowed_since(evidence, results))


def _writes_its_own(effect: Effect, function: Function) -> bool:
    makers = (target.place for target in effect.targets)
    return effect.kind == "write" and all(maker and function.node in running_code(maker) for maker in makers)


def _changed_input(evidence: Evidence, function: Function, first_call: Scope) -> str | None:
    start = first_call.caller.top.moment if first_call.caller else 0
    changes = changes_to(
        evidence.program, first_call, function.node, lambda place: place.moment >= start, own=first_call.history
    )
    return next((f"{line_of(place)} changes something that it reads" for place in changes), None)


def _changed_result(evidence: Evidence, function: Function, calls: list[Scope]) -> str | None:
    """A write to a result, outside the function. The cache would have given the changed object the next time."""
    results = {alias for call in calls for result in call.results for alias in aliases(result)}
    for write in writes_to(evidence.program, results):
        if function.node not in running_code(write.place):
            return described(write)
    return None
