"""The conditions on which a call may run a second time, during backward, as checkpointing has it do."""

from __future__ import annotations

import ast
from collections.abc import Callable

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import Effect, Kind, first_of
from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.flow.values import Place, Scope, Turn
from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.advisor.proof.obstacles import (
    WouldChangeResults,
    changes_to,
    described,
    line_of,
    objects_of,
    shown_in_source,
    unread_code,
    writes_to,
    writes_weights,
)
from jupyter_gpumem.advisor.source.syntax import arguments_of

_CLAIM = "each pass gives the same when it is computed again, and does nothing else"
# Checkpointing winds torch's random numbers back. But unlike a cell, the call runs again in the midst of other code.
_HARMLESS_IN_BACKWARD: tuple[Kind, ...] = ("callback", "forward", "returns", "draws", "grad-mode")
_ONLY_REPEATED: tuple[Kind, ...] = ("write", "bind", "shows", "outside")  # unless the call reads what they change

_PlaceTest = Callable[[Place], bool]


def runs_twice_alike(
    evidence: Evidence, call: ast.Call, turn: Turn, backward: Place, *, is_stateful: bool
) -> Condition:
    """The call stands in the loop of `turn`. `is_stateful` says that the run has seen its model change buffers.

    Raises where the source shows a way for the second run to give something else, and so wrong gradients.
    """
    program = evidence.program
    own = [effect for effect in program.effects.of([turn.loop]) if effect.node is call]
    effects = program.effects.with_callbacks([*own, *program.effects.of([call])])
    scopes = _scopes_run_by(program, call, effects)
    inside = set(scopes)
    is_between = _test_for_between_runs(turn, backward, inside)

    lasting = [
        effect for effect in effects if effect.kind not in _HARMLESS_IN_BACKWARD and not _is_local(effect, inside)
    ]
    unrepeatable = (effect for effect in lasting if effect.kind not in _ONLY_REPEATED)
    if difference := (
        _changed_model(program, is_between)
        or described(shown_in_source(unrepeatable))
        or _changed_variable(program, scopes, is_between)
        or _changed_argument(program, call, is_between)
    ):
        raise WouldChangeResults(f"the second run of each pass may differ: {difference}")
    if repeated := shown_in_source(lasting):
        return change(f"{described(repeated)}, and will do so twice for each pass")
    if is_stateful:
        return change("running statistics, such as BatchNorm's, are updated twice for each pass")
    return unless(_CLAIM, unread_code(evidence, effects) or described(next(iter(lasting), None)))


def _scopes_run_by(program: Program, call: ast.Call, effects: list[Effect]) -> list[Scope]:
    """The runs of the user's functions that belong to the call: its callees, callbacks and layers, and theirs."""
    callbacks = {node for effect in effects for node in effect.code}
    if first_of(effects, "forward"):
        callbacks.update(program.effects.in_models)
    every = [scope for scopes in program.record.scopes.values() for scope in scopes if scope.function]
    direct = {scope for scope in every if call in scope.calls or (scope.function and scope.function.node in callbacks)}

    def is_called_by_those(scope: Scope) -> bool:
        return scope.caller is not None and any(place.scope in direct for place in scope.caller.chain())

    return [scope for scope in every if scope in direct or is_called_by_those(scope)]


def _test_for_between_runs(turn: Turn, backward: Place, inside: set[Scope]) -> _PlaceTest:
    """Gives a test for code that may run after the call's first run and before its second, outside the call."""
    # A backward pass in the loop ends a window of turns. What follows it in its block has no pass waiting.
    after_window = backward.block[backward.block.index(backward.stmt) + 1 :] if backward.is_in(turn.loop) else []

    def is_between(place: Place) -> bool:
        is_later = place.is_in(turn.loop) or turn.place.moment < place.moment <= backward.moment
        has_window_ended = any(outer.stmt in after_window for outer in place.chain())
        return is_later and not has_window_ended and place.scope not in inside and not place.scope.supposed

    return is_between


def _changed_model(program: Program, is_between: _PlaceTest) -> str | None:
    for effect in program.record.effects:
        if (effect.kind in ("mode", "step") or writes_weights(effect)) and is_between(effect.place):
            return described(effect)
    return None


def _changed_variable(program: Program, scopes: list[Scope], is_between: _PlaceTest) -> str | None:
    last_runs = {scope.function.node: scope for scope in scopes if scope.function}
    for function, scope in last_runs.items():
        if changed := next(changes_to(program, scope, function.body, is_between, own=scope.history), None):
            return f"it reads something that {line_of(changed)} changes before backward"
    return None


def _changed_argument(program: Program, call: ast.Call, is_between: _PlaceTest) -> str | None:
    arguments = objects_of(value for node in arguments_of(call) for value in program.record.values[node])
    for write in writes_to(program, arguments):
        if is_between(write.place):
            return described(write)
    return None


def _is_local(effect: Effect, scopes: set[Scope]) -> bool:
    """A write to what the call itself has made."""
    return effect.kind == "write" and all(target.place and target.place.scope in scopes for target in effect.targets)
