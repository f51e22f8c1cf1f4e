"""The conditions on which a call may run a second time, during backward, as checkpointing has it do."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import Effect, Kind, first_of
from jupyter_gpumem.advisor.flow.values import Place, Scope, Turn
from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.advisor.proof.obstacles import (
    WouldChangeResults,
    changes_to,
    described,
    line_of,
    shown_in_source,
    unread_code,
    writes_weights,
)
from jupyter_gpumem.advisor.source.syntax import arguments_of

_CLAIM = "each pass gives the same when it is computed again, and does nothing else"
_REPEATABLE: tuple[Kind, ...] = ("callback", "forward", "returns", "draws", "grad-mode")
_ONLY_REPEATED: tuple[Kind, ...] = ("write", "bind", "shows", "outside")  # unless the call reads what they change


def _spoiled(reason: str | None) -> WouldChangeResults:
    return WouldChangeResults(f"the second run of each pass may differ: {reason}")


def runs_twice_alike(evidence: Evidence, call: ast.Call, turn: Turn, backward: Place, is_stateful: bool) -> Condition:
    """The call stands in the loop of `turn`. `is_stateful` says that the run has seen its model change buffers.

    Raises where the source shows a way for the second run to give something else, and so wrong gradients.
    """
    program = evidence.program
    own = [effect for effect in program.effects.of([turn.loop]) if effect.node is call]
    effects = program.effects.with_callbacks([*own, *program.effects.of([call])])
    hidden = {
        *(program.effects.in_models if first_of(effects, "forward") else ()),
        *(x for effect in effects for x in effect.code),
    }
    every = [scope for scopes in program.record.scopes.values() for scope in scopes if scope.function]
    scopes = {scope for scope in every if call in scope.calls or (scope.function and scope.function.node in hidden)}
    scopes |= {
        scope for scope in every if scope.caller and any(place.scope in scopes for place in scope.caller.chain())
    }

    # A backward pass in the loop ends a window of turns. What follows it in its block has no pass waiting.
    after_window = backward.block[backward.block.index(backward.stmt) + 1 :] if backward.is_in(turn.loop) else []

    def is_before_backward(place: Place) -> bool:
        is_later = place.is_in(turn.loop) or turn.place.moment < place.moment <= backward.moment
        has_window_ended = any(outer.stmt in after_window for outer in place.chain())
        return is_later and not has_window_ended and place.scope not in scopes and not place.scope.supposed

    lasting = [effect for effect in effects if effect.kind not in _REPEATABLE and not _is_local(effect, scopes)]
    changes = (effect for effect in program.record.effects if effect.kind in ("mode", "step") or writes_weights(effect))
    switch = next((effect for effect in changes if is_before_backward(effect.place)), None)
    if differing := switch or shown_in_source(effect for effect in lasting if effect.kind not in _ONLY_REPEATED):
        raise _spoiled(described(differing))
    for scope in {scope.function.node: scope for scope in every if scope in scopes and scope.function}.values():
        body = scope.function.node.body if scope.function else []
        if changed := next(changes_to(program, scope, body, is_before_backward, own=scope.history), None):
            raise _spoiled(f"it reads something that {line_of(changed)} changes before backward")
    objects = {
        argument for node in arguments_of(call) for value in program.record.values[node] for argument in value.objects
    }
    writes = (
        effect for effect in program.record.effects if effect.kind == "write" and not objects.isdisjoint(effect.targets)
    )
    if write := next((write for write in writes if is_before_backward(write.place)), None):
        raise _spoiled(described(write))
    if repeated := shown_in_source(lasting):
        return change(f"{described(repeated)}, and will do so twice for each pass")
    if is_stateful:
        return change("running statistics, such as BatchNorm's, are updated twice for each pass")
    return unless(_CLAIM, unread_code(evidence, effects) or described(next(iter(lasting), None)))


def _is_local(effect: Effect, scopes: set[Scope]) -> bool:
    """A write to what the call itself has made."""
    return effect.kind == "write" and all(target.place and target.place.scope in scopes for target in effect.targets)
