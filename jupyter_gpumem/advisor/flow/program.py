"""Questions about the analysed source: which statement filled a holder, and whether a backward pass needs it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.effects import NOT_FOLLOWED, TAKE_GRADIENTS, Effect, Effects, first_of
from jupyter_gpumem.advisor.flow.fills import Follow, Keep, nearest_keeps
from jupyter_gpumem.advisor.flow.machine import Record
from jupyter_gpumem.advisor.flow.values import Backward, Place, Scope, Value, either, freeze, upstream
from jupyter_gpumem.advisor.source.parsing import parse, split_lines
from jupyter_gpumem.advisor.source.syntax import is_call_of
from jupyter_gpumem.model.evidence import Code, Frame
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.masking import short_path
from jupyter_gpumem.model.paths import Step
from jupyter_gpumem.model.report import Location

_MODEL_LIBRARIES = ("keras.", "tensorflow.", "timm.", "torchmetrics.", "transformers.")


@dataclass(frozen=True, eq=False)
class Trace:
    """How a holder came by what it holds."""

    start: Value
    values: list[Value]  # all that it depends on, nearest first
    keeps: list[Keep]  # the nearest ones
    follow: Follow

    @cached_property
    def distance(self) -> int:
        """How many stores lie between the holder and its first keep."""
        stores = [value for value in self.values if value.op == "store"]
        return next(
            (at for at, store in enumerate(stores) if self.keeps and store.node is self.keeps[0].node), len(stores)
        )


class Program:
    def __init__(self, record: Record) -> None:
        self.record = record

    @cached_property
    def trained(self) -> dict[Value, Backward]:
        """Each value that a backward pass goes through, or will, with the first that does."""
        found: dict[Value, Backward] = {}
        seen: set[Value] = set()
        for backward in sorted(self.record.backwards, key=lambda backward: backward.supposed):
            for value in upstream(backward.roots, lambda value: not value.cut and value not in seen):
                seen.add(value)
                found.setdefault(value.origin or value, backward)
        return found

    @cached_property
    def effects(self) -> Effects:
        """As if each of the user's hooks were still in place, and each layer that a library got were in every model."""
        record = self.record
        models = (cls for cls in record.classes if cls.is_model and "forward" in cls.variables)
        layers = [(model, model.variables["forward"].objects[0].carries) for model in models]
        # A class that no cell calls has objects all the same if they were loaded or copied.
        hidden = [code for model, code in layers if code <= record.handed or not model.latest or not model.latest.node]
        in_models = frozenset[ast.AST]().union(*hidden, *(code for _, code in record.hooks))
        return Effects(record.effects, record.entered, in_models)

    @cached_property
    def escaped(self) -> dict[Value, Effect]:
        """Each value whose graph code may use that was not followed, with the first effect that hands it on."""
        found: dict[Value, Effect] = {}
        seen: set[Value] = set()
        may_train: dict[object, bool] = {}
        for effect in self.record.effects:
            if effect.kind in ("callback", "forward"):
                if (key := (effect.kind, effect.code)) not in may_train:
                    run = self.effects.with_callbacks([effect])
                    may_train[key] = bool(first_of(run, *NOT_FOLLOWED, *TAKE_GRADIENTS))
                if not may_train[key]:
                    continue
            elif effect.kind not in (*NOT_FOLLOWED, "returns", "grad-mode"):
                continue
            for value in upstream(effect.targets, lambda value: not value.cut and value not in seen):
                seen.add(value)
                found.setdefault(value.origin or value, effect)
        return found

    @cached_property
    def read_out(self) -> set[Value]:
        """The values from which the code takes plain numbers, such as a score or the predicted classes."""
        calls = (call for call in self.record.calls if call.name.rpartition(".")[2] in vocabulary.READS_OUT)
        sources = [
            freeze(given)
            for call in calls
            if call.name != ".float"
            for given in (call.receiver, *call.arguments)
            if given
        ]
        return {
            value.origin or value
            for value in upstream(sources, lambda value: not value.cut or is_call_of(value.node, "detach"))
        }

    def makers_of(self, name: str) -> list[Code]:
        """The cell that last set a variable, and then the one that began it, which differs after `total += x`."""
        stores = self.record.notebook.history.get(name, [])
        last = [*stores[-1:], *[store for store in stores if not isinstance(store.node, ast.AugAssign)][-1:]]
        return [store.place.top.code for store in last if store.place]

    def is_displayed(self, statement: ast.stmt, code: Code) -> bool:
        """Whether it ends a cell with a value that the notebook shows."""
        parsed = parse(code.text) if code.file is None else None
        if parsed is None or statement is not parsed.tree.body[-1] or not isinstance(statement, ast.Expr):
            return False
        objects = (target for value in self.record.values[statement.value] for target in value.objects)
        is_silenced = parsed.lines[(statement.end_lineno or 0) - 1].rstrip().endswith(";")
        return not is_silenced and not all(target.op == "const" and target.detail is None for target in objects)

    @cached_property
    def training_statements(self) -> set[ast.stmt]:
        """The statements that need gradients in at least one of the ways that they are reached."""
        places = {value.place for value in self.trained if value.graph and value.place and value.op != "leaf"}
        places |= {backward.place for backward in self.record.backwards if not backward.supposed}
        return {outer.stmt for place in places for outer in place.chain()}

    def may_build_graph(self, values: Sequence[Value]) -> bool:
        """Whether a model, or code that the analysis cannot see into, had a part in `values`."""
        foreign = {effect.node for effect in self.record.effects if effect.kind in NOT_FOLLOWED}
        foreign |= {call.node for call in self.record.calls if call.name.startswith(_MODEL_LIBRARIES)}

        def is_from_outside(value: Value) -> bool:
            """A name that no cell defines, or an argument of a function that only a library calls."""
            return value.op == "data" and (value.place is None or value.place.scope.supposed)

        return any(value.graph or value.is_model or value.node in foreign or is_from_outside(value) for value in values)

    def backward_of(self, values: Iterable[Value]) -> Backward | None:
        return next(filter(None, (self.trained.get(value.origin or value) for value in values)), None)

    def backwards_in(self, loop: ast.AST) -> list[Backward]:
        return [backward for backward in self.record.backwards if backward.place.is_in(loop)]

    def is_imported(self, place: Place, name: str, dotted: str) -> bool:
        """By the time that `place` runs."""
        top = place.scope.top
        stores = [store for store in top.history.get(name, ()) if store.place and store.place.moment <= place.moment]
        found = top.variables.get(name) and next(reversed(stores), None)
        return bool(found and found.objects[0].op == "import" and found.objects[0].detail == dotted)

    def trace(self, holding: Holding, stack: Sequence[Frame] = (), graph_only: bool = True) -> Trace | None:
        """Follow a holder back. With `graph_only`, only along values that are still tied to their graph."""
        traces = []
        for start in map(freeze, self.candidates(holding, stack)):
            follow = partial(_keeps_graph, start) if graph_only else lambda _: True
            values = upstream([start], follow)
            if any(value.op not in ("store", "either", "contents", "box") for value in values):
                traces.append(Trace(start, values, nearest_keeps(start, values, follow), follow))

        def rank(trace: Trace) -> tuple[bool, ...]:
            running = any(keep.turn and is_running(keep.turn.place, stack) for keep in trace.keeps)
            return (graph_only and trace.start.graph, running, bool(trace.keeps))

        return max(traces, key=rank, default=None)

    def candidates(self, holding: Holding, stack: Sequence[Frame] = ()) -> list[Value]:
        """The values that a path may stand for, likeliest first. A cell may have stopped anywhere, so several."""
        root = holding.root
        if root.kind == "temporary":
            built = [box for box in self.record.collections[::-1] if box.place and is_running(box.place, stack)][:8]
            return built or self.running_passes(stack)
        found = [
            binding for scope in self._scopes(holding, stack) for binding in _bindings(scope.history.get(root.name, []))
        ]
        for step in holding.steps:
            found = [inner for value in found for inner in _parts(value, step)]
        found += [Value("box", items=target.cleared) for value in found for target in value.objects if target.cleared]
        found += [Value("box", items=inner) for value in found if (inner := _hidden_in(value))]
        attributes = [str(step.key) for step in holding.steps if step.is_attribute]
        if attributes and not found:  # we lost track of the owner, so go by the attribute's name
            found = _bindings(self.record.attributes.get(attributes[-1], []))
        if holding.steps and not found:
            found = self.candidates(replace(holding, steps=holding.steps[:-1]), stack)
        return found[:16]

    def running_passes(self, stack: Sequence[Frame]) -> list[Value]:
        """The outermost call of a model that is under way, outside any loop."""
        effects = (
            effect for effect in reversed(self.record.effects) if effect.kind == "forward" and not effect.place.turns
        )
        calls = (effect for effect in effects if all(is_running(place, stack) for place in effect.place.chain()))
        found = next((call for call in calls if not call.place.scope.in_model and not call.place.scope.supposed), None)
        return self.record.values.get(found.node, [])[-1:] if found else []

    def _scopes(self, holding: Holding, stack: Sequence[Frame]) -> list[Scope]:
        root = holding.root
        if root.module is not None:
            return [self.record.files[root.module]] if root.module in self.record.files else []
        if root.function is None:
            return [self.record.notebook]
        # Several functions may have this name and be running, as each layer's `forward` is.
        scopes = [scope for scope in self.record.scopes.get(root.function, []) if root.name in scope.history]
        running = [
            scope
            for scope in scopes
            if scope.caller and all(is_running(place, stack) for place in scope.caller.chain())
        ]
        return (running or scopes)[:-3:-1]


def is_running(place: Place, stack: Sequence[Frame]) -> bool:
    last = place.stmt.end_lineno or place.stmt.lineno
    return any(frame.code.text == place.code.text and place.stmt.lineno <= frame.line <= last for frame in stack)


def locate(place: Place, node: ast.AST | None = None) -> Location:
    """Where `node` is, if it lies in the place's statement, and else where the statement starts."""
    function = place.scope.function
    if function and isinstance(function.node, ast.Lambda):
        return location_of(function.place.code, function.node.body.lineno)
    inside = node is not None and any(inner is node for inner in ast.walk(place.stmt))
    return location_of(place.code, getattr(node, "lineno", place.stmt.lineno) if inside else place.stmt.lineno)


def location_of(code: Code, line: int) -> Location:
    text = "".join(split_lines(code.text)[line - 1 : line]).strip()
    return Location(code.execution_count, line, code.file, code.cell_id, text)


def line_at(location: Location) -> str:
    where = short_path(location.file) if location.file else f"cell [{location.execution_count}]"
    return f"line {location.line} of {where}"


def _keeps_graph(start: Value, value: Value) -> bool:
    """Where the source shows no graph at the start, any value may have one that is not cut from it."""
    return value.graph if start.graph else not value.cut


def _bindings(stores: list[Value]) -> list[Value]:
    """The last store of each statement, latest first, in the last cell that stored at all."""
    cell = stores[-1].place.top.code if stores and stores[-1].place else None
    latest: dict[ast.AST | None, Value] = {}
    for store in stores[:-200:-1]:
        if store.place is None or store.place.top.code is cell:
            latest.setdefault(store.node, store)
    return list(latest.values())


def _parts(value: Value, step: Step) -> list[Value]:
    found = []
    for target in value.objects:
        if step in target.slots:
            found += [target.slots[step], *_bindings([store for key, store in target.history or () if key == step])]
        elif step.is_attribute and target.op in ("instance", "class"):
            found += filter(None, [target.detail.find(step.key)])
        elif not step.is_attribute and target.items:
            found.append(either(target.items))
    return found


def _hidden_in(value: Value, depth: int = 0) -> list[Value]:
    """What a holder keeps besides its items: the variables of a closure, and the attributes of the objects in it."""
    found: list[Value] = []
    for target in value.objects if depth < 3 else ():
        if target.op == "function":
            function = target.detail
            found += function.cached
            found += [*function.defaults.values(), *(function.scope.variables.values() if function.scope.outer else ())]
        elif target.op == "instance":
            found += target.slots.values()
        for inner in (*target.items[-2:], *target.slots.values()):
            found += _hidden_in(inner, depth + 1)
    return found
