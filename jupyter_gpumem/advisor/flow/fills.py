"""Which statement filled a holder: the stores that ran more than once, and whose earlier values it still has."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jupyter_gpumem.advisor.flow.values import Place, Turn, Value, upstream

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
        return self.stores[0].detail  # type: ignore[no-any-return]


def repeated_stores(values: Iterable[Value]) -> dict[Value, Keep]:
    """Each of the values whose statement stored another of them too, in a loop or in another run of its cell."""
    groups: defaultdict[object, list[Value]] = defaultdict(list)
    for value in values:
        if value.op == "store" and value.place is not None and value.place.has_run:
            groups[value.node, value.place.scope.calls].append(value)
    # A cell that was edited in between has another syntax tree, so there a statement is known by its text.
    single = [its for its in groups.values() if len(its) == 1]
    if len({its[0].place.top.code for its in single if its[0].place}) > 1:
        for [store] in single:
            groups[ast.unparse(store.node) if store.node else ""].append(store)
    found = {}
    for stores in groups.values():
        places = [store.place for store in stores if store.place]
        turns = [its for its in zip(*(place.turns for place in places), strict=False) if _are_of_one_loop(its)]
        is_repeated = turns or len({place.top.code.execution_count for place in places}) > 1
        if is_repeated and (node := stores[0].node):
            found.update(dict.fromkeys(stores, Keep(tuple(stores), turns[-1][0] if turns else None, node, places[0])))
    return found


def _are_of_one_loop(turns: tuple[Turn, ...]) -> bool:
    return len({turn.number for turn in turns}) > 1 and len({turn.loop for turn in turns}) == 1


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
    found: list[Value] = []
    for target in value.objects if depth < _DEEPEST_ITEMS else ():
        inner = [*target.members, *target.cleared]
        found += [member for member in reversed(inner) if member.op == "store" and member.place]
        if target.op == "function" and not depth:  # a mutable default, or a closure's variable
            scope = target.detail.scope
            inner = [*target.detail.defaults.values(), *(scope.variables.values() if scope.function else ())]
        found += [store for member in reversed(inner) for store in item_stores(member, depth + 1)]
    return list(dict.fromkeys(found))
