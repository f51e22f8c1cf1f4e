"""Goes back from the failed code to whatever made its batch, and gathers the uses of a size on that way."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from jupyter_gpumem.advisor.analyses.settings.fields import lineage, self_in
from jupyter_gpumem.advisor.analyses.settings.numbers import Numbers
from jupyter_gpumem.advisor.analyses.settings.trails import Site, site_of
from jupyter_gpumem.advisor.analyses.settings.uses import (
    SizeUse,
    UseKind,
    argument_uses,
    draw_uses,
    gathering_uses,
    name_uses,
    rows_taken,
    says_batch,
    stride_uses,
)
from jupyter_gpumem.advisor.flow.machine import Record
from jupyter_gpumem.advisor.flow.values import (
    Box,
    Computed,
    Const,
    FunctionValue,
    GraphLeaf,
    Instance,
    Scope,
    Value,
    stored_expression,
)
from jupyter_gpumem.advisor.source.syntax import Nodes, is_call_of, nodes_of
from jupyter_gpumem.model.facts.operands import LibraryCall

_PURPOSES = re.compile(r"(?:^|_)(train|val|eval|test|predict)(?:id|idation|ing)?(?:$|_|loader|set)")
_GIVES_BATCHES = re.compile(r"_dataloader$|^__(iter|next|getitem|len)__$")  # methods that a library calls


@dataclass(kw_only=True)
class Path:
    record: Record
    purpose: str | None = None  # "train", "val", "test" or "predict". None stands for any but "train".
    frames: Mapping[ast.AST, LibraryCall] = field(default_factory=dict)  # of the library's calls that were under way
    is_from_a_loop: bool = False  # it starts at what a failed loop goes through
    uses: list[SizeUse] = field(default_factory=list)  # nearest first
    scopes: dict[Scope, Numbers] = field(default_factory=dict)  # of the user's functions that made the batch
    is_taken_once: bool = False  # by `next`, outside any loop
    reached: dict[Value, None] = field(default_factory=dict)  # nearest first

    def follow(self, numbers: Numbers, starts: Iterable[Value | None]) -> None:
        pending = [(start, numbers) for start in starts if start]
        for value, numbers in pending:
            if value in self.reached or _is_of_another(value, numbers.instance):
                continue
            self.reached[value] = None
            found = [use for use in self._uses_of(numbers, value) if self.serves(use.keyword)]
            self.uses += found
            if not any(map(self._makes_batches, found)):  # what lies behind a loader is its data set
                pending += [(earlier, numbers) for earlier in self._earlier(value) if earlier]
                pending += self._results_of_methods(value)

    def follow_expression(self, numbers: Numbers, site: Site) -> None:
        """`loss.backward()` and `results.append(model(x))` give nothing, so their parts are followed."""
        value = site.value(self.record)
        if site.node in self.frames and value is not None and value.node is not site.node:
            self.uses += self._uses_at(numbers, site)  # `model.train(batch=16)` is taken to give the model back
        if value is not None and any(not isinstance(target, Const) for target in value.objects):
            self.follow(numbers, [value])
            return
        for part in ast.iter_child_nodes(site.node):
            if isinstance(part, ast.expr):
                self.follow_expression(numbers, site.part(part))

    def read_names(self, numbers: Numbers, scope: Scope, code: Nodes) -> None:
        for site in sites_in(self.record, scope, code):
            self.uses += name_uses(numbers, site)
            if scope.yielded:
                self.uses += gathering_uses(numbers, site)

    def serves(self, name: str) -> bool:
        """False for `val_dataloader` or `validation_data`, if training has failed."""
        found = _PURPOSES.search(name)
        if found is None:
            return True
        purpose = "val" if found[1] == "eval" else found[1]
        return purpose == self.purpose if self.purpose else purpose != "train"

    def _makes_batches(self, use: SizeUse) -> bool:
        """`DataLoader(batches, batch_size=None)` only passes on those that it is given, and so does Keras's `fit`."""
        if frame := self.frames.get(use.site.node):
            return use.kind <= UseKind.DEFAULT and use.keyword in frame.numbers
        is_absent = all(ast.unparse(trail.origin.site.node) in ("None", "1") for trail in use.trails)
        return use.kind <= UseKind.DEFAULT and not is_absent

    def _arguments_that_serve(self, call: ast.Call) -> list[ast.expr]:
        positional = list(call.args)
        if is_call_of(call, "fit") and len(positional) == 3:  # Lightning's two loaders
            del positional[2 if self.purpose == "train" else 1]
        return [*positional, *(keyword.value for keyword in call.keywords if self.serves(keyword.arg or ""))]

    def _uses_of(self, numbers: Numbers, value: Value) -> Iterator[SizeUse]:
        if value.place is None or value.place.scope.in_model:
            return
        scope = value.place.scope
        if scope.function and scope not in self.scopes:
            self.scopes[scope] = numbers
            self.read_names(numbers, scope, scope.function.node)
        self.is_taken_once |= is_call_of(value.node, "next") and not value.place.turns
        if value.maker:
            yield from _field_uses(numbers, value)
        if site := site_of(self.record, value):
            is_users_call = isinstance(site.node, ast.Call) and isinstance(value, (Instance, Box))
            yield from self._uses_at(numbers, site, is_users_call=is_users_call)

    def _uses_at(self, numbers: Numbers, site: Site, *, is_users_call: bool = False) -> Iterator[SizeUse]:
        node = site.node
        if isinstance(node, ast.Call) and not is_users_call:
            yield from argument_uses(numbers, site, self.frames.get(node))
        if isinstance(node, ast.Subscript) and (rows := rows_taken(node)):
            yield from stride_uses(numbers, site.part(rows))
        yield from draw_uses(numbers, site)
        for inner in nodes_of(ast.expr, node):
            if inner is not node or is_users_call or isinstance(node, ast.Dict):
                yield from name_uses(numbers, site.part(inner))

    def _earlier(self, value: Value) -> Iterator[Value | None]:
        if isinstance(value, Const) or (value.is_model and isinstance(value, GraphLeaf)):
            return
        site = site_of(self.record, value)
        if site and isinstance(site.node, ast.Call) and isinstance(value, Computed):
            callee = site.node.func  # such as a pipeline that was made with a batch size
            parts = [callee.value if isinstance(callee, ast.Attribute) else callee]
            yield from (site.part(node).value(self.record) for node in (*parts, *self._arguments_that_serve(site.node)))
            return
        yield from (*reversed(value.inputs), *value.members)
        if isinstance(value, Instance) and not value.is_model:
            yield from (stored for step, stored in value.slots.items() if self.serves(str(step.key)))
        if site and isinstance(site.node, ast.Subscript):
            yield site.part(site.node.slice).value(self.record)

    def _results_of_methods(self, value: Value) -> Iterator[tuple[Value, Numbers]]:
        """What the methods of a data module, a sampler or a sequence of batches give."""
        if not isinstance(value, Instance):
            return
        numbers = Numbers(self.record, value)
        for name in dict.fromkeys(name for cls in lineage(value.cls) for name in cls.variables):
            if not _GIVES_BATCHES.search(name) or not self.serves(name):
                continue
            definitions = member.objects if (member := value.cls.find(name)) else ()
            methods = [method.function for method in definitions if isinstance(method, FunctionValue)]
            for scope in self.record.scopes.get(name, ()):
                if scope.function in methods and (scope.supposed or self_in(scope) is value):
                    self.scopes.setdefault(scope, numbers)
                    self.read_names(numbers, scope, scope.function.node if scope.function else [])
                    yield from ((result, numbers) for result in (*scope.results, scope.yielded) if result)


def _field_uses(numbers: Numbers, config: Value) -> Iterator[SizeUse]:
    """Such as `cfg.IMS_PER_BATCH = 16`, on a library's object."""
    for step, stored in config.slots.items():
        if says_batch(str(step.key)) and stored.place and (expression := stored_expression(stored)):
            assigned = Site(expression, stored.place)
            yield SizeUse(UseKind.NAME, assigned, numbers.trails(assigned), numbers, keyword=str(step.key))


def _is_of_another(value: Value, instance: Instance | None) -> bool:
    """The data flow has read the methods of `instance` on the latest object of its class, which may be another."""
    if instance is None:
        return False
    others = (cls.latest for cls in lineage(instance.cls) if cls.latest and cls.latest is not instance)
    return any(other is value or value in other.slots.values() for other in others)


def sites_in(record: Record, scope: Scope, code: Nodes) -> Iterator[Site]:
    """Each evaluation of an expression of that code, in one call of its function."""
    for node in nodes_of(ast.expr, code):
        yield from (Site(node, place) for place in record.values_at.get(node, ()) if place.scope is scope)
