"""Goes through the statements of a `forward`, a training step or the body of a loop over batches."""

from __future__ import annotations

import ast
from copy import copy

from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.rows.expressions import CheckedFrame, RowExpressions
from jupyter_gpumem.advisor.rows.operations import Arguments
from jupyter_gpumem.advisor.rows.python import agreed, arithmetic, members_of, require_own
from jupyter_gpumem.advisor.rows.values import (
    Abstract,
    Constant,
    LoaderBatch,
    Mixes,
    Tensor,
    Unknown,
    Unlisted,
    UserMethod,
    has_rows,
)
from jupyter_gpumem.advisor.source.names import maybe_rebound_by
from jupyter_gpumem.advisor.source.syntax import is_call_of, last_name

_DEEPEST_CALLS = 20
_MOST_STATEMENTS = 20_000
_MODES = ("no_grad", "inference_mode", "autocast")  # as a `with` or a decorator, they treat all rows alike
_PLAIN_DECORATORS = (*_MODES, "staticmethod")


class Checker(RowExpressions):
    def __init__(self, program: Program, frame: CheckedFrame) -> None:
        super().__init__(program, frame)
        self._depth = 0
        self._statements = 0

    def run_method(self, method: UserMethod, arguments: Arguments) -> Abstract:
        function, caller = method.function, self.frame
        if self._depth >= _DEEPEST_CALLS or function.is_generator or not function.decorators <= set(_PLAIN_DECORATORS):
            raise Unlisted
        is_bound = method.owner is not None and "staticmethod" not in function.decorators
        given = [method.owner, *arguments.given] if is_bound else list(arguments.given)
        self.frame = CheckedFrame(function.place.code, function.scope, seen={})
        self._depth += 1
        try:
            self._bind_arguments(function.node.args, Arguments(given, arguments.named))
            if isinstance(function.node, ast.Lambda):
                return self.evaluate(function.node.body)
            if not self.run_block(function.node.body):
                self.frame.results.append(Constant(None))
            return agreed(self.frame.results)
        finally:
            self.frame = caller
            self._depth -= 1

    def _bind_arguments(self, signature: ast.arguments, arguments: Arguments) -> None:
        positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        defaults = dict(zip(positional[::-1], signature.defaults[::-1], strict=False))
        defaults |= {
            parameter.arg: value
            for parameter, value in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
            if value
        }
        values = dict(zip(positional, arguments.given, strict=False)) | arguments.named
        spread = values.pop("**", None)
        for name in (*positional, *(parameter.arg for parameter in signature.kwonlyargs)):
            if name in values:
                self.frame.variables[name] = values[name]
            elif spread is None and name in defaults:
                self.frame.variables[name] = self.evaluate(defaults[name])
            else:
                self.frame.variables[name] = LoaderBatch() if isinstance(spread, LoaderBatch) else Unknown()
        for rest in (signature.vararg, signature.kwarg):
            if rest:
                self.frame.variables[rest.arg] = Unknown()

    def run_block(self, block: list[ast.stmt]) -> bool:
        """Gives True if the block always returns."""
        for statement in block:
            try:
                if self.run(statement):
                    return True
            except (Unlisted, Mixes) as problem:
                self.note(statement, problem)
                self.frame.variables.update({name: Unknown() for name in maybe_rebound_by(statement)})
        return False

    def run(self, statement: ast.stmt) -> bool:
        self._statements += 1
        if self._statements > _MOST_STATEMENTS:
            raise Unlisted
        match statement:
            case ast.Return(value):
                self.frame.results.append(self.evaluate(value) if value else Constant(None))
                return True
            case ast.If():
                return self._branch(statement)
            case ast.With(items, body) if all(is_call_of(item.context_expr, *_MODES) for item in items):
                return self.run_block(body)
            case ast.For(target, items, body, []):
                for member in members_of(self.evaluate(items)):
                    self.assign(target, member)
                    self.run_block(body)
            case _:
                self._run_simple(statement)
        return False

    def _run_simple(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.evaluate(value))
            case ast.AugAssign(ast.Name(name) as target, operator, value) if name in self.frame.variables:
                self._update_in_place(target, operator, value)
            case ast.Expr(value):
                if not _only_logs(value):
                    self.evaluate(value)
            case ast.Assert(test):
                self.outcomes(test)
            case ast.Pass():
                pass
            case _:
                raise Unlisted

    def _update_in_place(self, target: ast.Name, operator: ast.operator, value: ast.expr) -> None:
        old = self.frame.variables[target.id]
        if isinstance(old, (Tensor, list)):
            require_own(old)
        self.assign(target, arithmetic(old, operator, self.evaluate(value)))

    def _branch(self, statement: ast.If) -> bool:
        before, outcomes = self.frame.variables, self.outcomes(statement.test)
        if len(outcomes) == 1:
            return self.run_block(statement.body if outcomes[0] else statement.orelse)
        ends = []
        for block in (statement.body, statement.orelse):
            self.frame.variables = {
                name: copy(value) if isinstance(value, list) else value for name, value in before.items()
            }
            if not self.run_block(block):
                ends.append(self.frame.variables)
        names = {name for end in ends for name in end}
        self.frame.variables = {name: agreed([end.get(name, Unknown()) for end in ends]) for name in names}
        return not ends

    def assign(self, target: ast.expr, value: Abstract) -> None:
        if isinstance(target, ast.Name):
            self.frame.variables[target.id] = self.rows_seen_as(target) if value == LoaderBatch() else value
        elif isinstance(target, (ast.Tuple, ast.List)):
            is_opaque = value == LoaderBatch() or isinstance(value, Unknown)
            members = [value] * len(target.elts) if is_opaque else members_of(value)
            if len(members) != len(target.elts):
                raise Unlisted
            for part, member in zip(target.elts, members, strict=True):
                self.assign(part, member)
        else:
            raise Unlisted("stores something that outlasts the call" if has_rows(value) else "")


def _only_logs(value: ast.expr) -> bool:
    """A Lightning module's `self.log(...)`, which no gradient depends on."""
    match value:
        case ast.Call(ast.Attribute(ast.Name("self"))):
            return last_name(value) in ("log", "log_dict")
    return False
