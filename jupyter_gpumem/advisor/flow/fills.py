"""Which statement filled a holder: the stores that ran more than once, and whose earlier values it still has."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jupyter_gpumem.advisor.flow.values import FunctionValue, Place, Stored, Turn, Value, stored_expression, upstream

Follow = Callable[[Value], bool]

_DEEPEST_ITEMS = 3


@dataclass(frozen=True, eq=False)
class Keep:
    """A store that ran more than once, and whose earlier values the holder still has."""

    stores: tuple[Value, ...]  # latest first
    turn: Turn | None  # of the loop that repeats it; None when it is the cell that was run again
    node: ast.AST
    place: Place  # of the latest store

    @property
    def expression(self) -> ast.expr | None:
        """What it stores."""
        return stored_expression(self.stores[0])


def repeated_stores(values: Iterable[Value]) -> dict[Value, Keep]:
    """Each of the values whose statement stored another of them too, in a loop or in another run of its cell."""
    keeps = {}
    for stores in _group_by_statement(values):
        places = [store.place for store in stores if store.place]
        turn = _repeating_turn(places)
        is_repeated = turn is not None or len({place.top.code.execution_count for place in places}) > 1
        if is_repeated and (node := stores[0].node):
            keeps.update(dict.fromkeys(stores, Keep(tuple(stores), turn, node, places[0])))
    return keeps


def _group_by_statement(values: Iterable[Value]) -> Iterable[list[Value]]:
    groups: defaultdict[object, list[Value]] = defaultdict(list)
    for value in values:
        if isinstance(value, Stored) and value.place is not None and value.place.has_run:
            groups[value.node, value.place.scope.calls].append(value)
    # A cell that was edited in between has another syntax tree, so there a statement is known by its text.
    lone_stores = [stores[0] for stores in groups.values() if len(stores) == 1]
    if len({store.place.top.code for store in lone_stores if store.place}) > 1:
        for store in lone_stores:
            groups[ast.unparse(store.node) if store.node else ""].append(store)
    return groups.values()


def _repeating_turn(places: list[Place]) -> Turn | None:
    """The first place's turn in the innermost loop that all the places are in, and not all in the same turn."""
    innermost = None
    for turns in zip(*(place.turns for place in places), strict=False):
        if len({turn.number for turn in turns}) > 1 and len({turn.loop for turn in turns}) == 1:
            innermost = turns[0]
    return innermost


def nearest_keeps(start: Value, values: list[Value], follow: Follow) -> list[Keep]:
    """The repeated stores that `start` reaches without going through another."""
    # A record that got its tensor only after it was stored is no keep. The line that gave it that tensor is.
    repeated = repeated_stores([value for value in values if not value.graph or (value.origin or value).had_graph])
    found: dict[Keep, None] = {}

    def enter(value: Value) -> bool:
        if value in repeated:
            found[repeated[value]] = None
        return follow(value) and value not in repeated

    upstream([start], enter)
    # A loop inside a model's forward pass is one pass, unless nothing else explains the holder.
    return [keep for keep in found if not keep.place.scope.in_model] or list(found)


def item_stores(value: Value, depth: int = 0) -> list[Value]:
    """The stores that put items into a container, or into those within it. Latest first."""
    if depth >= _DEEPEST_ITEMS:
        return []
    stores: list[Value] = []
    for target in value.objects:
        inner = [*target.members, *target.cleared]
        stores += [member for member in reversed(inner) if isinstance(member, Stored) and member.place]
        if isinstance(target, FunctionValue) and not depth:  # a mutable default, or a closure's variable
            function = target.function
            inner = list(function.defaults.values())
            if function.scope.function:
                inner += function.scope.variables.values()
        for member in reversed(inner):
            stores += item_stores(member, depth + 1)
    return list(dict.fromkeys(stores))
