"""The conditions on which each term of a sum may have its own backward pass, inside the loop."""

from __future__ import annotations

import ast
from collections.abc import Collection
from itertools import pairwise

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import Effect
from jupyter_gpumem.advisor.flow.values import Backward, Place, Value, upstream
from jupyter_gpumem.advisor.proof.conditions import Condition, unless
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults, described, line_of, unread_code, writes_weights
from jupyter_gpumem.advisor.source.syntax import called_names, has_yield, is_call_of, last_name, nodes_of, walk

CLAIM = "the loss is a sum of the terms, so their gradients add up to the same"

_TOUCH_GRADIENTS = ("backward", "step", "clears-grad", "reads-grad")


def touches_gradients(
    evidence: Evidence, statements: list[ast.stmt], after_term: list[ast.stmt], moved: Collection[ast.AST]
) -> str | None:
    """What would now see or clear gradients that used to come later. `after_term` need a graph that is then freed."""
    effects = evidence.program.effects
    found = [
        effect for effect in effects.of(statements) if effect.kind in _TOUCH_GRADIENTS and effect.node not in moved
    ]
    found += [effect for effect in effects.of(after_term) if effect.kind == "gradient"]
    found += filter(writes_weights, effects.of(statements))
    return described(next(iter(found), None))


def nothing_else_sees_gradients(evidence: Evidence, statements: list[ast.stmt]) -> list[Condition]:
    """The statements lie between the start of the loop and backward. Raises if a hook would see the difference."""
    effects, program = evidence.program.effects.of(statements), evidence.program
    hidden = next(
        (effect for effect in effects if effect.kind in ("unknown", "awaits") or _may_reach_weights(effect)), None
    )
    hooks = (call for call in program.record.calls if call.name.startswith(".register_") and "forward" not in call.name)
    if hook := next((hook for hook in hooks if hook.name.endswith("hook")), None):
        raise WouldChangeResults(
            f"the hook on {line_of(hook.place, hook.node)} would see one term's gradient at a time"
        )
    return [
        unless(CLAIM, unread_code(evidence, effects)),
        unless("nothing clears or reads gradients before the sum is complete", described(hidden)),
    ]


def uses_last_gradients(evidence: Evidence, backward: Backward, window: ast.If) -> str | None:
    """What would miss them, if a window that cleared the gradients as it began were to clear them as it ends."""
    effects = evidence.program.effects
    inside = set(effects.of([window]))
    later = (effect for effect in effects.all if effect.place.moment > backward.place.moment and effect not in inside)
    touch = next(
        (effect for effect in later if effect.kind in _TOUCH_GRADIENTS and not effect.place.scope.supposed), None
    )
    if touch is None or touch.kind == "clears-grad":
        return None
    return f"{line_of(touch.place, touch.node)} would no longer find the last step's gradients"


def skips_backward(evidence: Evidence, loop: Place, statements: list[ast.stmt]) -> str | None:
    """How the code may go on after some terms without their backward pass. Their gradients would then stay behind.

    The statements lie between the start of the loop and backward.
    """
    if any(map(has_yield, statements)):
        return f"the function around {line_of(loop)} yields before backward, and its caller may stop there"
    for inner, outer in pairwise(loop.chain()):
        function = inner.scope.function
        if function and function.wrapped_by is not None:
            return f"the decorator of `{function.name}` may catch an error, and so skip backward"
        if inner.block is getattr(outer.stmt, "body", None) and _catches_errors(evidence, outer.stmt):
            return f"an error that {line_of(outer)} catches would skip backward, and leave the gradients so far behind"
    return None


def _catches_errors(evidence: Evidence, statement: ast.stmt) -> bool:
    if not isinstance(statement, (ast.With, ast.AsyncWith)):
        return _goes_on_after_error(statement)
    for item in statement.items:
        managers = (manager for value in evidence.program.record.values[item.context_expr] for manager in value.objects)
        if any(map(_may_swallow_errors, managers)):
            return True
    return False


def _goes_on_after_error(node: ast.AST) -> bool:
    """A handler that raises again, or that only ends the training on Ctrl-C, takes no further step."""
    last = getattr(node, "finalbody", [])
    if _leaves(last) or "step" in called_names(last):
        return True
    return any(
        last_name(handler.type) != "KeyboardInterrupt" and not _only_raises(handler.body)
        for handler in getattr(node, "handlers", ())
    )


def _only_raises(block: list[ast.stmt]) -> bool:
    return isinstance(block[-1], ast.Raise) and not _leaves(block)


def _leaves(block: list[ast.stmt]) -> bool:
    return any(isinstance(node, (ast.Break, ast.Continue, ast.Return)) for node in walk(block))


def _may_swallow_errors(manager: Value) -> bool:
    if is_call_of(manager.node, "suppress", "ExitStack"):
        return True
    for code in manager.carries:  # a generator under `contextmanager`, or the special methods of a class
        has_answer = getattr(code, "name", "") == "__exit__" and any(node.value for node in nodes_of(ast.Return, code))
        if has_answer or any(map(_goes_on_after_error, walk(code))):
            return True
    return False


def other_backward_through(evidence: Evidence, own: Backward, stores: Collection[Value]) -> str | None:
    """Such as the one that takes a last, incomplete window. It would find the sum without a graph."""
    wanted = {store.origin or store for store in stores}
    in_cell = (
        backward for backward in evidence.program.record.backwards if backward.place.top.code is own.place.top.code
    )
    for other in (backward for backward in in_cell if backward.node is not own.node and not backward.supposed):
        if any((value.origin or value) in wanted for value in upstream(other.roots)):
            return f"{line_of(other.place, other.node)} takes gradients through the sum too"
    return None


def _may_reach_weights(effect: Effect) -> bool:
    given = upstream(effect.targets, lambda _: True) if effect.kind == "library" else []
    return bool(effect.kind == "library" and effect.code) or any(value.is_model or value.graph for value in given)
