"""Evaluates expressions to abstract values."""

from __future__ import annotations

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.machine import Machine, carried, records_in
from jupyter_gpumem.advisor.flow.values import Function, Method, Value, aliases, either, upstream
from jupyter_gpumem.advisor.source.syntax import COMPREHENSIONS, FunctionNode, has_yield, last_name, names_in, nodes_of
from jupyter_gpumem.model.paths import Step

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
Keywords = dict[str | None, Value]  # None stands for `**more`

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
}
_NEVER_NONE = ("box", "class", "function", "instance")
_LAST = Step(False, -1)
ANY_ATTRIBUTE = Step(True, "?")  # stands for one whose name is computed


class Expressions(Machine, ABC):
    steps = 0

    @abstractmethod
    def call(self, node: ast.Call) -> Value: ...

    @abstractmethod
    def run_function(
        self, function: Function, node: ast.AST, arguments: Sequence[Value], keywords: Keywords
    ) -> Value: ...

    @abstractmethod
    def default_item(self, mapping: Value) -> Value:
        """What a defaultdict makes for a new key."""

    def evaluate(self, node: ast.expr) -> Value:
        return self._noted(node, self._evaluate(node))

    def _noted(self, node: ast.expr, value: Value) -> Value:
        self.steps += 1
        self.record.values[node].append(value)
        self.record.values_at[node][self.place] = value
        return value

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Name():
                return self.look_up(node.id)
            case ast.Constant():
                value = constant(node.value)
                if type(node.value) is int:
                    self.record.numbers[value] = (node, self.place)
                return value
            case ast.Call():
                return self.call(node)
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value), node.attr, node)
            case ast.Subscript():
                return self.item(self.evaluate(node.value), self.key(node.slice), node)
            case ast.List() | ast.Tuple() | ast.Set():
                values = [self.evaluate(element) for element in node.elts]
                spread = any(isinstance(element, ast.Starred) for element in node.elts)
                return self.derive(node, values) if spread else self.box(node, values)
            case ast.Dict():
                return self._mapping(node)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node)
            case ast.IfExp():
                known = self.settled(node.test)
                if known is not None:
                    self.ruled_out.update(nodes_of(ast.Call, node.orelse if known else node.body))
                arms = [arm for arm, when in ((node.body, True), (node.orelse, False)) if known in (None, when)]
                return either(map(self.evaluate, arms))
            case ast.BoolOp():
                values = [self.evaluate(value) for value in node.values]
                self.use(either(values), node)
                deciding = isinstance(node.op, ast.Or)
                settled = next((value for value in values if truth(value) is deciding), None)
                open_ones = [value for value in values if truth(value) is None]
                return (
                    settled
                    if settled and not any(value.graph for value in values)
                    else either(open_ones or values[-1:])
                )
            case ast.Compare():
                return self._comparison(node)
            case ast.UnaryOp(op=ast.Not()):
                known = truth(operand := self.evaluate(node.operand))
                self.use(operand, node)
                return Value("data", cut=True) if known is None else constant(not known, operand)
            case ast.NamedExpr():
                self.assign(node.target, self.evaluate(node.value), node, node.value)
                return self.look_up(node.target.id)
            case ast.BinOp(left=ast.BinOp()):
                return self._chain(node)
            case ast.Lambda():
                return self.define(node)
            case ast.Await():
                self.note("awaits", node)
                return self.evaluate(node.value)
            case ast.Starred():
                return self.evaluate(node.value)
            case ast.Yield(value=ast.expr() as inner) | ast.YieldFrom(value=inner) if self.place.scope.yielded:
                value = self.evaluate(inner)
                self.place.scope.yielded.items.append(value if type(node) is ast.Yield else self.element(value, node))
                return Value("data")
        operands = [self.evaluate(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        for operand in operands:
            self.use(operand, node)
        return self.derive(node, operands, cut=isinstance(node, ast.JoinedStr))

    def settled(self, test: ast.expr) -> bool | None:
        """Whether a condition holds each time that it is reached in this way, if the source shows that."""
        known = truth(value := self.evaluate(test))
        self.use(value, test)
        return None if known is None or self.may_be_outdated(value) else known

    def _chain(self, node: ast.BinOp) -> Value:
        """`a + b + c` nests to the left, and a long formula deeper than the recursion limit."""
        chain = [node]
        while isinstance(left := chain[-1].left, ast.BinOp):
            chain.append(left)
        value = self.evaluate(left)
        for link in reversed(chain):
            operands = [value, self.evaluate(link.right)]
            self.use(either(operands), link)
            value = self.derive(link, operands)
            if link is not node:
                self._noted(link, value)
        return value

    def key(self, node: ast.expr) -> Step | None:
        if isinstance(node, ast.UnaryOp) and ast.unparse(node) == "-1":
            return _LAST
        return constant_key(self.evaluate(node))

    def attribute(self, owner: Value, name: str, node: ast.AST) -> Value:
        options: list[Value | None] = []
        if name == "grad" and owner.objects[0].op != "import":
            self.note("reads-grad", node, (*owner.objects, owner))
        elif name in vocabulary.GRAPH_ATTRIBUTES and not any(alias.op == "leaf" for alias in aliases(owner)):
            self.hand_on("grad-mode", node, [owner])
        for target in owner.objects:
            found = target.slots.get(Step(True, name))
            if found is None and target.op in ("instance", "class"):
                found = self._class_attribute(target, name, node)
            elif found is None and target.op == "import":
                file = self.record.files.get(target.detail)
                found = (file.variables.get(name) if file else None) or Value(
                    "import", detail=f"{target.detail}.{name}", is_unseen=name in ("modules", "__dict__")
                )
            if found is None and target.is_model:
                is_weight = name in vocabulary.WEIGHTS
                found = self.make("leaf", node, (target,), graph=is_weight, is_model=not is_weight)
                found.detail = Method(target, name)
            elif found is None and target.op == "instance":
                found = self.make("data", node, is_model=name in self.model_names)
                self.use(target, node)
            if found is None and target.op == "data":  # such as what `random.choice` gives
                options += filter(
                    None, (record.slots.get(Step(True, name)) for item in target.items for record in item.objects)
                )
            options += [found, *filter(None, [target.slots.get(ANY_ATTRIBUTE)])]
        if None in options:
            part = self.derive(node, [owner], cut=name in vocabulary.CUT_ATTRIBUTES)
            part.detail, part.maker = Method(owner, name), owner.objects[-1].maker
            options.append(part)
        return self._read_from(owner, either(filter(None, options)), node)

    def _read_from(self, record: Value, field: Value, node: ast.AST) -> Value:
        """A tensor that is read out of a stored record comes by way of that store, which a backward pass then uses."""
        if not field.graph or not all(target.op in ("data", "forward") for target in field.objects):
            return field
        ways = upstream([record, *record.objects[0].items], lambda value: value.op in ("store", "either"))
        stores = [way for way in ways if way.had_graph and not way.graph and not _binds_name(way.node)]
        return self.make("data", node, [field, *stores], graph=True) if stores else field

    def _class_attribute(self, target: Value, name: str, node: ast.AST) -> Value | None:
        found: Value | None = target.detail.find(name)
        if found is None or found.objects[0].op != "function":
            return found
        function = found.objects[0].detail
        if not function.decorators.isdisjoint(("property", "cached_property")):
            return self.run_function(function, node, [target], {})
        is_bound = "classmethod" in function.decorators or (
            target.op == "instance" and "staticmethod" not in function.decorators
        )
        if not is_bound:
            return found
        return self.make("function", node, (target,), detail=function, cut=True, carries=frozenset([function.node]))

    def item(self, container: Value, key: Step | None, node: ast.AST) -> Value:
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            self.use(container, node)
            part = self.derive(node, [container])
            part.is_model, part.items = all(target.is_model for target in container.objects), records_in([container])
            return part
        options = []
        for target in container.objects:
            if isinstance(target.detail, Value) and key not in target.slots and not target.items:
                self.put(target, key, self.default_item(target))
            if key is not None and key in target.slots:
                options.append(target.slots[key])
                if key is not _LAST and target.slots[key].objects[0].op == "const" and isinstance(key.key, str):
                    options += target.items  # one of them may have been stored under this key
            elif key == _LAST and target.op == "box":
                options += target.members[-1:]
            elif key is not None and target.op == "box":
                options += target.items
            elif target.op != "const":  # the None that a variable began as
                options.append(self.element(container, node))
        return self._read_from(container, either(options), node)

    def container(self, node: ast.expr) -> Value:
        """Evaluate what is about to be changed. A part that we did not see being made is added to its owner."""
        if not isinstance(node, (ast.Attribute, ast.Subscript)):
            return self.evaluate(node)
        owner = self.container(node.value)
        if isinstance(node, ast.Attribute) and node.attr in vocabulary.INDEXERS and owner.objects[0].op == "data":
            return owner
        step = Step(True, node.attr) if isinstance(node, ast.Attribute) else self.key(node.slice)
        for target in owner.objects:
            if target.op in ("import", "const", "class") or isinstance(target.detail, Value):
                continue
            if target.items or (step is None and target.members) or last_name(node) in vocabulary.SHARES:
                continue
            if step is None:
                target.items.append(self._part_of(target, node))
            elif step not in target.slots and not (target.op == "instance" and target.detail.find(step.key)):
                target.slots[step] = self._part_of(target, node)
        if isinstance(node, ast.Attribute):
            return self.attribute(owner, node.attr, node)
        return self.item(owner, step, node)

    def _part_of(self, whole: Value, node: ast.expr) -> Value:
        """It is as old as its owner, so that a write to it counts as one to the owner."""
        return Value("box", whole.place, node, part_of=whole)

    def assign(self, target: ast.expr, value: Value, node: ast.AST, expression: ast.expr | None) -> None:
        match target:
            case ast.Name():
                self.bind(target.id, self.stored(value, node, expression))
            case ast.Attribute():
                self._store_in(target.value, Step(True, target.attr), self.stored(value, node, expression))
            case ast.Subscript():
                self._store_in(target.value, self.key(target.slice), self.stored(value, node, expression))
            case ast.Starred():
                self.assign(target.value, value, node, None)
            case ast.Tuple() | ast.List():
                in_order = not any(isinstance(element, ast.Starred) for element in target.elts)
                written = expression.elts if isinstance(expression, ast.Tuple) else []
                for at, part in enumerate(target.elts):
                    found = self.item(value, Step(False, at) if in_order else None, target)
                    self.assign(part, found, node, written[at] if len(written) == len(target.elts) else None)

    def _store_in(self, owner: ast.expr, step: Step | None, store: Value) -> None:
        container = self.container(owner)
        special = ("__setattr__", step.key) if step and step.is_attribute else ("__setitem__",)
        found = (
            target.detail.find(name) for target in container.objects if target.op == "instance" for name in special
        )
        if code := carried(filter(None, found)):
            self.hand_on("callback", owner, [store], code)
        self.put(container, step, store)

    def define(self, node: FunctionNode) -> Value:
        signature = node.args
        pairs = [
            *zip([*signature.posonlyargs, *signature.args][::-1], signature.defaults[::-1], strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        defaults = {argument.arg: self.evaluate(default) for argument, default in pairs if default}
        decorators = frozenset(map(last_name, getattr(node, "decorator_list", ())))
        is_generator = isinstance(node.body, list) and any(map(has_yield, node.body))
        function = Function(node, self.place, self.place.scope, defaults, decorators, is_generator)
        self.record.functions.append(function)
        return self.make("function", node, detail=function, cut=True, carries=frozenset([node]))

    def _mapping(self, node: ast.Dict) -> Value:
        box = self.box(node)
        for key, expression in zip(node.keys, node.values, strict=True):
            value = self.evaluate(expression)
            if key is None:
                box.items.append(self.element(value, node))
            elif (step := self.key(key)) is None:
                box.items.append(value)
            else:
                box.slots[step] = value
        return box

    def _comprehension(self, node: Comprehension) -> Value:
        box, scope = self.box(node), self.place.scope
        self.record.collections.append(box)
        kept = node.value if isinstance(node, ast.DictComp) else node.elt
        if isinstance(node, ast.GeneratorExp):
            self.defer(box, node)
        if any(generator.is_async for generator in node.generators):
            self.note("awaits", node)
        names = names_in([generator.target for generator in node.generators])
        shadowed = {name: (scope.variables.get(name), list(scope.history.get(name, ()))) for name in names}
        first = self.evaluate(node.generators[0].iter)
        for turn in self.turns(node):
            for part in node.generators:
                iterable = first if part is node.generators[0] else self.evaluate(part.iter)
                self.assign(part.target, self.element(iterable, part.iter, turn), part, None)
                for condition in part.ifs:
                    self.settled(condition)
            if isinstance(node, ast.DictComp):
                self.evaluate(node.key)
            box.items.append(self.stored(self.evaluate(kept), node, kept))
        for name, (value, history) in shadowed.items():
            scope.history[name] = history
            scope.variables.pop(name, None)
            if value is not None:
                scope.variables[name] = value
        return box

    def defer(self, box: Value, code: ast.AST) -> None:
        """The analysis goes through a generator at once, but its code runs wherever the items are taken."""
        self.record.entered.add(code)
        box.carries = frozenset([code])

    def _comparison(self, node: ast.Compare) -> Value:
        sides = [self.evaluate(side) for side in (node.left, *node.comparators)]
        if not isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            self.use(either(sides), node)
        compare = _COMPARISONS.get(type(node.ops[0]))
        if compare and len(sides) == 2 and all(len(side.objects) == 1 for side in sides):
            left, right = (side.objects[0] for side in sides)
            if _is_flag(right) and (left.op == "const" or left.op in _NEVER_NONE):
                return constant(compare(left.detail, right.detail), *sides)
        return self.derive(node, sides, cut=True)


def constant(value: object, *inputs: Value) -> Value:
    return Value("const", inputs=inputs, detail=value, cut=True)


def truth(value: Value) -> bool | None:
    """Whether a condition holds, if the source settles it: `run(loader, train=False)`."""
    answers = {bool(option.detail) if _is_flag(option) else None for option in value.objects}
    return answers.pop() if len(answers) == 1 else None


def constant_key(value: Value) -> Step | None:
    only = value.objects[0]
    is_constant = len(value.objects) == 1 and only.op == "const" and type(only.detail) in (str, int)
    return Step(False, only.detail) if is_constant else None


def _is_flag(value: Value) -> bool:
    """A counter is a constant only in the first of the turns that we take, so numbers settle nothing."""
    return value.op == "const" and type(value.detail) not in (int, float)


def _binds_name(node: ast.AST | None) -> bool:
    if isinstance(node, ast.Assign):
        return not any(nodes_of(ast.Subscript, target) for target in node.targets)
    return not isinstance(node, (ast.Call, ast.AugAssign, *COMPREHENSIONS))
