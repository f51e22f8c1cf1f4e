"""The conditions on which a call may run a second time, during backward, as checkpointing has it do."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import Effect, Kind, first_of
from jupyter_gpumem.advisor.flow.values import Place, Scope, Turn
from jupyter_gpumem.advisor.proof.conditions import Condition, unless
from jupyter_gpumem.advisor.proof.obstacles import changes_to, described, line_of, unread_code, writes_weights

_CLAIM = "each pass gives the same when it is computed again, and does nothing else"
_REPEATABLE: tuple[Kind, ...] = ("callback", "forward", "returns", "draws")


def runs_twice_alike(evidence: Evidence, call: ast.Call, turn: Turn, backward: Place, is_stateful: bool) -> Condition:
    """The call stands in the loop of `turn`. `is_stateful` says that the run has seen its model change buffers."""
    program = evidence.program
    own = [it for it in program.effects.of([turn.loop]) if it.node is call]
    effects = program.effects.with_callbacks([*own, *program.effects.of([call])])
    hidden = {
        *(program.effects.in_models if first_of(effects, "forward") else ()),
        *(x for it in effects for x in it.code),
    }
    every = [it for scopes in program.record.scopes.values() for it in scopes if it.function]
    scopes = {it for it in every if call in it.calls or (it.function and it.function.node in hidden)}
    scopes |= {it for it in every if _is_called_from(it, scopes)}

    def is_before_backward(place: Place) -> bool:
        is_later = place.is_in(turn.loop) or turn.place.moment < place.moment <= backward.moment
        return is_later and place.scope not in scopes and not place.scope.supposed

    lasting = next((it for it in effects if it.kind not in _REPEATABLE and not _is_local(it, scopes)), None)
    switch = next(
        (
            it
            for it in program.record.effects
            if is_before_backward(it.place) and (it.kind in ("mode", "step") or writes_weights(it))
        ),
        None,
    )
    if obstacle := unread_code(evidence, effects) or described(lasting or switch):
        return unless(_CLAIM, obstacle)
    if is_stateful:
        return unless(_CLAIM, "the model changes its buffers, as BatchNorm does in training")
    for scope in {it.function.node: it for it in every if it in scopes and it.function}.values():
        body = scope.function.node.body if scope.function else []
        if changed := next(changes_to(program, scope, body, is_before_backward, own=scope.history), None):
            return unless(_CLAIM, f"it reads something that {line_of(changed)} changes before backward")
    given = [*call.args, *(it.value for it in call.keywords)]
    objects = {it for node in given for value in program.record.values[node] for it in value.objects}
    writes = (it for it in program.record.effects if it.kind == "write" and not objects.isdisjoint(it.targets))
    return unless(_CLAIM, described(next((it for it in writes if is_before_backward(it.place)), None)))


def _is_called_from(scope: Scope, callers: set[Scope]) -> bool:
    return scope.caller is not None and any(it.scope in callers for it in scope.caller.chain())


def _is_local(effect: Effect, scopes: set[Scope]) -> bool:
    """A write to what the call itself has made."""
    return effect.kind == "write" and all(it.place and it.place.scope in scopes for it in effect.targets)
