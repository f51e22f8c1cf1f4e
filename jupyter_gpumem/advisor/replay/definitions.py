"""The user's functions and classes at one point of the notebook, and what a statement does through them."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from copy import copy

from jupyter_gpumem.advisor.replay.paths import Path, path_of
from jupyter_gpumem.advisor.replay.usage import VariableUsage, body_usage, own_usage
from jupyter_gpumem.advisor.source.names import parameters_of
from jupyter_gpumem.advisor.source.syntax import arguments_of, last_name, root_name, walk

Function = ast.FunctionDef | ast.AsyncFunctionDef

CONSTRUCTORS = ("__init__", "__post_init__")

_WHEN_CALLED = ("__call__", "forward", "call")
_EFFECTS = ("binds", "deletes", "fills", "may_fill", "stores", "touches", "iterates")


class Definitions:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.classes: dict[str, ast.ClassDef] = {}
        self.instances: dict[str, str] = {}  # the name of each variable's class
        self._of_calls: dict[Function, VariableUsage] = {}

    def note(self, statement: ast.stmt) -> None:
        """Takes in what the statement has defined, or has bound to something else."""
        value = getattr(statement, "value", None)
        made = self.class_made_by(value)
        for name in (path[0] for path in own_usage(statement).binds if len(path) == 1):
            if root_name(value) == name:  # `model = model.cuda()`
                continue
            self.functions.pop(name, None)
            self.classes.pop(name, None)
            self.instances.pop(name, None)
            if made:
                self.instances[name] = made.name
        if isinstance(statement, Function):
            self.functions[statement.name] = statement
        elif isinstance(statement, ast.ClassDef):
            self.classes[statement.name] = statement
        if made or isinstance(statement, (Function, ast.ClassDef)):
            self._of_calls.clear()

    def class_made_by(self, node: ast.AST | None) -> ast.ClassDef | None:
        """`Net` for `Net()`, and for `Net().to(device)`."""
        return self.classes.get(root_name(node)) if isinstance(node, ast.Call) else None

    def lineage(self, name: str) -> list[ast.ClassDef]:
        """The class, then the user's classes that it extends."""
        classes = [self.classes[name]] if name in self.classes else []
        for known in classes:  # the list grows as it is read
            bases = (self.classes.get(last_name(base)) for base in known.bases)
            classes += [base for base in bases if base and base not in classes]
        return classes

    def usage(self, node: ast.AST) -> VariableUsage:
        """The node's own usage, and that of the functions that it calls or hands on."""
        return self._resolved(own_usage(node), owner="")

    def _of_call(self, function: Function, owner: str) -> VariableUsage:
        if function not in self._of_calls:
            self._of_calls[function] = VariableUsage()  # for a function that calls itself
            self._of_calls[function] = self._resolved(body_usage(function), owner)
        return self._of_calls[function]

    def _resolved(self, own: VariableUsage, owner: str) -> VariableUsage:
        """`owner` is the class of `self`."""
        total = VariableUsage(**{name: copy(value) for name, value in vars(own).items()})
        followed: set[ast.expr] = set()
        for call in own.calls:
            for function, class_name in self._callees(call, owner):
                self._add_call(total, call, function, class_name)
                followed.update(arguments_of(call))
                followed.add(getattr(call.func, "value", call.func))
            followed -= {given.value for given in call.keywords if given.arg is None}
            self._narrow_to_constructor(total, call)
        for argument, path in own.arguments.items():
            (total.handed if argument in followed else total.reads).add(path)
        for name in {path[0] for path in total.reads | total.handed} & self.functions.keys():
            function = self.functions[name]
            total.reads.add((name,))
            total.reads |= _globals_in(self._of_call(function, owner="").reads, function)
        for paths in (total.reads, total.handed):  # an object has the attributes of its class
            for path in list(paths):
                paths.update((known.name, *path[1:]) for known in self.lineage(self.instances.get(path[0], "")))
        return total

    def _narrow_to_constructor(self, total: VariableUsage, call: ast.Call) -> None:
        """`Net()` does not depend on `Net.forward`."""
        for known in self.lineage(call.func.id) if isinstance(call.func, ast.Name) else ():
            total.reads.discard((known.name,))
            total.reads.update((known.name, name) for name in CONSTRUCTORS)
            if known.decorator_list or known.bases:  # as a dataclass, it may copy its attributes to the object
                attributes = (statement for statement in known.body if isinstance(statement, ast.AnnAssign))
                total.reads.update((known.name, last_name(attribute.target)) for attribute in attributes)
            total.words.update(node.attr for node in walk(known) if isinstance(node, ast.Attribute))

    def _callees(self, call: ast.Call, owner: str) -> Iterator[tuple[Function, str]]:
        """The user's functions that the call runs. A method comes with the name of the class that it is called for."""
        methods: tuple[str, ...]
        match path_of(call.func):
            case (name,) if name in self.functions:
                yield self.functions[name], ""
                return
            case (name,) if name in self.classes:
                class_name, methods = name, CONSTRUCTORS
            case (name,):
                class_name, methods = owner if name == "self" else self.instances.get(name, ""), _WHEN_CALLED
            case (name, method):
                class_name, methods = owner if name == "self" else self.instances.get(name, name), (method,)
            case _:
                return
        for known in self.lineage(class_name):
            for statement in known.body:
                if isinstance(statement, Function) and statement.name in methods:
                    yield statement, class_name

    def _add_call(self, total: VariableUsage, call: ast.Call, function: Function, class_name: str) -> None:
        """Adds what the function does, with the caller's paths in place of its parameters."""
        inner = self._of_call(function, class_name)
        total.called |= inner.called
        total.words |= inner.words
        total.has_loop |= inner.has_loop
        total.reads |= _globals_in(inner.reads, function)
        total.handed |= _globals_in(inner.handed, function)
        total.consults |= _globals_in(inner.consults, function)
        given = {name: total.arguments.get(node) for name, node in bound_arguments(call, function).items()}
        if class_name and parameters_of(function)[:1] == ["self"]:
            if function.name not in CONSTRUCTORS:
                given["self"] = _receiver_of(call, total)
            attributes = [(function.name,), *(path[1:] for path in inner.reads if path[0] == "self" and path[1:])]
            if receiver := given.get("self"):
                total.reads.update((*receiver, *steps) for steps in attributes)
            total.reads.update((known.name, *steps) for known in self.lineage(class_name) for steps in attributes)
        for effect in _EFFECTS:
            paths: set[Path] = getattr(inner, effect)
            passed = {(*start, *path[1:]) for path in paths if (start := given.get(path[0]))}
            getattr(total, effect).update(passed, _globals_in(paths, function))


def _receiver_of(call: ast.Call, usage: VariableUsage) -> Path | None:
    """`net` for `net.reset()` and for `net(x)`."""
    if isinstance(call.func, ast.Attribute):
        return usage.arguments.get(call.func.value)
    return usage.arguments.get(call.func, path_of(call.func))


def functions_in(node: ast.AST) -> list[Function]:
    return [inner for inner in ast.walk(node) if isinstance(inner, Function)]


def bound_arguments(call: ast.Call, function: Function) -> dict[str, ast.expr]:
    """What the call passes, by parameter."""
    parameters = (*function.args.posonlyargs, *function.args.args)
    names = [parameter.arg for parameter in parameters if parameter.arg not in ("self", "cls")]
    by_position = dict(zip(names, call.args, strict=False))
    return by_position | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def _globals_in(paths: set[Path], function: Function) -> set[Path]:
    parameters = parameters_of(function)
    return {path for path in paths if path[0] not in parameters}
