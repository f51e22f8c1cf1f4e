"""Evaluates expressions to abstract values."""

from __future__ import annotations

import ast
import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from jupyter_gpumem.advisor.flow.access import Access
from jupyter_gpumem.advisor.flow.values import (
    ClassValue,
    Const,
    Data,
    Function,
    FunctionValue,
    Instance,
    Value,
    constant,
    either,
    is_flag,
    truth,
)
from jupyter_gpumem.advisor.source.syntax import FunctionNode, has_yield, last_name, names_in, nodes_of

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
}
# Not `Box`, which also stands in for an unknown attribute that some branch has filled.
_NEVER_NONE = (ClassValue, FunctionValue, Instance)


class Expressions(Access):
    steps = 0

    @abstractmethod
    def call(self, node: ast.Call) -> Value: ...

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
                return self._constant(node)
            case ast.Call():
                return self.call(node)
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value), node.attr, node)
            case ast.Subscript():
                return self.item(self.evaluate(node.value), self.key(node.slice), node)
            case ast.List() | ast.Tuple() | ast.Set():
                return self._sequence(node)
            case ast.Dict():
                return self._mapping(node)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node)
            case ast.Lambda():
                return self.define(node)
            case ast.Starred():
                return self.evaluate(node.value)
        return self._operator(node)

    def _operator(self, node: ast.expr) -> Value:
        match node:
            case ast.IfExp():
                return either(map(self.evaluate, self._possible_arms(node)))
            case ast.BoolOp():
                return self._and_or(node)
            case ast.Compare():
                return self._comparison(node)
            case ast.UnaryOp(op=ast.Not()):
                return self._negation(node)
            case ast.NamedExpr():
                self.assign(node.target, self.evaluate(node.value), node, node.value)
                return self.look_up(node.target.id)
            case ast.BinOp(left=ast.BinOp()):
                return self._chain(node)
            case ast.Await():
                self.note("awaits", node)
                return self.evaluate(node.value)
            case ast.Yield(value=ast.expr() as inner) | ast.YieldFrom(value=inner) if self.place.scope.yielded:
                return self._yield(node, inner, self.place.scope.yielded)
        return self._operation(node)

    def _constant(self, node: ast.Constant) -> Value:
        value = constant(node.value)
        if type(node.value) is int:
            self.record.numbers[value] = (node, self.place)
        return value

    def _sequence(self, node: ast.List | ast.Tuple | ast.Set) -> Value:
        values = [self.evaluate(element) for element in node.elts]
        is_spread = any(isinstance(element, ast.Starred) for element in node.elts)
        return self.derive(node, values) if is_spread else self.box(node, values)

    def _possible_arms(self, node: ast.IfExp) -> list[ast.expr]:
        holds = self.settled(node.test)
        if holds is None:
            return [node.body, node.orelse]
        taken, left_out = (node.body, node.orelse) if holds else (node.orelse, node.body)
        self.ruled_out.update(nodes_of(ast.Call, left_out))
        return [taken]

    def _and_or(self, node: ast.BoolOp) -> Value:
        operands = [self.evaluate(operand) for operand in node.values]
        self.use(either(operands), node)
        stops_at = isinstance(node.op, ast.Or)  # `or` stops at a true operand, and `and` at a false one
        deciding = next((operand for operand in operands if truth(operand) is stops_at), None)
        if deciding and not any(operand.graph for operand in operands):
            return deciding
        unsettled = [operand for operand in operands if truth(operand) is None]
        return either(unsettled or operands[-1:])

    def _negation(self, node: ast.UnaryOp) -> Value:
        operand = self.evaluate(node.operand)
        holds = truth(operand)
        self.use(operand, node)
        return Data(cut=True) if holds is None else constant(not holds, operand)

    def _yield(self, node: ast.expr, given: ast.expr, yielded: Value) -> Value:
        value = self.evaluate(given)
        yielded.items.append(value if isinstance(node, ast.Yield) else self.element(value, node))
        return Data()

    def _operation(self, node: ast.expr) -> Value:
        """Any other expression is taken to be computed from its parts."""
        operands = [self.evaluate(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        for operand in operands:
            self.use(operand, node)
        return self.derive(node, operands, cut=isinstance(node, ast.JoinedStr))

    def settled(self, test: ast.expr) -> bool | None:
        """Whether a condition holds each time that it is reached in this way, if the source shows that."""
        value = self.evaluate(test)
        holds = truth(value)
        self.use(value, test)
        return None if holds is None or self.may_be_outdated(value) else holds

    def _chain(self, node: ast.BinOp) -> Value:
        """`a + b + c` nests to the left. A loop takes it apart, since a long formula would pass the recursion limit."""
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

    def define(self, node: FunctionNode) -> FunctionValue:
        signature = node.args
        pairs = [
            *zip([*signature.posonlyargs, *signature.args][::-1], signature.defaults[::-1], strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        defaults = {argument.arg: self.evaluate(default) for argument, default in pairs if default}
        decorators = frozenset(map(last_name, getattr(node, "decorator_list", ())))
        is_generator = isinstance(node.body, list) and any(map(has_yield, node.body))
        function = Function(
            node=node,
            place=self.place,
            scope=self.place.scope,
            defaults=defaults,
            decorators=decorators,
            is_generator=is_generator,
        )
        self.record.functions.append(function)
        return self.make(FunctionValue, node, function=function, cut=True, carries=frozenset([node]))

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
            if is_flag(right) and isinstance(left, Const):
                return constant(compare(left.literal, right.literal), *sides)
            if is_flag(right) and isinstance(left, _NEVER_NONE):  # such an object is equal to no constant
                return constant(compare(left, right.literal), *sides)
        return self.derive(node, sides, cut=True)
