"""Reads and writes the attributes and items of abstract values."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeGuard

from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.machine import Machine, carried, records_in
from jupyter_gpumem.advisor.flow.values import (
    REFERENCES,
    Box,
    ClassValue,
    Computed,
    Const,
    Data,
    Function,
    FunctionValue,
    GraphLeaf,
    Imported,
    Instance,
    Keywords,
    Method,
    Value,
    aliases,
    constant_key,
    either,
    upstream,
)
from jupyter_gpumem.advisor.source.syntax import COMPREHENSIONS, last_name, nodes_of
from jupyter_gpumem.model.paths import Step

ANY_ATTRIBUTE = Step(is_attribute=True, key="?")  # stands for one whose name is computed

_LAST = Step(is_attribute=False, key=-1)


class Access(Machine, ABC):
    @abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def run_function(
        self, function: Function, node: ast.AST, arguments: Sequence[Value], keywords: Keywords
    ) -> Value: ...

    @abstractmethod
    def default_item(self, mapping: Box) -> Value:
        """What a defaultdict makes for a new key."""

    def key(self, node: ast.expr) -> Step | None:
        if isinstance(node, ast.UnaryOp) and ast.unparse(node) == "-1":
            return _LAST
        return constant_key(self.evaluate(node))

    def attribute(self, owner: Value, name: str, node: ast.AST) -> Value:
        if name == "grad" and not isinstance(owner.objects[0], Imported):
            self.note("reads-grad", node, (*owner.objects, owner))
        elif name in vocabulary.GRAPH_ATTRIBUTES and not any(isinstance(alias, GraphLeaf) for alias in aliases(owner)):
            self.hand_on("grad-mode", node, [owner])
        options: list[Value] = []
        is_known = True
        for target in owner.objects:
            if field := self._known_attribute(target, name, node):
                options.append(field)
            else:
                is_known = False
                if isinstance(target, Data):  # such as what `random.choice` gives
                    options += _attribute_of_items(target, name)
            if computed := target.slots.get(ANY_ATTRIBUTE):
                options.append(computed)
        if not is_known:
            part = self.derive(node, [owner], cut=name in vocabulary.CUT_ATTRIBUTES)
            part.method, part.maker = Method(owner, name), owner.objects[-1].maker
            options.append(part)
        return self._read_from(owner, either(options), node)

    def _known_attribute(self, target: Value, name: str, node: ast.AST) -> Value | None:
        if field := target.slots.get(Step(is_attribute=True, key=name)):
            return field
        if isinstance(target, (Instance, ClassValue)) and (inherited := self._class_attribute(target, name, node)):
            return inherited
        if isinstance(target, Imported):
            return self._module_attribute(target.dotted, name)
        if target.is_model:
            is_weight = name in vocabulary.WEIGHTS
            return self.make(
                GraphLeaf, node, (target,), graph=is_weight, is_model=not is_weight, method=Method(target, name)
            )
        if isinstance(target, Instance):
            unseen = self.make(Data, node, is_model=name in self.model_names)
            self.use(target, node)
            return unseen
        return None

    def _module_attribute(self, module: str, name: str) -> Value:
        file = self.record.files.get(module)
        if file and name in file.variables:
            return file.variables[name]
        return Imported(dotted=f"{module}.{name}", is_unseen=name in ("modules", "__dict__"))

    def _class_attribute(self, target: Instance | ClassValue, name: str, node: ast.AST) -> Value | None:
        """A property is run, and a method is bound to its object."""
        member = target.cls.find(name)
        if member is None or not isinstance(member.objects[0], FunctionValue):
            return member
        function = member.objects[0].function
        if not function.decorators.isdisjoint(("property", "cached_property")):
            return self.run_function(function, node, [target], {})
        is_instance_method = isinstance(target, Instance) and "staticmethod" not in function.decorators
        if not is_instance_method and "classmethod" not in function.decorators:
            return member
        return self.make(
            FunctionValue, node, (target,), function=function, cut=True, carries=frozenset([function.node])
        )

    def _read_from(self, record: Value, field: Value, node: ast.AST) -> Value:
        """A tensor that is read out of a stored record comes by way of that store, which a backward pass then uses."""
        if not field.graph or not all(isinstance(target, Computed) for target in field.objects):
            return field
        ways = upstream([record, *record.objects[0].items], lambda value: isinstance(value, REFERENCES))
        stores = [way for way in ways if way.had_graph and not way.graph and not _binds_name(way.node)]
        return self.make(Data, node, [field, *stores], graph=True) if stores else field

    def item(self, container: Value, key: Step | None, node: ast.AST) -> Value:
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            return self._slice(container, node)
        options = []
        for target in container.objects:
            if _is_defaultdict(target) and key not in target.slots and not target.items:
                self.put(target, key, self.default_item(target))
            if key is not None and key in target.slots:
                options.append(target.slots[key])
                if isinstance(key.key, str) and isinstance(target.slots[key].objects[0], Const):
                    options += target.items  # one of them may have been stored under this key
            elif key is not None and isinstance(target, Box):
                options += target.members[-1:] if key == _LAST else target.items
            elif not isinstance(target, Const):  # the None that a variable began as
                options.append(self.element(container, node))
        return self._read_from(container, either(options), node)

    def _slice(self, container: Value, node: ast.Subscript) -> Value:
        self.use(container, node)
        part = self.derive(node, [container])
        part.is_model = all(target.is_model for target in container.objects)
        part.items = records_in([container])
        return part

    def container(self, node: ast.expr) -> Value:
        """Evaluate what is about to be changed. A part that we did not see being made is added to its owner."""
        if not isinstance(node, (ast.Attribute, ast.Subscript)):
            return self.evaluate(node)
        owner = self.container(node.value)
        if isinstance(node, ast.Attribute) and node.attr in vocabulary.INDEXERS and isinstance(owner.objects[0], Data):
            return owner
        step = Step(is_attribute=True, key=node.attr) if isinstance(node, ast.Attribute) else self.key(node.slice)
        for target in owner.objects:
            _add_missing_part(target, step, node)
        if isinstance(node, ast.Attribute):
            return self.attribute(owner, node.attr, node)
        return self.item(owner, step, node)

    def assign(self, target: ast.expr, value: Value, node: ast.AST, expression: ast.expr | None) -> None:
        match target:
            case ast.Name():
                self.bind(target.id, self.stored(value, node, expression))
            case ast.Attribute():
                self._store_in(
                    target.value, Step(is_attribute=True, key=target.attr), self.stored(value, node, expression)
                )
            case ast.Subscript():
                self._store_in(target.value, self.key(target.slice), self.stored(value, node, expression))
            case ast.Starred():
                self.assign(target.value, value, node, None)
            case ast.Tuple() | ast.List():
                self._unpack(target, value, node, expression)

    def _unpack(self, target: ast.Tuple | ast.List, value: Value, node: ast.AST, expression: ast.expr | None) -> None:
        is_in_order = not any(isinstance(element, ast.Starred) for element in target.elts)
        written = expression.elts if isinstance(expression, ast.Tuple) else []
        is_written_out = len(written) == len(target.elts)
        for index, part in enumerate(target.elts):
            item = self.item(value, Step(is_attribute=False, key=index) if is_in_order else None, target)
            self.assign(part, item, node, written[index] if is_written_out else None)

    def _store_in(self, owner: ast.expr, step: Step | None, store: Value) -> None:
        container = self.container(owner)
        # A property's setter has the name of its attribute.
        setter_names = ("__setattr__", step.key) if step and step.is_attribute else ("__setitem__",)
        classes = (target.cls for target in container.objects if isinstance(target, Instance))
        setters = (cls.find(str(name)) for cls in classes for name in setter_names)
        if code := carried(filter(None, setters)):
            self.hand_on("callback", owner, [store], code)
        self.put(container, step, store)


def _attribute_of_items(container: Value, name: str) -> list[Value]:
    step = Step(is_attribute=True, key=name)
    records = (record for item in container.items for record in item.objects)
    return [record.slots[step] for record in records if step in record.slots]


def _is_defaultdict(value: Value) -> TypeGuard[Box]:
    return isinstance(value, Box) and value.factory is not None


def _add_missing_part(owner: Value, step: Step | None, node: ast.expr) -> None:
    if isinstance(owner, (Imported, Const, ClassValue)) or _is_defaultdict(owner):
        return
    if owner.items or (step is None and owner.members) or last_name(node) in vocabulary.SHARES:
        return
    if step is None:
        owner.items.append(_new_part(owner, node))
    elif step not in owner.slots and not (isinstance(owner, Instance) and owner.cls.find(str(step.key))):
        owner.slots[step] = _new_part(owner, node)


def _new_part(owner: Value, node: ast.expr) -> Value:
    """The part is as old as its owner, so that a write to it counts as one to the owner."""
    return Box(place=owner.place, node=node, part_of=owner)


def _binds_name(node: ast.AST | None) -> bool:
    if isinstance(node, ast.Assign):
        return not any(nodes_of(ast.Subscript, target) for target in node.targets)
    return not isinstance(node, (ast.Call, ast.AugAssign, *COMPREHENSIONS))
