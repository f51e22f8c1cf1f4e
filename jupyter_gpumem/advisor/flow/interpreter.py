"""Goes through the notebook's statements in order, on abstract values, to learn what flows where.

It covers whole cells, so for a cell that is still running it also knows the code that is yet to come.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.machine import Record
from jupyter_gpumem.advisor.flow.statements import MOST_STEPS, Statements
from jupyter_gpumem.advisor.flow.values import Backward, Function, Instance, Place, Scope, constant, freeze
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import nodes_of
from jupyter_gpumem.model.evidence import Code

FindFile = Callable[[str], Code | None]  # the source of a module, if it is one of the user's

_MOST_STEPS_WITH_SUPPOSED_CALLS = 0.8 * MOST_STEPS
_STEPS_FOR_EARLIER_CELLS = 40_000
_CELLS_READ_WHOLE = 150  # of older cells, only imports and definitions are read
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def analyse(cells: Sequence[Code], find_file: FindFile, model_names: frozenset[str]) -> Record:
    """Read as many of the latest cells whole as the budget allows."""
    whole_cells = _CELLS_READ_WHOLE
    while True:
        interpreter = Interpreter(find_file, model_names)
        if interpreter.run(cells, whole_cells):
            return interpreter.record
        whole_cells = max(1, min(whole_cells, len(cells)) // 4)


class Interpreter(Statements):
    def __init__(self, find_file: FindFile, model_names: frozenset[str]) -> None:
        super().__init__(model_names)
        self._find_file = find_file

    def run(self, cells: Sequence[Code], whole_cells: int) -> bool:
        """False if the earlier cells leave too little budget for the last."""
        defining = {code.text: code for code in cells[:-whole_cells]}.values()
        self.record.skipped_cells = bool(defining)
        for code in sorted(defining, key=lambda cell: cell.execution_count or 0):
            if any(word in code.text for word in ("def ", "class ", "import ")):
                self._run_top(code, self.record.notebook, only=_DEFINITIONS)
        for code in cells[-whole_cells:]:
            if self.steps > _STEPS_FOR_EARLIER_CELLS and whole_cells > 1:
                return False
            self.reads = self.record.reads[code] = {}
            self._run_top(code, self.record.notebook, is_past=code is not cells[-1])
        self.reads = {}
        self._suppose_calls(self.record.functions)
        return True

    def _run_top(
        self, code: Code, scope: Scope, *, only: tuple[type[ast.stmt], ...] = (ast.stmt,), is_past: bool = False
    ) -> None:
        if (parsed := parse(code.text)) is None:
            self._run_unread(code, scope)
            return
        body = [statement for statement in parsed.tree.body if isinstance(statement, only)]
        ran = [statement for statement in body if code.stopped_at is None or statement.lineno <= code.stopped_at]
        for statement in ran:
            run = partial(
                self._run_contained, Place(code=code, stmt=statement, block=parsed.tree.body, outer=None, scope=scope)
            )
            if is_past and code.stopped_at is not None and statement is ran[-1]:
                self.branch(run, lambda: None)  # any part of it may not have run
            else:
                run()
        if len(ran) < len(body):
            # The rest shows what the code was about to do, such as a backward pass. But it has bound no variable.
            variables = dict(scope.variables)
            history = {name: list(stores) for name, stores in scope.history.items()}
            deletions = len(self.record.deletions)
            for statement in body[len(ran) :]:
                self._run_contained(Place(code=code, stmt=statement, block=parsed.tree.body, outer=None, scope=scope))
            scope.variables, scope.history = variables, history
            del self.record.deletions[deletions:]

    def _run_unread(self, code: Code, scope: Scope) -> None:
        """A cell that is not Python, such as one under `%%bash` or `%%timeit`. One with a syntax error did not run."""
        if code.stopped_at != 0:
            stand_in = ast.Pass(lineno=1, col_offset=0)
            self.place = Place(
                code=code, stmt=stand_in, block=[stand_in], outer=None, scope=scope, moment=next(self.moments)
            )
            magics = re.findall(r"(?m)^\s*%%(?!gpumem\b)(\w+)", code.text)
            self.run_magic(magics[0] if magics else "", stand_in)

    def _run_contained(self, place: Place) -> None:
        """A statement that is nested too deeply to follow may do anything, unless it calls nothing."""
        self.place, place.moment = place, next(self.moments)
        try:
            self.run_statement(place.stmt)
        except RecursionError:
            self.place, names = place, nodes_of(ast.Name, place.stmt)
            read = [self.look_up(name.id) for name in names if isinstance(name.ctx, ast.Load)]
            self.hand_on("unknown" if nodes_of(ast.Call, place.stmt) else "returns", place.stmt, read)
            for name in (name for name in names if isinstance(name.ctx, ast.Store)):
                self.assign(name, self.derive(place.stmt, read), place.stmt, None)

    def _suppose_calls(self, functions: Sequence[Function]) -> None:
        """A function that the source never calls is a hook, a callback or a training step: a library's loop runs it."""
        latest = {_definition_key(function): function for function in functions}
        # Last first: a function mostly comes after those that it calls, which are then entered with real arguments.
        for function in reversed(latest.values()):
            if not self._is_left_to_library(function) or self.steps > _MOST_STEPS_WITH_SUPPOSED_CALLS:
                continue
            known = len(self.record.functions)
            self._suppose_call(function)
            defined = self.record.functions[known:]  # such as a thread's target, defined inside a test
            self._suppose_calls(
                [inner for inner in defined if not isinstance(inner.node, ast.Lambda) and inner.owner is None]
            )

    def _is_left_to_library(self, function: Function) -> bool:
        if function.name == "__init__":
            return False
        is_handed = function.node in self.record.handed and not function.owner and not function.is_generator
        return is_handed or function.node not in self.record.entered

    def _suppose_call(self, function: Function) -> None:
        owner, arguments = function.owner, []
        if owner and "staticmethod" not in function.decorators:
            owner.latest = owner.latest or Instance(place=function.place, cls=owner, is_model=owner.is_model)
            arguments = [owner.latest]
        scope = Scope(outer=function.scope, supposed=True)
        self.place = replace(function.place, scope=scope, turns=(), no_grad=False, moment=next(self.moments))
        for _ in self.turns(function.node):
            result = self.run_function(function, function.node, arguments, {})
            if function.name in vocabulary.TRAINED_ON:
                self.record.backwards.append(Backward(self.place, function.node, (freeze(result),), supposed=True))
            else:
                self.hand_on("returns", function.node, [result])

    def read_file(self, module: str) -> Scope | None:
        if module not in self.record.files and (code := self._find_file(module)):
            start, scope = self.place, Scope()
            self.record.files[module] = scope
            scope.variables["__name__"] = constant(module)
            self._run_top(code, scope)
            self.place = start
        return self.record.files.get(module)


def _definition_key(function: Function) -> object:
    """The same for a function and for a later definition that replaces it."""
    if isinstance(function.node, ast.Lambda):
        return function.node
    return function.place.code.file, function.owner and function.owner.node.name, function.name
