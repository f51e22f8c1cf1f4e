"""Runs each kind of statement on abstract values."""

from __future__ import annotations

import ast
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from itertools import count
from typing import cast

from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.calls import Calls
from jupyter_gpumem.advisor.flow.values import (
    Box,
    Class,
    ClassValue,
    Imported,
    Instance,
    Place,
    Scope,
    Value,
    constant,
    either,
    is_yielded,
    truth,
)
from jupyter_gpumem.advisor.source.syntax import last_name, own_calls
from jupyter_gpumem.model.evidence import Code

MOST_STEPS = 80_000  # a step is the evaluation of one expression

_MODEL_BASES = ("Module", "Model", "Sequential")


class Statements(Calls):
    def __init__(self, model_names: frozenset[str]) -> None:
        super().__init__(model_names)
        self.moments = count(1)
        self._missed: dict[ast.stmt, list[ast.Call]] = {}

    @abstractmethod
    def read_file(self, module: str) -> Scope | None:
        """The variables of a module, if it is one of the user's."""

    def run_block(self, block: list[ast.stmt], code: Code, outer: Place | None) -> bool:
        """True if it always ends early, by `return`, `break` and the like."""
        start = self.place
        try:
            for statement in block:
                moment = next(self.moments)
                self.place = Place(
                    code=code,
                    stmt=statement,
                    block=block,
                    outer=outer,
                    scope=start.scope,
                    turns=start.turns,
                    no_grad=start.no_grad,
                    moment=moment,
                )
                if self.run_statement(statement):
                    return True
            return False
        finally:
            self.place = start

    def _run_inner(self, block: list[ast.stmt]) -> bool:
        return self.run_block(block, self.place.code, self.place)

    def run_statement(self, node: ast.stmt) -> bool:
        """True if it always ends its block. A call in it that nothing has evaluated is noted as not followed."""
        self.record.places[node] = self.place
        if self.steps > MOST_STEPS:
            self.record.complete = False
        has_ended = self._run_by_kind(node)
        if node not in self._missed:
            calls = (call for call in own_calls(node) if call not in self.ruled_out)
            self._missed[node] = [call for call in calls if not self.record.values.get(call)]
        for call in self._missed[node]:
            self.note("unknown", call)
        return has_ended

    def _run_by_kind(self, node: ast.stmt) -> bool:
        match node:
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.If():
                return self._if(node)
            case ast.With() | ast.AsyncWith():
                return self._with(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.bind(node.name, self.decorate(self.define(node), node.decorator_list))
            case ast.ClassDef():
                self._class(node)
            case ast.Return():
                self._return(node)
                return True
            case ast.Break() | ast.Continue():
                return True
            case ast.Match():
                self._match(node)
            case _ if hasattr(node, "handlers"):  # `try`, also with `except*`
                self._try(cast(ast.Try, node))
            case _:
                self._run_simple(node)
        return False

    def _run_simple(self, node: ast.stmt) -> None:
        """A statement that has no block, and that does not end the one that it is in."""
        match node:
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assign():
                self._assignment(node)
            case ast.AnnAssign(value=ast.expr() as expression):
                self.assign(node.target, self.evaluate(expression), node, expression)
            case ast.AugAssign():
                self._augment(node)
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.Assert() | ast.Raise():
                self._raise(node)
            case ast.Global() | ast.Nonlocal():
                self._declare(node)
            case ast.Delete():
                self._delete(node)
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                self.note("unknown", node)

    def _assignment(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            if isinstance(target, ast.Attribute) and target.attr == "requires_grad" and truth(value):
                self.ask_for_gradients(self.evaluate(target.value), node)
            else:
                self.assign(target, value, node, node.value)

    def _augment(self, node: ast.AugAssign) -> None:
        old, added = self.evaluate(node.target), self.evaluate(node.value)
        if all(isinstance(target, Box) for target in (*old.objects, *added.objects)):
            self.put(old, None, self.stored(self.element(added, node), node, node.value))
        elif methods := [
            target for target in old.objects if isinstance(target, Instance) and target.cls.find(_in_place(node))
        ]:
            call = ast.copy_location(ast.Call(node.target, [node.value], []), node)
            self.assign(node.target, self.call_method(either(methods), _in_place(node), call, [added], {}), node, None)
        else:
            self.use(old, node)
            self.change(old, node)
            if added.graph and isinstance(old.node, ast.For):  # a loop's tensor changes in place, in its collection
                self.put(old, None, self.stored(added, node, node.value))
            self.assign(node.target, self.derive(node, [old, added]), node, node.value)

    def _return(self, node: ast.Return) -> None:
        self.place.scope.results.append(self.evaluate(node.value) if node.value else constant(None))

    def _raise(self, node: ast.Assert | ast.Raise) -> None:
        """The error may be caught, so what follows may still run."""
        for part in ast.iter_child_nodes(node):
            self.settled(cast(ast.expr, part))

    def _try(self, node: ast.Try) -> None:
        self._run_inner(node.body)
        blocks = [node.orelse, *(handler.body for handler in node.handlers)]
        self.branch(*(partial(self._run_inner, block) for block in blocks))
        self._run_inner(node.finalbody)

    def _match(self, node: ast.Match) -> None:
        subject = self.evaluate(node.subject)
        self.branch(lambda: None, *(partial(self._case, case, subject) for case in node.cases))

    def _case(self, case: ast.match_case, subject: Value) -> None:
        for name in filter(None, (getattr(pattern, "name", None) for pattern in ast.walk(case.pattern))):
            self.bind(name, self.stored(self.derive(case.pattern, [subject]), self.place.stmt, None))
        if case.guard is not None:
            self.evaluate(case.guard)
        self._run_inner(case.body)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        iterable = None if isinstance(node, ast.While) else self.evaluate(node.iter)
        if isinstance(node, ast.AsyncFor):
            self.note("awaits", node)
        for turn in self.turns(node):
            if isinstance(node, ast.While):
                self.settled(node.test)
            elif iterable is not None:
                self.assign(node.target, self.element(iterable, node.iter, turn), node, None)
            self._run_inner(node.body)
        self._run_inner(node.orelse)

    def _if(self, node: ast.If) -> bool:
        holds = bool(node.test.value) if isinstance(node.test, ast.Constant) else self.settled(node.test)
        if holds is not None:
            return self._run_inner(node.body if holds else node.orelse)
        self.branch(partial(self._run_inner, node.body), partial(self._run_inner, node.orelse))
        return False

    def _with(self, node: ast.With | ast.AsyncWith) -> bool:
        start, exits = self.place, []
        if isinstance(node, ast.AsyncWith):
            self.note("awaits", node)
        for item in node.items:
            expression = item.context_expr
            manager = self.evaluate(expression)
            self._switch_grad_mode(expression)
            if all(isinstance(target, Instance) and target.cls.find("__exit__") for target in manager.objects):
                call = ast.copy_location(ast.Call(expression, [], []), expression)
                exits.append(partial(self.call_method, manager, "__exit__", call, [], {}))
                entered = self.call_method(manager, "__enter__", call, [], {})
            else:
                entered = self._enter_other_manager(manager, expression)
            if item.optional_vars is not None:
                self.assign(item.optional_vars, entered, node, None)
        has_ended = self._run_inner(node.body)
        self.place = start
        for leave in reversed(exits):
            leave()
        return has_ended

    def _switch_grad_mode(self, manager: ast.expr) -> None:
        name = last_name(manager)
        switch = next(iter(getattr(manager, "args", ())), None)
        is_on = truth(self.record.values[switch][-1]) if switch else True
        if name in vocabulary.NO_GRAD and is_on:
            self.place = replace(self.place, no_grad=True)
        elif name in ("enable_grad", "set_grad_enabled") and is_on is not None:
            self.place = replace(self.place, no_grad=not is_on)

    def _enter_other_manager(self, manager: Value, expression: ast.expr) -> Value:
        """What `as` binds, for a manager whose `__exit__` is not the user's."""
        if all(map(is_yielded, manager.objects)):
            return self.element(manager, expression)
        if any(target.is_unseen for target in manager.objects):
            self.note("unknown", expression)
        else:
            self.use(manager, expression)
        return manager

    def _class(self, node: ast.ClassDef) -> None:
        written = [base for expression in node.bases for base in self.evaluate(expression).objects]
        bases = [base.cls for base in written if isinstance(base, ClassValue)]
        is_model = any(map(_is_model_base, written))
        start, body, known = self.place, Scope(outer=self.place.scope), len(self.record.functions)
        self.place = replace(start, scope=body)
        self.run_block(node.body, start.code, start)
        self.place = start
        cls = Class(node, body.variables, bases, is_model)
        for function in self.record.functions[known:]:
            if function.scope is body:
                function.owner, function.scope = cls, start.scope  # methods do not see the class's names
        self.record.classes.append(cls)
        for decorator in node.decorator_list:
            self.use(self.evaluate(decorator), decorator)
        self.bind(node.name, self.make(ClassValue, node, cls=cls, cut=True))

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                self.read_file(alias.name)
                dotted = alias.name if alias.asname else alias.name.partition(".")[0]
                self.bind(alias.asname or dotted, self.make(Imported, node, dotted=dotted))
                continue
            dotted = f"{node.module}.{alias.name}"
            file = self.read_file(node.module or "")
            self.read_file(dotted)
            if alias.name == "*":
                self.place.scope.variables.update(file.variables if file else {})
            else:
                imported = file.variables.get(alias.name) if file else None
                self.bind(alias.asname or alias.name, imported or self.make(Imported, node, dotted=dotted))

    def _declare(self, node: ast.Global | ast.Nonlocal) -> None:
        scope = self.place.scope
        for name in node.names:
            home = scope.top if isinstance(node, ast.Global) else scope.outer
            while home is not None and home.outer is not None and name not in home.variables:
                home = home.outer
            if home is not None:
                scope.foreign[name] = home

    def _delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            for deleted in target.elts if isinstance(target, ast.Tuple) else (target,):
                if isinstance(deleted, ast.Name):
                    self._unbind(deleted.id)
                elif isinstance(deleted, ast.Attribute) and deleted.attr == "grad":
                    self.note("clears-grad", node)
                elif isinstance(deleted, (ast.Attribute, ast.Subscript)):
                    self.change(self.evaluate(deleted.value), node)

    def _unbind(self, name: str) -> None:
        scope = self.place.scope
        home = scope if scope.supposed else scope.home_of(name)  # a function that nothing has called deleted nothing
        value = home.variables.pop(name, None)
        if value is not None and home is self.record.notebook:
            self.record.deletions.append((name, self.place, value))


def _in_place(node: ast.AugAssign) -> str:
    """`__iadd__` for `+=`."""
    return f"__i{type(node.op).__name__.lower()}__"


def _is_model_base(base: Value) -> bool:
    if isinstance(base, ClassValue):
        return base.cls.is_model
    return isinstance(base, Imported) and (base.dotted.endswith(_MODEL_BASES) or vocabulary.makes_layer(base.dotted))
