"""Breaks reference cycles, or has Python collect them in time."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.flow.values import Backward, Box, GraphLeaf, Place, Value, stored_expression, upstream
from jupyter_gpumem.advisor.proof.gradients import no_second_derivative, only_these_read_gradient
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import PATHS, assigned_in, first_target, mentions


def collect_in_loop(draft: Draft, kind: str) -> Place:
    """Adds `gc.collect()` after the statement of a loop that makes the next object of `kind`. Gives its place."""
    for place in reversed(_places_that_make(draft.program, kind)):
        loop = place.turns[-1].loop if place.turns and not place.scope.supposed else None
        body = getattr(loop, "body", None)
        if in_body := next((enclosing for enclosing in place.chain() if enclosing.block is body), None):
            draft.need(in_body, "gc")
            draft.at(in_body).insert_after(in_body.stmt, "gc.collect()")
            return in_body
    raise CannotRewrite("the source shows no loop that makes them")


def _places_that_make(program: Program, kind: str) -> list[Place]:
    """`kind` is a class such as `Node`, or a function such as `step()`, whose call and definition both count."""
    record = program.record
    instances = (cls.latest for cls in record.classes if cls.node.name == kind and cls.latest)
    places = [instance.place for instance in instances if instance.node and instance.place]
    latest_call = record.scopes.get(kind.removesuffix("()"), [])[-1:]
    places += [scope.caller for scope in latest_call if scope.caller]
    definitions = [function.place for function in record.functions if f"{function.name}()" == kind]
    return places + definitions[-1:]


def take_gradient_off(draft: Draft, backward: Backward) -> None:
    """Each tensor that is made for this backward pass hands its gradient to a variable, which later lines then read."""
    place, rewrite = backward.place, draft.at(backward.place)
    behind = set(upstream(backward.roots))
    position = place.block.index(place.stmt)
    earlier, later = place.block[:position], place.block[position + 1 :]
    names = [name for name in map(first_target, earlier) if name]
    leaves = {}
    for name in names:
        for store in place.scope.history.get(name, []):
            if store in behind and all(isinstance(stored, GraphLeaf) for stored in store.objects):
                leaves[name] = store
    if not leaves or not isinstance(place.stmt, ast.Expr) or not assigned_in(later).isdisjoint(leaves):
        raise CannotRewrite("the source does not show which tensors get those gradients")
    for name, store in leaves.items():
        reads = mentions(later, f"{name}.grad")
        if f"{name}.grad" in assigned_in(later):
            raise CannotRewrite(f"the code sets `{name}.grad` itself")
        gradient = rewrite.fresh_name(f"{name}_grad", place.scope.top.variables)
        line = f"{gradient}, {name}.grad = {name}.grad, None" if reads else f"{name}.grad = None"
        rewrite.insert_after(place.stmt, line)
        for node in reads:
            replace_node(rewrite, node, gradient)
        draft.conditions.append(only_these_read_gradient(draft.evidence, name, store, reads, later))


def detach_on_context(draft: Draft, store: Value) -> None:
    stored = stored_expression(store)
    if store.place is None or not isinstance(stored, PATHS) or isinstance(store.objects[0], Box):
        raise CannotRewrite("the line does not store one tensor by its name")
    draft.at(store.place).call_method(stored, ".detach()")
    draft.conditions.append(no_second_derivative(draft.evidence))
