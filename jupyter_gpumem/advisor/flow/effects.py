"""What statements do besides computing values. Whatever the analysis cannot follow is an effect too."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from jupyter_gpumem.advisor.flow.values import Place, Scope, Value
from jupyter_gpumem.model.evidence import Code

Kind = Literal[
    "unknown",  # code that was not followed, which may do anything
    "library",  # a library that is not known, which may do anything to its `targets`, and on any thread
    "returns",  # its `targets` go to a caller that the source does not show
    "awaits",  # other tasks run meanwhile
    "callback",  # a library may run the user's `code`
    "forward",  # a library's model runs, with any layers and hooks of the user's in it
    "backward",  # adds to `.grad`
    "gradient",  # takes gradients, and stores none
    "grad-mode",  # reads or sets it, or asks about the graph of its `targets`
    "reads-grad",
    "clears-grad",
    "step",  # of an optimizer
    "mode",  # a model's mode, device or type is set
    "write",  # its `targets` change in place
    "bind",  # a function sets a variable that is not its own
    "draws",  # random numbers from torch, which checkpointing replays
    "random",  # any other random numbers; its `targets` are the user's own generators, where the source shows them
    "shows",
    "outside",  # a file, or a library's own state
]

NOT_FOLLOWED: tuple[Kind, ...] = ("unknown", "library")
# The source does not show what these do. Every other kind is something that it does show.
LEFT_OPEN: tuple[Kind, ...] = (*NOT_FOLLOWED, "returns", "awaits", "callback", "forward")
TAKE_GRADIENTS: tuple[Kind, ...] = ("backward", "gradient")


@dataclass(frozen=True, eq=False, slots=True)
class Effect:
    kind: Kind
    place: Place
    node: ast.AST
    targets: tuple[Value, ...] = ()
    code: frozenset[ast.AST] = frozenset()


class Effects:
    """The effects of a whole notebook, looked up by the code that has them."""

    def __init__(self, effects: list[Effect], entered: Collection[ast.AST], in_models: Collection[ast.AST]) -> None:
        """`in_models` are the user's layers and hooks, which any forward pass of a library's model may run."""
        self.all, self._entered, self.in_models = effects, entered, in_models

    @cached_property
    def _by_code(self) -> dict[ast.AST, list[Effect]]:
        found: defaultdict[ast.AST, list[Effect]] = defaultdict(list)
        for effect in self.all:
            for node in set(running_code(effect.place)):
                found[node].append(effect)
        return found

    def of(self, code: Iterable[ast.AST]) -> list[Effect]:
        """The effects of statements, functions or calls of the user's functions, from each time that they ran."""
        return self.with_callbacks(effect for node in code for effect in self._by_code.get(node, ()))

    def since(self, values: Iterable[Value]) -> list[Effect]:
        """The effects that came after the first of the values was made."""
        later = self.all[min((value.after for value in values), default=len(self.all)) :]
        return self.with_callbacks(effect for effect in later if not effect.place.scope.supposed)

    def of_cells(self, cells: Collection[Code]) -> list[Effect]:
        return self.with_callbacks(
            effect for effect in self.all if not effect.place.scope.supposed and effect.place.top.code in cells
        )

    def with_callbacks(self, effects: Iterable[Effect]) -> list[Effect]:
        """The effects, followed by those of the user's code that they may run."""
        found = list(dict.fromkeys(effects))
        seen: set[ast.AST] = set()
        for effect in found:
            callbacks = (*effect.code, *self.in_models) if effect.kind == "forward" else effect.code
            new = (callback for callback in callbacks if callback not in seen)
            for callback in sorted(new, key=lambda node: getattr(node, "lineno", 0)):
                seen.add(callback)
                if callback in self._entered:
                    found += self._by_code.get(callback, ())
                else:
                    found.append(Effect("unknown", effect.place, effect.node))
        return found


def running_code(place: Place) -> Iterator[ast.AST]:
    """The statements, loops, calls and functions that a place is inside of."""
    yield from (outer.stmt for outer in place.chain())
    yield from (turn.loop for turn in place.turns)
    yield from place.scope.calls
    scope: Scope | None = place.scope
    while scope is not None and scope.function is not None:
        yield scope.function.node
        scope = scope.caller.scope if scope.caller else None


def first_of(effects: Iterable[Effect], *kinds: Kind) -> Effect | None:
    return next((effect for effect in effects if effect.kind in kinds), None)
