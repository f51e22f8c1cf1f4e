"""Goes through the notebook's statements in order, on abstract values, to learn what flows where.

It covers whole cells, so for a cell that is still running it also knows the code that is yet to come.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import cast

from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.calls import Calls
from jupyter_gpumem.advisor.flow.expressions import constant, truth
from jupyter_gpumem.advisor.flow.machine import Record
from jupyter_gpumem.advisor.flow.values import Backward, Class, Function, Place, Scope, Value, either, freeze
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import last_name, nodes_of, own_calls
from jupyter_gpumem.model.evidence import Code

FindFile = Callable[[str], Code | None]  # the source of a module, if it is one of the user's

_MOST_STEPS = 80_000
_STEPS_FOR_EARLIER_CELLS = 40_000
_CELLS_READ_WHOLE = 150  # of older cells, only imports and definitions are read
_MODEL_BASES = ("Module", "Model", "Sequential")
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def analyse(cells: Sequence[Code], find_file: FindFile, model_names: frozenset[str]) -> Record:
    """Read as many of the latest cells whole as the budget allows."""
    whole = _CELLS_READ_WHOLE
    while True:
        interpreter = Interpreter(find_file, model_names)
        if interpreter.run(cells, whole):
            return interpreter.record
        whole = max(1, min(whole, len(cells)) // 4)


class Interpreter(Calls):
    def __init__(self, find_file: FindFile, model_names: frozenset[str]) -> None:
        super().__init__(model_names)
        self._find_file = find_file
        self._moments = count(1)
        self._missed: dict[ast.stmt, list[ast.Call]] = {}

    def run(self, cells: Sequence[Code], whole: int) -> bool:
        """False if the earlier cells leave too little budget for the last."""
        defining = {code.text: code for code in cells[:-whole]}.values()
        self.record.skipped_cells = bool(defining)
        for code in sorted(defining, key=lambda cell: cell.execution_count or 0):
            if any(word in code.text for word in ("def ", "class ", "import ")):
                self._run_top(code, self.record.notebook, only=_DEFINITIONS)
        for code in cells[-whole:]:
            if self.steps > _STEPS_FOR_EARLIER_CELLS and whole > 1:
                return False
            self.reads = self.record.reads[code] = {}
            self._run_top(code, self.record.notebook, is_past=code is not cells[-1])
        self.reads = {}
        self._suppose_calls(self.record.functions)
        return True

    def _run_top(
        self, code: Code, scope: Scope, only: tuple[type[ast.stmt], ...] = (ast.stmt,), is_past: bool = False
    ) -> None:
        if (parsed := parse(code.text)) is None:
            self._run_unread(code, scope)
            return
        body = [statement for statement in parsed.tree.body if isinstance(statement, only)]
        ran = [statement for statement in body if code.stopped_at is None or statement.lineno <= code.stopped_at]
        for statement in ran:
            run = partial(self._run_contained, Place(code, statement, parsed.tree.body, None, scope))
            if is_past and code.stopped_at is not None and statement is ran[-1]:
                self.branch(run, lambda: None)  # any part of it may not have run
            else:
                run()
        if len(ran) < len(body):
            # The rest shows what the code was about to do, such as a backward pass. But it has bound no variable.
            variables, history = dict(scope.variables), {name: list(stores) for name, stores in scope.history.items()}
            deletions = len(self.record.deletions)
            for statement in body[len(ran) :]:
                self._run_contained(Place(code, statement, parsed.tree.body, None, scope))
            scope.variables, scope.history = variables, history
            del self.record.deletions[deletions:]

    def _run_unread(self, code: Code, scope: Scope) -> None:
        """A cell that is not Python, such as one under `%%bash` or `%%timeit`. One with a syntax error did not run."""
        if code.stopped_at != 0:
            whole = ast.Pass(lineno=1, col_offset=0)
            self.place = Place(code, whole, [whole], None, scope, moment=next(self._moments))
            magics = re.findall(r"(?m)^\s*%%(?!gpumem\b)(\w+)", code.text)
            self.run_magic(magics[0] if magics else "", whole)

    def _run_contained(self, place: Place) -> None:
        """A statement that is nested too deeply to follow may do anything, unless it calls nothing."""
        self.place, place.moment = place, next(self._moments)
        try:
            self._run(place.stmt)
        except RecursionError:
            self.place, names = place, nodes_of(ast.Name, place.stmt)
            read = [self.look_up(name.id) for name in names if isinstance(name.ctx, ast.Load)]
            self.hand_on("unknown" if nodes_of(ast.Call, place.stmt) else "returns", place.stmt, read)
            for name in (name for name in names if isinstance(name.ctx, ast.Store)):
                self.assign(name, self.derive(place.stmt, read), place.stmt, None)

    def _suppose_calls(self, functions: Sequence[Function]) -> None:
        """A function that the source never calls is a hook, a callback or a training step: a library's loop runs it."""
        latest = {
            function.node
            if isinstance(function.node, ast.Lambda)
            else (function.place.code.file, function.owner and function.owner.node.name, function.name): function
            for function in functions
        }
        # Last first: a function mostly comes after those that it calls, which are then entered with real arguments.
        for function in reversed(latest.values()):
            is_handed = function.node in self.record.handed and not function.owner and not function.is_generator
            if (
                (function.node in self.record.entered and not is_handed)
                or function.name == "__init__"
                or self.steps > _MOST_STEPS * 0.8
            ):
                continue
            owner, arguments, known = function.owner, [], len(self.record.functions)
            if owner and "staticmethod" not in function.decorators:
                owner.latest = owner.latest or Value("instance", function.place, detail=owner, is_model=owner.is_model)
                arguments = [owner.latest]
            self.place = replace(function.place, scope=Scope(function.scope, supposed=True), turns=(), no_grad=False)
            self.place.moment = next(self._moments)
            for _ in self.turns(function.node):
                result = self.run_function(function, function.node, arguments, {})
                if function.name in vocabulary.TRAINED_ON:
                    self.record.backwards.append(Backward(self.place, function.node, (freeze(result),), supposed=True))
                else:
                    self.hand_on("returns", function.node, [result])
            inner = self.record.functions[known:]  # such as a thread's target, defined inside a test
            self._suppose_calls(
                [nested for nested in inner if not isinstance(nested.node, ast.Lambda) and nested.owner is None]
            )

    def run_block(self, block: list[ast.stmt], code: Code, outer: Place | None) -> bool:
        """True if it always ends early, by `return`, `break` and the like."""
        start = self.place
        try:
            for statement in block:
                moment = next(self._moments)
                self.place = Place(code, statement, block, outer, start.scope, start.turns, start.no_grad, moment)
                if self._run(statement):
                    return True
            return False
        finally:
            self.place = start

    def _run_inner(self, block: list[ast.stmt]) -> bool:
        return self.run_block(block, self.place.code, self.place)

    def _run(self, node: ast.stmt) -> bool:
        """A call that no case below has evaluated is code that was not followed."""
        self.record.places[node] = self.place
        has_ended = self._run_by_kind(node)
        if node not in self._missed:
            calls = (call for call in own_calls(node) if call not in self.ruled_out)
            self._missed[node] = [call for call in calls if not self.record.values.get(call)]
        for call in self._missed[node]:
            self.note("unknown", call)
        return has_ended

    def _run_by_kind(self, node: ast.stmt) -> bool:
        if self.steps > _MOST_STEPS:
            self.record.complete = False
        match node:
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    if isinstance(target, ast.Attribute) and target.attr == "requires_grad" and truth(value):
                        self.ask_for_gradients(self.evaluate(target.value), node)
                    else:
                        self.assign(target, value, node, node.value)
            case ast.AnnAssign(value=ast.expr() as expression):
                self.assign(node.target, self.evaluate(expression), node, expression)
            case ast.AugAssign():
                self._augment(node)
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
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.Return():
                self.place.scope.results.append(self.evaluate(node.value) if node.value else constant(None))
                return True
            case ast.Break() | ast.Continue():
                return True
            case ast.Assert() | ast.Raise():  # an error may be caught, so what follows may still run
                for part in ast.iter_child_nodes(node):
                    self.settled(cast(ast.expr, part))
            case ast.Global() | ast.Nonlocal():
                self._declare(node)
            case ast.Delete():
                self._delete(node)
            case ast.Match():
                subject = self.evaluate(node.subject)
                self.branch(lambda: None, *(partial(self._case, case, subject) for case in node.cases))
            case _ if hasattr(node, "handlers"):  # `try`, also with `except*`
                self._try(cast(ast.Try, node))
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                self.note("unknown", node)
        return False

    def _try(self, node: ast.Try) -> None:
        self._run_inner(node.body)
        self.branch(*(partial(self._run_inner, block) for block in (node.orelse, *(h.body for h in node.handlers))))
        self._run_inner(node.finalbody)

    def _case(self, case: ast.match_case, subject: Value) -> None:
        for name in filter(None, (getattr(pattern, "name", None) for pattern in ast.walk(case.pattern))):
            self.bind(name, self.stored(self.derive(case.pattern, [subject]), self.place.stmt, None))
        if case.guard is not None:
            self.evaluate(case.guard)
        self._run_inner(case.body)

    def _augment(self, node: ast.AugAssign) -> None:
        old, added = self.evaluate(node.target), self.evaluate(node.value)
        if all(target.op == "box" for target in (*old.objects, *added.objects)):
            self.put(old, None, self.stored(self.element(added, node), node, node.value))
        elif methods := [
            target for target in old.objects if target.op == "instance" and target.detail.find(_in_place(node))
        ]:
            call = ast.copy_location(ast.Call(node.target, [node.value], []), node)
            self.assign(node.target, self.call_method(either(methods), _in_place(node), call, [added], {}), node, None)
        else:
            self.use(old, node)
            self.change(old, node)
            if added.graph and isinstance(old.node, ast.For):  # a loop's tensor changes in place, in its collection
                self.put(old, None, self.stored(added, node, node.value))
            self.assign(node.target, self.derive(node, [old, added]), node, node.value)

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
        known = bool(node.test.value) if isinstance(node.test, ast.Constant) else self.settled(node.test)
        if known is not None:
            return self._run_inner(node.body if known else node.orelse)
        self.branch(partial(self._run_inner, node.body), partial(self._run_inner, node.orelse))
        return False

    def _with(self, node: ast.With | ast.AsyncWith) -> bool:
        start, exits = self.place, []
        if isinstance(node, ast.AsyncWith):
            self.note("awaits", node)
        for item in node.items:
            manager, name = self.evaluate(item.context_expr), last_name(item.context_expr)
            switch = next(iter(getattr(item.context_expr, "args", ())), None)
            chosen = truth(self.record.values[switch][-1]) if switch else True
            if name in vocabulary.NO_GRAD and chosen:
                self.place = replace(self.place, no_grad=True)
            elif name in ("enable_grad", "set_grad_enabled") and chosen is not None:
                self.place = replace(self.place, no_grad=not chosen)
            call = ast.copy_location(ast.Call(item.context_expr, [], []), item.context_expr)
            if all(target.op == "instance" and target.detail.find("__exit__") for target in manager.objects):
                exits.append(partial(self.call_method, manager, "__exit__", call, [], {}))
                manager = self.call_method(manager, "__enter__", call, [], {})
            elif all(target.detail == "generator" for target in manager.objects):
                manager = self.element(manager, item.context_expr)
            elif any(target.is_unseen for target in manager.objects):
                self.note("unknown", item.context_expr)
            else:
                self.use(manager, item.context_expr)
            if item.optional_vars is not None:
                self.assign(item.optional_vars, manager, node, None)
        ended = self._run_inner(node.body)
        self.place = start
        for leave in reversed(exits):
            leave()
        return ended

    def _class(self, node: ast.ClassDef) -> None:
        written = [target for base in node.bases for target in self.evaluate(base).objects]
        bases = [base.detail for base in written if base.op == "class"]
        foreign = [base.detail for base in written if base.op == "import"]
        is_model = any(base.is_model for base in bases) or any(
            dotted.endswith(_MODEL_BASES) or vocabulary.makes_layer(dotted) for dotted in foreign
        )
        start, body, known = self.place, Scope(self.place.scope), len(self.record.functions)
        self.place = replace(start, scope=body)
        self.run_block(node.body, start.code, start)
        self.place = start
        cls = Class(node, body.variables, bases, is_model)
        for method in (function for function in self.record.functions[known:] if function.scope is body):
            method.owner, method.scope = cls, start.scope  # methods do not see the class's names
        self.record.classes.append(cls)
        for decorator in node.decorator_list:
            self.use(self.evaluate(decorator), decorator)
        self.bind(node.name, self.make("class", node, detail=cls, cut=True))

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                self._read_file(alias.name)
                dotted = alias.name if alias.asname else alias.name.partition(".")[0]
                self.bind(alias.asname or dotted, self.make("import", node, detail=dotted))
                continue
            dotted = f"{node.module}.{alias.name}"
            file = self._read_file(node.module or "")
            self._read_file(dotted)
            if alias.name == "*":
                self.place.scope.variables.update(file.variables if file else {})
            else:
                found = file.variables.get(alias.name) if file else None
                self.bind(alias.asname or alias.name, found or self.make("import", node, detail=dotted))

    def _read_file(self, module: str) -> Scope | None:
        if module not in self.record.files and (code := self._find_file(module)):
            start, scope = self.place, Scope()
            self.record.files[module] = scope
            scope.variables["__name__"] = constant(module)
            self._run_top(code, scope)
            self.place = start
        return self.record.files.get(module)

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
