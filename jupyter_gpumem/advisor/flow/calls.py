"""Evaluates calls. The user's functions are entered, also through decorators, aliases and `functools.partial`."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.machine import carried
from jupyter_gpumem.advisor.flow.methods import CHANGES_RECEIVER, Methods
from jupyter_gpumem.advisor.flow.values import (
    Class,
    Function,
    Keywords,
    Method,
    Partial,
    Place,
    Scope,
    Value,
    constant,
    either,
)
from jupyter_gpumem.advisor.source.parsing import MAGIC
from jupyter_gpumem.advisor.source.syntax import is_call_of, last_name
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.paths import Step

_DEEPEST_CALLS = 10
_ENTRIES = ("__call__", "forward", "call")
_SPREAD = "spread"  # the `detail` of `*values` whose number is not known


class Calls(Methods):
    @abstractmethod
    def run_block(self, block: list[ast.stmt], code: Code, outer: Place | None) -> bool: ...

    def call(self, node: ast.Call) -> Value:
        match callee := node.func:
            case ast.Name(name) if name == MAGIC:
                return self.run_magic(ast.literal_eval(node.args[0]), node)
            case ast.Attribute(owner, name):
                target = self.container(owner) if name in CHANGES_RECEIVER else self.evaluate(owner)
            case _:
                target = self.evaluate(callee)
        arguments = [argument for written in node.args for argument in self._arguments(written)]
        keywords: Keywords = {key: value for written in node.keywords for key, value in self._keywords(written).items()}
        if isinstance(callee, ast.Attribute):
            return self.call_method(target, callee.attr, node, arguments, keywords)
        return self.call_value(target, node, arguments, keywords)

    def run_magic(self, name: str, node: ast.AST) -> Value:
        if name == "reset":
            self.record.notebook.variables, self.record.notebook.history = {}, {}
        if name in vocabulary.HARMLESS_MAGICS:
            return constant(None)
        self.note("outside" if name in (*vocabulary.SHELL_MAGICS, "reset") else "unknown", node)
        return self.make("data", node, is_unseen=True)

    def _arguments(self, node: ast.expr) -> list[Value]:
        value = self.evaluate(node)
        if not isinstance(node, ast.Starred):
            return [value]
        if _is_written_out(value) and _is_sequence(value.objects[0]):
            return list(value.objects[0].slots.values())
        self.use(value, node)
        return [Value("either", inputs=(value,), graph=value.graph, stands_for=value.objects, detail=_SPREAD)]

    def _keywords(self, node: ast.keyword) -> Keywords:
        value = self.evaluate(node.value)
        if node.arg is None and _is_written_out(value):
            return {str(step.key): entry for step, entry in value.objects[0].slots.items()}
        return {node.arg: value}

    def call_value(self, callee: Value, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value:
        given = [*arguments, *keywords.values()]
        results = []
        for target in callee.objects:
            detail = target.detail
            if target.op == "function":
                results.append(self.run_function(detail, node, [*target.inputs, *arguments], keywords))
            elif target.op == "class":
                results.append(self._construct(detail, node, arguments, keywords))
            elif target.op == "import" and arguments and detail.rpartition(".")[0] in vocabulary.CLASSES:
                method = detail.rpartition(".")[2]  # as in `torch.Tensor.add(x, 1)`
                results.append(self.call_foreign_method(arguments[0], method, node, arguments[1:], keywords))
            elif target.op == "import":
                results.append(self.call_library(detail, node, arguments, keywords))
            elif target.op == "instance" and (name := next(filter(detail.find, _ENTRIES), None)):
                if target.is_model:  # for its hooks
                    self.hand_on("forward", node, given)
                results.append(self.call_method(target, name, node, arguments, keywords))
            elif isinstance(detail, Partial):
                more = detail.keywords | keywords
                results.append(self.call_value(detail.callee, node, [*detail.arguments, *arguments], more))
            elif isinstance(detail, Method) and (target.op == "leaf" or not target.is_model):
                results.append(self.call_method(detail.owner, detail.name, node, arguments, keywords))
            elif target.op != "const":
                results.append(self.call_object(target, node, given))
        return either(results)

    def call_method(
        self, receiver: Value, name: str, node: ast.Call, arguments: list[Value], keywords: Keywords
    ) -> Value:
        if inherited := self._inherited(node, name):
            method, instance = inherited
            return self.run_function(method, node, [instance, *arguments], keywords)
        known = [target for target in receiver.objects if _defines(target, name)]
        if not known:
            return either([self.call_foreign_method(receiver, name, node, arguments, keywords)])
        others = [target for target in receiver.objects if target not in known and target.op != "const"]
        results = [self.call_value(self.attribute(either(known), name, node), node, arguments, keywords)]
        if others:
            results.append(self.call_foreign_method(either(others), name, node, arguments, keywords))
        return either(results)

    def decorate(self, function: Value, decorators: list[ast.expr]) -> Value:
        """A decorator of the user's is called. One of a library is taken to leave a function that calls the old one."""
        result = function
        for node in reversed(decorators):
            decorator = self.evaluate(node)
            if all(target.op in ("function", "class", "instance") for target in decorator.objects):
                result = self.call_value(decorator, ast.copy_location(ast.Call(node, [], []), node), [result], {})
            elif last_name(node) not in vocabulary.PLAIN_DECORATORS:
                function.detail.wrapped_by = node
            elif isinstance(node, ast.Attribute) and node.attr == "setter":  # the name stays the getter's
                result = self.evaluate(node.value)
                result.carries |= function.carries
        return result

    def _construct(self, cls: Class, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value:
        has_methods = any(member.objects[0].op == "function" for member in cls.variables.values())
        fields = [ast.unparse(statement.target) for statement in cls.node.body if isinstance(statement, ast.AnnAssign)]
        named = {
            Step(True, key): value for key, value in (*zip(fields, arguments, strict=False), *keywords.items()) if key
        }
        if fields and not has_methods:  # a dataclass or a named tuple, which is a record of its arguments
            return self.make("box", node, slots=named)
        instance = cls.latest = self.make(
            "instance", node, detail=cls, is_model=cls.is_model, carries=_special_methods(cls)
        )
        if cls.find("__init__"):
            self.call_method(instance, "__init__", node, arguments, keywords)
        else:
            instance.slots.update(named)
            self.record.handed |= carried(arguments)
        if cls.find("__post_init__"):
            self.call_method(instance, "__post_init__", node, [], {})
        return instance

    def _inherited(self, node: ast.Call, name: str) -> tuple[Function, Value] | None:
        """The method that `super().name(...)` calls, when it is the user's, and the object that it is called on."""
        function = self.place.scope.function
        if not (is_call_of(getattr(node.func, "value", None), "super") and function and function.owner):
            return None
        method = function.owner.find_inherited(name)
        if method is None or method.objects[0].op != "function" or not function.node.args.args:
            return None
        return method.objects[0].detail, self.look_up(function.node.args.args[0].arg)

    def default_item(self, mapping: Value) -> Value:
        assert isinstance(mapping.node, ast.Call)
        return self.call_value(mapping.detail, mapping.node, [], {})

    def run_function(self, function: Function, node: ast.AST, arguments: Sequence[Value], keywords: Keywords) -> Value:
        caller, given = self.place, [*arguments, *keywords.values()]
        is_recursive = _is_recursive(function, caller)
        if is_recursive or len(caller.scope.calls) >= _DEEPEST_CALLS or not self.record.complete:
            self.hand_on("callback" if is_recursive else "unknown", node, given, frozenset([function.node]))
            return self.derive(node, given)
        if function.wrapped_by is not None:
            self.hand_on("library", node, given)
        scope = self._enter(function, node)
        try:
            self._bind_arguments(function, node, arguments, keywords)
            if isinstance(function.node, ast.Lambda):
                return self.evaluate(function.node.body)
            if function.is_generator:
                scope.yielded = self.make("box", node, detail="generator")
                self.defer(scope.yielded, function.node)
            self.run_block(function.node.body, function.place.code, caller)
        finally:
            self.place = caller
        result = scope.yielded or either(scope.results or [constant(None)])
        if function.wrapped_by is not None:
            self.hand_on("returns", node, [result])
        if not function.decorators.isdisjoint(vocabulary.CACHES):
            return self._through_cache(function, result, node)
        return result

    def _enter(self, function: Function, node: ast.AST) -> Scope:
        """Moves the present place into a new scope for this call."""
        caller = self.place
        self.record.entered.add(function.node)
        is_forward = function.name == "forward" and function.owner is not None
        scope = Scope(
            outer=function.scope,
            function=function,
            caller=caller,
            calls=(*caller.scope.calls, node),
            in_model=caller.scope.in_model or is_forward,
            supposed=caller.scope.supposed,
        )
        self.record.scopes[function.name].append(scope)
        no_grad = caller.no_grad or not function.decorators.isdisjoint(vocabulary.NO_GRAD)
        # A lambda has no statement of its own, so its work counts as that of the statement that calls it.
        self.place = replace(caller, scope=scope, no_grad=no_grad and "enable_grad" not in function.decorators)
        return scope

    def _through_cache(self, function: Function, result: Value, node: ast.AST) -> Value:
        """Under `lru_cache`, a call may give what an earlier one computed."""
        self.note("outside", node)
        store = self.stored(result, node, None)
        if result.graph:
            function.cached.append(store)
        return either([*function.cached[:-1], result]) if len(function.cached) > 1 else result

    def _bind_arguments(
        self, function: Function, node: ast.AST, arguments: Sequence[Value], keywords: Keywords
    ) -> None:
        signature = function.node.args
        positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        names = [*positional, *(parameter.arg for parameter in signature.kwonlyargs)]
        placed, spread = _split_at_spread(arguments, keywords)
        by_position = dict(zip(positional, placed, strict=False))
        for name in names:
            passed = by_position.get(name) or keywords.get(name)
            self.bind(name, passed or self._missing_argument(function, name, node, spread))
        if signature.vararg:
            rest = self.box(node, placed[len(positional) :])
            if spread:
                rest.items = list(spread)
            elif node is function.node:
                rest.items = [self._unseen_argument(function, "", node)]
            self.bind(signature.vararg.arg, rest)
        if signature.kwarg:
            extra = {Step(False, key): value for key, value in keywords.items() if key and key not in names}
            self.bind(signature.kwarg.arg, self.make("box", node, slots=extra, items=spread))

    def _missing_argument(self, function: Function, name: str, node: ast.AST, spread: list[Value]) -> Value:
        """The value of a parameter that the call passes neither by position nor by name."""
        if spread:
            return self.derive(node, spread)
        is_called_by_library = node is function.node  # which may pass anything in the place of a default
        if name in function.defaults and not is_called_by_library:
            return function.defaults[name]
        return self._unseen_argument(function, name, node)

    def _unseen_argument(self, function: Function, name: str, node: ast.AST) -> Value:
        """The argument counts as made by the caller, so that a write to it is seen outside the function."""
        argument = Value("data", self.place.scope.caller, node)
        default = function.defaults.get(name)
        return either([argument, default]) if default and default.objects[0].op != "const" else argument


def _split_at_spread(arguments: Sequence[Value], keywords: Keywords) -> tuple[Sequence[Value], list[Value]]:
    """The arguments whose position is known, and those that `*` or `**` may give to any parameter."""
    known = next((index for index, argument in enumerate(arguments) if argument.detail is _SPREAD), len(arguments))
    spread = [keywords[None]] if None in keywords else []
    return arguments[:known], [*spread, *arguments[known:]]


def _is_written_out(value: Value) -> bool:
    only = value.objects[0]
    is_record = any(step.is_attribute for step in only.slots)
    return len(value.objects) == 1 and only.op == "box" and not (only.items or only.part_of or is_record)


def _is_sequence(box: Value) -> bool:
    return list(box.slots) == [Step(False, index) for index in range(len(box.slots))]


def _is_recursive(function: Function, caller: Place) -> bool:
    """True only from the second inner call on, since the first may pass other flags than the outer call did."""
    return len({place.scope for place in caller.chain() if place.scope.function is function}) > 1


def _special_methods(cls: Class) -> frozenset[ast.AST]:
    """The methods that Python or torch calls without their name being written."""
    names = (name for name in cls.variables if name in _ENTRIES or (name.endswith("__") and name != "__init__"))
    return carried(cls.variables[name] for name in names).union(*map(_special_methods, cls.bases))


def _defines(target: Value, name: str) -> bool:
    if target.op == "import" or Step(True, name) in target.slots:
        return True
    return target.op in ("instance", "class") and target.detail.find(name) is not None
