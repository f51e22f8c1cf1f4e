"""Detaches the state that a training step hands to the next."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.flow.values import Backward, Place, Scope, Turn, Value
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import is_switched_on, last_name
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import Step

_SEQUENCES = {"tuple": ("tuple(", ")"), "list": ("[", "]")}
_DEEPEST_OWNER = 3


@dataclass(frozen=True, eq=False)
class Carried:
    """A store whose value the next step reads."""

    store: Value
    place: Place
    name: str  # of the variable or attribute
    target: ast.expr | None  # as the statement writes it
    siblings: list[Value]  # every store to that name

    @classmethod
    def of(cls, store: Value, program: Program) -> Carried:
        place = store.place
        assert place is not None and store.node is not None
        written = [node for node in ast.walk(store.node) if isinstance(getattr(node, "ctx", None), ast.Store)]
        for target in written if isinstance(store.node, ast.stmt) else ():
            if isinstance(target, ast.Name):
                stores = place.scope.foreign.get(target.id, place.scope).history.get(target.id, [])
            elif isinstance(target, ast.Attribute):
                stores = program.record.attributes.get(target.attr, [])
            else:
                continue
            if store in stores:
                return cls(store, place, last_name(target), target, stores)
        # An item of a container, as in `memory[layer] = h`. The container is then detached as a whole.
        items = (target for target in written if isinstance(target, ast.Subscript))
        part = store.node.func if isinstance(store.node, ast.Call) else next(items, None)
        container = part.value if isinstance(part, (ast.Attribute, ast.Subscript)) else None
        if isinstance(container, (ast.Name, ast.Attribute)):
            return cls(store, place, last_name(container), container, [])
        return cls(store, place, ast.unparse(container or store.node), None, [])

    @staticmethod
    def name_of(holding: Holding) -> str:
        return str(holding.steps[-1].key) if holding.steps else holding.root.name


def detach_at_edge(
    draft: Draft, backward: Backward, turn: Turn | None, states: list[Carried], detach: str, may_free: bool
) -> None:
    """After the step's last backward pass, where the cut can take nothing from this step's gradients."""
    if backward.supposed:
        _detach_on_entry(draft, states, detach)
        return
    # The innermost function that runs both the backward pass and the stores, or the loop's own block.
    stored = [state.place if turn else _in_this_run(state.place, backward.place) for state in states]
    chains = [
        [enclosing for enclosing in place.chain() if turn is None or enclosing.is_in(turn.loop)]
        for place in (backward.place, *stored)
    ]
    for anchor in chains[0]:
        lines = [
            next((enclosing.stmt for enclosing in chain if enclosing.block is anchor.block), None) for chain in chains
        ]
        if None not in lines:
            break
    else:
        raise CannotRewrite("the state is stored outside the step")
    last = max((line for line in lines if line), key=lambda statement: statement.lineno)
    others = draft.program.backwards_in(turn.loop) if turn else [backward]
    later = [enclosing.stmt for other in others for enclosing in other.place.chain() if enclosing.block is anchor.block]
    last = max([last, *later], key=lambda statement: statement.lineno)
    if isinstance(last, ast.Return):
        raise CannotRewrite("the step ends in the statement that stores the state")
    rewrite = draft.at(anchor)
    rewrite.insert_after(last, *(_detached(draft, _spelling(state, anchor), state, anchor, detach) for state in states))
    is_once_a_step = {other.node for other in others} == {backward.node} and len(backward.place.turns) == len(
        anchor.turns
    )
    match backward.node:
        case ast.Call(args=[], keywords=[keyword]) as call if (
            may_free and is_once_a_step and is_switched_on(call, "retain_graph")
        ):
            rewrite = draft.at(backward.place)
            rewrite.replace(rewrite.start(keyword), rewrite.parentheses(call)[1], "")


def _detach_on_entry(draft: Draft, states: list[Carried], detach: str) -> None:
    """A library's loop calls the method, so its start is the only edge of a step that the source shows."""
    for state in states:
        function = state.place.scope.function
        is_made_earlier = any(
            sibling.place and sibling.place.scope.function is not function for sibling in state.siblings
        )
        if not (function and isinstance(function.node, ast.FunctionDef) and is_made_earlier and state.target):
            raise CannotRewrite("the state may not exist when the method starts")
        path, body = ast.unparse(state.target), function.node.body
        first = body[1] if ast.get_docstring(function.node) is not None else body[0]
        line = _detached(draft, path, state, state.place, detach)
        draft.at(state.place).insert_before(first, f"if {path} is not None:", f"\t{line}")


def _in_this_run(earlier: Place, now: Place) -> Place:
    """The cell's own statement that corresponds to one of its earlier run."""
    text = ast.unparse(earlier.top.stmt)
    return replace(now.top, stmt=next(statement for statement in now.top.block if ast.unparse(statement) == text))


def _spelling(state: Carried, anchor: Place) -> str:
    """The state, as the code at `anchor` can name it."""
    target, scope = state.target, state.place.scope
    if target is None:
        raise CannotRewrite("the state is an item of a container")
    if scope.function is anchor.scope.function:
        return ast.unparse(target)
    if isinstance(target, ast.Name) and scope.foreign.get(target.id) is anchor.scope:
        return target.id
    if isinstance(target, ast.Attribute):
        step = Step(True, target.attr)
        if found := _owner(anchor.scope, step, state.store):
            return f"{found}{step}"
    raise CannotRewrite("the loop has no name for the state")


def _owner(scope: Scope, attribute: Step, store: Value) -> str | None:
    level = [(name, value) for name, value in {**scope.top.variables, **scope.variables}.items()]
    for _ in range(_DEEPEST_OWNER):
        objects = [(path, target) for path, value in reversed(level) for target in value.objects]
        for path, target in objects:
            held = target.slots[attribute].objects if attribute in target.slots else ()
            if (attribute, store) in (target.history or ()) or any(store in container.members for container in held):
                return path
        level = [(f"{path}{step}", slot) for path, target in objects for step, slot in target.slots.items()]
    return None


def _detached(draft: Draft, path: str, state: Carried, anchor: Place, detach: str) -> str:
    holdings = [
        holding for holding in draft.evidence.snapshot.holdings if holding.graph
    ]  # they tell what form each state has
    holding = next((holding for holding in holdings if Carried.name_of(holding) == state.name), None)
    holding = holding or next((holding for holding in holdings if _is_returned(holding, state, draft.program)), None)
    item = holding.graph.item if holding and holding.graph else None
    if holding is None and not state.siblings:
        raise CannotRewrite("the container is of an unknown form")
    if holding is None:
        draft.need(anchor, "torch")
        return f"{path} = {path}{detach} if torch.is_tensor({path}) else tuple(part{detach} for part in {path})"
    if holding.length is None and holding.arrays == 1:
        return f"{path} = {path}{detach}"
    if holding.kind == "dict" and item == "tensor" and holding.arrays == holding.length:
        return f"{path} = {{key: part{detach} for key, part in {path}.items()}}"
    if holding.kind in _SEQUENCES and (item in _SEQUENCES or (item == "tensor" and holding.arrays == holding.length)):
        each = f"part{detach}" if item == "tensor" else f"each{detach} for each in part".join(_SEQUENCES[item])
        return f"{path} = " + f"{each} for part in {path}".join(_SEQUENCES[holding.kind])
    raise CannotRewrite("the state is an object of an unknown form")


def _is_returned(holding: Holding, state: Carried, program: Program) -> bool:
    """Whether the holding is the state under the name that a caller gave it."""
    own = {target for store in state.siblings for target in store.objects}
    return any(target in own for value in program.candidates(holding)[:1] for target in value.objects)
