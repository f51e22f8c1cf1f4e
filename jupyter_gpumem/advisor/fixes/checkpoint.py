"""Wraps the forward pass of each item in `torch.utils.checkpoint`, which trades its activations for a second run."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.graph_cases import Member
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place, Turn, Value, upstream
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite

_REENTRANT = "use_reentrant=False"  # the reentrant form gives no gradients when the inputs are token ids


def checkpoint_each_item(draft: Draft, member: Member, turn: Turn, on_device: bool) -> bool:
    """Returns whether running the wrapped calls a second time is known to change nothing."""
    inside = [it for it in member.forwards if it.place and it.place.is_in(turn.loop)]
    calls = dict(_outermost_call(draft, forward, turn, on_device) for forward in _without_losses(inside))
    if not calls:
        raise CannotRewrite("the loop calls no model")
    assigned = {it.id for it in ast.walk(turn.loop) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}
    for call, place in calls.items():
        draft.need(place, "torch.utils.checkpoint.checkpoint")
        _wrap(draft.at(place), call, assigned)
    impure = draft.program.record.impure
    unseen_layers = (it.node for it in draft.program.record.functions if it.name == "forward")  # as in a Sequential
    return not member.facts.stateful and impure.isdisjoint(calls) and impure.isdisjoint(unseen_layers)


def _without_losses(forwards: list[Value]) -> list[Value]:
    """A loss function saves little more than its input, which checkpointing would keep all the same."""

    def is_loss(forward: Value) -> bool:
        name = ast.unparse(forward.node.func).lower() if isinstance(forward.node, ast.Call) else ""
        follows_model = any(it.op == "forward" for it in upstream(forward.inputs))
        return follows_model and any(word in name for word in ("loss", "crit"))

    return [it for it in forwards if not is_loss(it)]


def _outermost_call(draft: Draft, forward: Value, turn: Turn, on_device: bool) -> tuple[ast.Call, Place]:
    """The user's helper around the model, which covers more, unless running that twice would be wrong."""
    assert forward.place is not None
    place = forward.place
    found = (forward.node, place) if forward.op == "forward" and isinstance(forward.node, ast.Call) else None
    while len(place.scope.calls) > len(turn.place.scope.calls):
        call, function, caller = place.scope.calls[-1], place.scope.function, place.scope.caller
        if not isinstance(call, ast.Call) or function is None or caller is None or function.is_generator:
            break
        # Checkpointing replays the random state only of the devices that its arguments are on.
        moves = on_device and any(word in ast.unparse(function.node) for word in (".to(", ".cuda(", "device="))
        if not place.scope.in_model and (call in draft.program.record.impure or moves or call is turn.loop):
            break
        found, place = (call, caller), caller
    if found is None:
        raise CannotRewrite("the loop works on the weights itself, and calls no model")
    return found


def _wrap(rewrite: Rewrite, call: ast.Call, assigned: set[str]) -> None:
    opening, closing = rewrite.parentheses(call)
    after_opening = (opening[0], opening[1] + 1)
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if not arguments or any(isinstance(it, ast.GeneratorExp) for it in arguments):
        raise CannotRewrite("the call has no arguments to pass on")
    last = rewrite.end(max(arguments, key=rewrite.end))
    has_comma = rewrite.has_comma(last, closing)
    if not call.keywords:
        rewrite.insert(rewrite.start(call), "checkpoint(")
        rewrite.replace(opening, after_opening, ", " if rewrite.start(call.args[0])[0] == opening[0] else ",")
        rewrite.insert(closing, f"{'' if has_comma else ','} {_REENTRANT}")
        return
    # Keywords go in a dict: checkpointing looks only at positional arguments to find the random state to replay.
    if any(isinstance(it, ast.Starred) for it in call.args):
        raise CannotRewrite("the number of arguments is not known")
    names = [rewrite.fresh_name("x") for _ in call.args]
    inputs, callee = rewrite.fresh_name("inputs"), rewrite.text(call.func)
    parameters = [*names, inputs]
    if any(isinstance(it, ast.Name) and it.id in assigned for it in ast.walk(call.func)):
        bound = rewrite.fresh_name("f")  # the second run comes after the loop has moved on
        parameters, callee = [*parameters, f"{bound}={callee}"], bound
    passed = ", ".join([*names, f"**{inputs}"])
    rewrite.replace(
        rewrite.start(call), after_opening, f"checkpoint(lambda {', '.join(parameters)}: {callee}({passed}), "
    )
    rewrite.insert(rewrite.start(call.keywords[0]), "dict(")
    rewrite.insert(closing, f"), {_REENTRANT}")
