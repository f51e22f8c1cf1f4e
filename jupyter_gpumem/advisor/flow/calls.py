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
    Box,
    Class,
    ClassValue,
    Const,
    Data,
    Either,
    Function,
    FunctionValue,
    GraphLeaf,
    Imported,
    Instance,
    Keywords,
    Method,
    Partial,
    Place,
    Scope,
    Value,
    constant,
    either,
)
from jupyter_gpumem.advisor.source import magics
from jupyter_gpumem.advisor.source.parsing import MAGIC
from jupyter_gpumem.advisor.source.syntax import is_call_of, last_name
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.paths import Step

_DEEPEST_CALLS = 10
_ENTRIES = ("__call__", "forward", "call")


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
        if name in magics.HARMLESS:
            return constant(None)
        self.note("outside" if name in (*magics.SHELL, "reset") else "unknown", node)
        return self.make(Data, node, is_unseen=True)

    def _arguments(self, node: ast.expr) -> list[Value]:
        value = self.evaluate(node)
        if not isinstance(node, ast.Starred):
            return [value]
        if _is_written_out(value) and _is_sequence(value.objects[0]):
            return list(value.objects[0].slots.values())
        self.use(value, node)
        return [Either(inputs=(value,), graph=value.graph, stands_for=value.objects, is_spread=True)]

    def _keywords(self, node: ast.keyword) -> Keywords:
        value = self.evaluate(node.value)
        if node.arg is None and _is_written_out(value):
            return {str(step.key): entry for step, entry in value.objects[0].slots.items()}
        return {node.arg: value}

    def call_value(self, callee: Value, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value:
        targets = (target for target in callee.objects if not isinstance(target, Const))
        return either([self._call_target(target, node, arguments, keywords) for target in targets])

    def _call_target(self, target: Value, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value:
        given = [*arguments, *keywords.values()]
        match target:
            case FunctionValue():
                return self.run_function(target.function, node, [*target.inputs, *arguments], keywords)
            case ClassValue():
                return self._construct(target.cls, node, arguments, keywords)
            case Imported():
                owner, _, name = target.dotted.rpartition(".")
                if arguments and owner in vocabulary.CLASSES:  # as in `torch.Tensor.add(x, 1)`
                    return self.call_foreign_method(arguments[0], name, node, arguments[1:], keywords)
                return self.call_library(target.dotted, node, arguments, keywords)
            case Instance() if entry := next(filter(target.cls.find, _ENTRIES), None):
                if target.is_model:  # for its hooks
                    self.hand_on("forward", node, given)
                return self.call_method(target, entry, node, arguments, keywords)
            case Data(partial=Partial() as bound):
                return self.call_value(bound.callee, node, [*bound.arguments, *arguments], bound.keywords | keywords)
            case GraphLeaf(method=Method() as method) | Data(method=Method() as method, is_model=False):
                return self.call_method(method.owner, method.name, node, arguments, keywords)
        return self.call_object(target, node, given)

    def call_method(
        self, receiver: Value, name: str, node: ast.Call, arguments: list[Value], keywords: Keywords
    ) -> Value:
        if inherited := self._inherited(node, name):
            method, instance = inherited
            return self.run_function(method, node, [instance, *arguments], keywords)
        known = [target for target in receiver.objects if _defines(target, name)]
        if not known:
            return either([self.call_foreign_method(receiver, name, node, arguments, keywords)])
        others = [target for target in receiver.objects if target not in known and not isinstance(target, Const)]
        results = [self.call_value(self.attribute(either(known), name, node), node, arguments, keywords)]
        if others:
            results.append(self.call_foreign_method(either(others), name, node, arguments, keywords))
        return either(results)

    def decorate(self, defined: FunctionValue, decorators: list[ast.expr]) -> Value:
        """A decorator of the user's is called. One of a library is taken to leave a function that calls the old one."""
        result: Value = defined
        for node in reversed(decorators):
            decorator = self.evaluate(node)
            if all(isinstance(target, (FunctionValue, ClassValue, Instance)) for target in decorator.objects):
                result = self.call_value(decorator, ast.copy_location(ast.Call(node, [], []), node), [result], {})
            elif last_name(node) not in vocabulary.PLAIN_DECORATORS:
                defined.function.wrapped_by = node
            elif isinstance(node, ast.Attribute) and node.attr == "setter":  # the name stays the getter's
                result = self.evaluate(node.value)
                result.carries |= defined.carries
        return result

    def _construct(self, cls: Class, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value:
        has_methods = any(isinstance(member.objects[0], FunctionValue) for member in cls.variables.values())
        fields = [ast.unparse(statement.target) for statement in cls.node.body if isinstance(statement, ast.AnnAssign)]
        named = {
            Step(is_attribute=True, key=key): value
            for key, value in (*zip(fields, arguments, strict=False), *keywords.items())
            if key
        }
        if fields and not has_methods:  # a dataclass or a named tuple, which is a record of its arguments
            return self.make(Box, node, slots=named)
        instance = cls.latest = self.make(Instance, node, cls=cls, is_model=cls.is_model, carries=_special_methods(cls))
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
        if method is None or not isinstance(method.objects[0], FunctionValue) or not function.node.args.args:
            return None
        return method.objects[0].function, self.look_up(function.node.args.args[0].arg)

    def default_item(self, mapping: Box) -> Value:
        assert mapping.factory is not None and isinstance(mapping.node, ast.Call)
        return self.call_value(mapping.factory, mapping.node, [], {})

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
                scope.yielded = self.make(Box, node, is_yielded=True)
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
            extra = {
                Step(is_attribute=False, key=key): value for key, value in keywords.items() if key and key not in names
            }
            self.bind(signature.kwarg.arg, self.make(Box, node, slots=extra, items=spread))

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
        argument = Data(place=self.place.scope.caller, node=node)
        default = function.defaults.get(name)
        return either([argument, default]) if default and not isinstance(default.objects[0], Const) else argument


def _split_at_spread(arguments: Sequence[Value], keywords: Keywords) -> tuple[Sequence[Value], list[Value]]:
    """The arguments whose position is known, and those that `*` or `**` may give to any parameter."""
    starred = (index for index, value in enumerate(arguments) if isinstance(value, Either) and value.is_spread)
    known = next(starred, len(arguments))
    spread = [keywords[None]] if None in keywords else []
    return arguments[:known], [*spread, *arguments[known:]]


def _is_written_out(value: Value) -> bool:
    only = value.objects[0]
    is_record = any(step.is_attribute for step in only.slots)
    return len(value.objects) == 1 and isinstance(only, Box) and not (only.items or only.part_of or is_record)


def _is_sequence(box: Value) -> bool:
    return list(box.slots) == [Step(is_attribute=False, key=index) for index in range(len(box.slots))]


def _is_recursive(function: Function, caller: Place) -> bool:
    """True only from the second inner call on, since the first may pass other flags than the outer call did."""
    return len({place.scope for place in caller.chain() if place.scope.function is function}) > 1


def _special_methods(cls: Class) -> frozenset[ast.AST]:
    """The methods that Python or torch calls without their name being written."""
    names = (name for name in cls.variables if name in _ENTRIES or (name.endswith("__") and name != "__init__"))
    return carried(cls.variables[name] for name in names).union(*map(_special_methods, cls.bases))


def _defines(target: Value, name: str) -> bool:
    if isinstance(target, Imported) or Step(is_attribute=True, key=name) in target.slots:
        return True
    return isinstance(target, (Instance, ClassValue)) and target.cls.find(name) is not None
