"""Breaks reference cycles, or has Python collect them in time."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Backward, Place, Value, upstream
from jupyter_gpumem.advisor.proof.gradients import no_second_derivative, only_these_read_gradient
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import PATHS, assigned_in, first_target, mentions


def collect_in_loop(draft: Draft, kind: str) -> Place:
    """After the statement that makes the next object of that class, or calls that function. Gives its place."""
    record = draft.program.record
    made = [cls.latest.place for cls in record.classes if cls.node.name == kind and cls.latest and cls.latest.node]
    made += [scope.caller for scope in record.scopes.get(kind.removesuffix("()"), [])[-1:] if scope.caller]
    made += [function.place for function in record.functions if f"{function.name}()" == kind][-1:]
    for place in filter(None, reversed(made)):
        loop = place.turns[-1].loop if place.turns and not place.scope.supposed else None
        if found := next(
            (enclosing for enclosing in place.chain() if enclosing.block is getattr(loop, "body", None)), None
        ):
            draft.need(found, "gc")
            draft.at(found).insert_after(found.stmt, "gc.collect()")
            return found
    raise CannotRewrite("the source shows no loop that makes them")


def take_gradient_off(draft: Draft, backward: Backward) -> None:
    """Each tensor that is made for this backward pass hands its gradient to a variable, which later lines then read."""
    place, rewrite = backward.place, draft.at(backward.place)
    behind = set(upstream(backward.roots))
    earlier, later = place.block[: (at := place.block.index(place.stmt))], place.block[at + 1 :]
    leaves = {
        name: store
        for name in filter(None, map(first_target, earlier))
        for store in place.scope.history.get(name, [])
        if store in behind and all(stored.op == "leaf" for stored in store.objects)
    }
    if not leaves or not isinstance(place.stmt, ast.Expr) or not assigned_in(later).isdisjoint(leaves):
        raise CannotRewrite("the source does not show which tensors get those gradients")
    for name, store in leaves.items():
        reads = mentions(later, f"{name}.grad")
        if f"{name}.grad" in assigned_in(later):
            raise CannotRewrite(f"the code sets `{name}.grad` itself")
        gradient = rewrite.fresh_name(f"{name}_grad", place.scope.top.variables)
        rewrite.insert_after(
            place.stmt, f"{gradient}, {name}.grad = {name}.grad, None" if reads else f"{name}.grad = None"
        )
        for node in reads:
            replace_node(rewrite, node, gradient)
        draft.conditions.append(only_these_read_gradient(draft.evidence, name, store, reads, later))


def detach_on_context(draft: Draft, store: Value) -> None:
    if store.place is None or not isinstance(store.detail, PATHS) or store.objects[0].op == "box":
        raise CannotRewrite("the line does not store one tensor by its name")
    draft.at(store.place).call_method(store.detail, ".detach()")
    draft.conditions.append(no_second_derivative(draft.evidence))
