"""Wraps the forward pass of each item in `torch.utils.checkpoint`, which trades its activations for a second run."""

from __future__ import annotations

import ast
from collections.abc import Callable

from jupyter_gpumem.advisor.analyses.graph_cases import Member
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place, Turn, Value, upstream
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults
from jupyter_gpumem.advisor.proof.replay import runs_twice_alike
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import assigned_in, is_call_of, keyword, names_in, nodes_of

MOST_INPUTS = 0.5  # of the graph
_REENTRANT = "use_reentrant=False"  # the reentrant form gives no gradients when the inputs are token ids


def checkpoint_each_item(draft: Draft, member: Member, turn: Turn, backward: Place, on_device: bool) -> None:
    def repeats(call: ast.Call) -> bool:
        try:
            return bool(runs_twice_alike(draft.evidence, call, turn, backward, member.facts.stateful).holds)
        except WouldChangeResults:
            return False

    if member.facts.input_share > MOST_INPUTS:
        raise CannotRewrite("most of the memory is the inputs of the passes, which checkpointing keeps too")
    inside = {
        forward.node: forward
        for forward in member.forwards
        if forward.place and forward.place.is_in(turn.loop) and not _is_loss(forward)
    }
    calls = dict(_outermost_call(forward, turn, on_device, repeats) for forward in inside.values())
    if not calls:
        raise CannotRewrite("the loop calls no model")
    assigned = assigned_in(turn.loop)
    for call, place in calls.items():
        draft.need(place, "torch.utils.checkpoint.checkpoint")
        _wrap(draft.at(place), call, assigned)
        draft.conditions.append(runs_twice_alike(draft.evidence, call, turn, backward, member.facts.stateful))


def _is_loss(forward: Value) -> bool:
    """One of torch's loss modules saves little more than its input, which checkpointing would keep all the same."""
    is_module = isinstance(forward.detail, str) and forward.detail.endswith("Loss")
    return is_module and any(source.op == "forward" for source in upstream(forward.inputs))


def _outermost_call(
    forward: Value, turn: Turn, on_device: bool, repeats: Callable[[ast.Call], bool]
) -> tuple[ast.Call, Place]:
    """The user's helper around the model, which covers more, unless running that twice would be wrong."""
    assert forward.place is not None
    place = forward.place
    found = (forward.node, place) if forward.op == "forward" and isinstance(forward.node, ast.Call) else None
    while len(place.scope.calls) > len(turn.place.scope.calls):
        call, function, caller = place.scope.calls[-1], place.scope.function, place.scope.caller
        if not isinstance(call, ast.Call) or function is None or caller is None or function.is_generator:
            break
        # Checkpointing replays the random state only of the devices that its arguments are on.
        inner = nodes_of(ast.Call, function.node)
        moves = on_device and any(is_call_of(call, "to", "cuda") or keyword(call, "device") for call in inner)
        is_right = repeats(call) or (found is not None and not repeats(found[0]) and place.scope.in_model)
        if call is turn.loop or (moves and not place.scope.in_model) or (found and not is_right):
            break
        found, place = (call, caller), caller
    if found is None:
        raise CannotRewrite("the loop works on the weights itself, and calls no model")
    return found


def _wrap(rewrite: Rewrite, call: ast.Call, assigned: set[str]) -> None:
    opening, closing = rewrite.parentheses(call)
    after_opening = (opening[0], opening[1] + 1)
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if not arguments or any(isinstance(argument, ast.GeneratorExp) for argument in arguments):
        raise CannotRewrite("the call has no arguments to pass on")
    last = rewrite.end(max(arguments, key=rewrite.end))
    has_comma = rewrite.has_comma(last, closing)
    if not call.keywords:
        rewrite.insert(rewrite.start(call), "checkpoint(")
        rewrite.replace(opening, after_opening, ", " if rewrite.start(call.args[0])[0] == opening[0] else ",")
        rewrite.insert(closing, f"{'' if has_comma else ','} {_REENTRANT}")
        return
    # Keywords go in a dict: checkpointing looks only at positional arguments to find the random state to replay.
    if any(isinstance(argument, ast.Starred) for argument in call.args):
        raise CannotRewrite("the number of arguments is not known")
    names = [rewrite.fresh_name("x") for _ in call.args]
    inputs, callee = rewrite.fresh_name("inputs"), rewrite.text(call.func)
    parameters = [*names, inputs]
    if not assigned.isdisjoint(names_in(call.func)):
        bound = rewrite.fresh_name("f")  # the second run comes after the loop has moved on
        parameters, callee = [*parameters, f"{bound}={callee}"], bound
    passed = ", ".join([*names, f"**{inputs}"])
    rewrite.replace(
        rewrite.start(call), after_opening, f"checkpoint(lambda {', '.join(parameters)}: {callee}({passed}), "
    )
    rewrite.insert(rewrite.start(call.keywords[0]), "dict(")
    rewrite.insert(closing, f"), {_REENTRANT}")
