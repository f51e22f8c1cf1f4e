"""Evaluates calls. The user's functions are entered, and any other is judged by its name."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.expressions import Expressions, Keywords, constant, constant_key, truth
from jupyter_gpumem.advisor.flow.values import Backward, Call, Class, Function, Op, Place, Scope, Value, either, freeze
from jupyter_gpumem.advisor.source.syntax import last_name
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.paths import Step

_DEEPEST_CALLS = 10
_CHANGES_RECEIVER = vocabulary.ADDS_ITEM | vocabulary.ADDS_ITEMS | {"setdefault"}


class Calls(Expressions):
    entered: set[ast.AST]

    @abstractmethod
    def run_block(self, block: list[ast.stmt], code: Code, outer: Place | None) -> bool: ...

    def call(self, node: ast.Call) -> Value:
        callee = node.func
        if isinstance(callee, ast.Attribute):
            target = (self.container if callee.attr in _CHANGES_RECEIVER else self.evaluate)(callee.value)
        else:
            target = self.evaluate(callee)
        arguments = [self.evaluate(it) for it in node.args]
        keywords: Keywords = {it.arg: self.evaluate(it.value) for it in node.keywords}
        if isinstance(callee, ast.Attribute):
            return self._call_method(target, callee.attr, node, arguments, keywords)
        return self._call_value(target, node, arguments, keywords)

    def _call_value(self, callee: Value, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value:
        results = []
        for target in callee.objects[-3:]:
            if target.op == "function":
                results.append(self.run_function(target.detail, node, [*target.inputs, *arguments], keywords))
            elif target.op == "class":
                results.append(self._construct(target.detail, node, arguments, keywords))
            elif target.op == "import":
                results.append(self._call_library(target.detail, node, arguments, keywords))
            elif target.op == "instance" and (name := _call_method_of(target.detail)):
                results.append(self._call_method(target, name, node, arguments, keywords))
            elif target.op != "const":
                # Some object is called. That is a model or a loss, unless it is plainly a step of preprocessing.
                prepares = any(word in last_name(node).lower() for word in vocabulary.PREPROCESSORS)
                trains = any(word in last_name(node).lower() for word in vocabulary.TRAINERS)
                if not target.is_model and (trains or self._is_discarded(node)):
                    self.record.escaped += map(freeze, arguments)
                op: Op = "data" if prepares and not target.is_model else "forward"
                results.append(self.derive(node, [*arguments, *keywords.values()], op))
        return either(results)

    def _call_method(
        self, receiver: Value, name: str, node: ast.Call, arguments: list[Value], keywords: Keywords
    ) -> Value:
        if known := [it for it in receiver.objects if _defines(it, name)]:
            return self._call_value(self.attribute(either(known), name, node), node, arguments, keywords)
        if method := self._inherited(node, name):
            return self.run_function(method[0], node, [method[1], *arguments], keywords)
        given = [*arguments, *keywords.values()]
        self.record.calls.append(Call(f".{name}", node, self.place, receiver, tuple(given)))
        if name in vocabulary.BACKWARD_METHODS:
            return self._backward(node, [receiver] if receiver.graph or not arguments else arguments[:1], keywords)
        if any(it.is_model for it in receiver.objects):
            return self._call_model_method(receiver, name, node, given)
        if name in vocabulary.MAKES_LEAF:
            return self.ask_for_gradients(receiver, node)
        if name in vocabulary.MAPS and arguments and arguments[0].objects[0].op == "function":
            return self._map(arguments[0], [receiver], node)
        if (result := self._call_container_method(receiver, name, node, arguments)) is not None:
            return result
        if self._is_discarded(node) and given:
            # It is called for its effect, which may be to keep its arguments or to train on them.
            self.put(receiver, None, self.stored(self.derive(node, given), node, node.args[0] if node.args else None))
            if not name.endswith("_"):
                self.record.escaped += map(freeze, given)
        elif any(word in name for word in vocabulary.TRAINERS):
            self.record.escaped += map(freeze, given)
        op: Op = "forward" if name == "forward" or name in self.model_names else "data"
        return self.derive(node, [receiver, *given], op, cut=name in vocabulary.CUT_METHODS)

    def ask_for_gradients(self, tensor: Value, node: ast.AST) -> Value:
        """`x.requires_grad_()` makes the variable a leaf from here on."""
        leaf = self.make("leaf", node, [tensor] if tensor.graph else [], graph=True)
        if tensor.op == "store" and tensor.place is not None:
            variables = tensor.place.scope.variables
            for name in [name for name, value in variables.items() if value is tensor]:
                self.write(variables, name, self.stored(leaf, node, None))
        return leaf

    def _call_model_method(self, model: Value, name: str, node: ast.Call, given: list[Value]) -> Value:
        if name in vocabulary.SAME_MODEL:
            return model
        if name in vocabulary.WEIGHTS:
            return self.make("leaf", node, (model,), graph=True)
        if name in vocabulary.NOT_A_FORWARD or name in _CHANGES_RECEIVER or not given:
            return self.derive(node, [model, *given], cut=True)
        return self.derive(node, given, "forward")

    def _call_container_method(
        self, receiver: Value, name: str, node: ast.Call, arguments: list[Value]
    ) -> Value | None:
        is_box = all(it.op == "box" for it in receiver.objects)
        if name in vocabulary.ADDS_ITEM and arguments and (name != "add" or self._is_discarded(node)):
            self.put(receiver, None, self.stored(arguments[-1], node, node.args[-1]))
        elif name in vocabulary.ADDS_ITEMS and is_box and arguments:
            self.put(receiver, None, self.stored(self.element(arguments[0], node), node, node.args[0]))
        elif name == "clear":
            for target in () if self.is_conditional else receiver.objects:  # under an `if`, items can still pile up
                target.cleared, target.items = target.items or target.cleared, []
        elif name == "setdefault" and len(arguments) == 2:
            key = constant_key(arguments[0])
            for target in receiver.objects:
                if key not in target.slots and not target.items:
                    self.put(target, key, arguments[1])
            return self.item(receiver, key, node)
        elif name in vocabulary.TAKES_ITEM and is_box:
            return either(
                [self.item(receiver, constant_key(arguments[0]) if arguments else None, node), *arguments[1:]]
            )
        elif name == "items" and not arguments:
            return self._zip([Value("data", cut=True), receiver], node)
        elif name in ("values", "copy") and is_box:
            return receiver
        else:
            return None
        return constant(None)

    def _call_library(self, dotted: str, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value:
        package, name = dotted.partition(".")[0], dotted.rpartition(".")[2]
        given = [*arguments, *keywords.values()]
        self.record.calls.append(Call(dotted, node, self.place, None, tuple(given)))
        if dotted in vocabulary.BACKWARD_FUNCTIONS:
            return self._backward(node, given[:1], keywords)
        if dotted in vocabulary.PUSHES_ITEM and len(arguments) >= 2:
            self.put(arguments[0], None, self.stored(arguments[1], node, node.args[1]))
            return constant(None)
        if name == "print" or "random" in dotted.split(".")[:-1]:
            self.side_effect()
        if arguments:
            if name in vocabulary.SAME_ITEMS or (name in vocabulary.WRAPS_MODEL and package == "torch"):
                return arguments[0]
            if name == "checkpoint":
                result = self.derive(node, [self._call_value(arguments[0], node, arguments[1:], {})])
                result.detail = "checkpoint"
                return result
            if package == "builtins" and (built := self._call_builtin(name, node, arguments)):
                return built
        if name in vocabulary.CONTAINERS and (not arguments or name == "defaultdict"):
            slots = {
                Step(name == "SimpleNamespace", key): it for key, it in keywords.items() if key and name != "deque"
            }
            return self.make("box", node, slots=slots, detail=arguments[0] if arguments else None)
        if name in vocabulary.MAKES_LEAF or truth(keywords.get("requires_grad", constant(False))) is not False:
            return self.make("leaf", node, graph=True)
        if package not in vocabulary.NEVER_TRAINS:
            self.record.escaped += map(freeze, given)
        cuts = vocabulary.CUT_BUILTINS if package == "builtins" else vocabulary.CUT_METHODS
        result = self.derive(node, given, cut=package in vocabulary.CUT_PACKAGES or name in cuts)
        result.is_model = name == "from_pretrained" and "Model" in dotted
        return result

    def _call_builtin(self, name: str, node: ast.Call, arguments: list[Value]) -> Value | None:
        if name == "map":
            return self._map(arguments[0], arguments[1:], node)
        if name in ("zip", "enumerate"):
            return self._zip(arguments if name == "zip" else [Value("data", cut=True), arguments[0]], node)
        if name == "setattr" and len(arguments) == 3:
            key = constant_key(arguments[1])
            self.put(arguments[0], Step(True, key.key if key else "?"), self.stored(arguments[2], node, node.args[2]))
            return constant(None)
        if name == "next":
            return self.element(arguments[0], node)
        if name in ("list", "tuple") and (source := arguments[0].objects[0]).op == "box":
            copy = self.make("box", node, slots=dict(source.slots), items=list(source.items))
            if source.detail == "generator":  # what it yields is stored for the first time here
                self.record.collections.append(copy)
                copy.items = [self.stored(self.element(source, node, turn), node, None) for turn in self.turns(node)]
            return copy
        return None

    def _zip(self, iterables: list[Value], node: ast.Call) -> Value:
        rows = [self.box(node, [self.element(it, node, turn) for it in iterables]) for turn in (0, 1)]
        return self.make("box", node, items=rows)

    def _map(self, function: Value, iterables: list[Value], node: ast.Call) -> Value:
        box = self.box(node)
        self.record.collections.append(box)
        for turn in self.turns(node):
            result = self._call_value(function, node, [self.element(it, node, turn) for it in iterables], {})
            box.items.append(self.stored(result, node, None))
        return box

    def _backward(self, node: ast.Call, roots: list[Value], keywords: Keywords) -> Value:
        self.record.backwards.append(Backward(self.place, node, tuple(map(freeze, roots))))
        self.side_effect()
        return self.derive(node, roots, cut="create_graph" not in keywords)

    def _construct(self, cls: Class, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value:
        has_methods = any(it.objects[0].op == "function" for it in cls.variables.values())
        fields = [ast.unparse(it.target) for it in cls.node.body if isinstance(it, ast.AnnAssign)]
        named = {Step(True, key): it for key, it in (*zip(fields, arguments, strict=False), *keywords.items()) if key}
        if fields and not has_methods:  # a dataclass or a named tuple, which is a record of its arguments
            return self.make("box", node, slots=named)
        instance = cls.latest = self.make("instance", node, detail=cls, is_model=cls.is_model)
        if cls.find("__init__"):
            self._call_method(instance, "__init__", node, arguments, keywords)
        else:
            instance.slots.update(named)
        return instance

    def _inherited(self, node: ast.Call, name: str) -> tuple[Function, Value] | None:
        """The target of `super().name(...)`, when it is the user's."""
        function, owner = self.place.scope.function, getattr(node.func, "value", None)
        if not (isinstance(owner, ast.Call) and last_name(owner) == "super" and function and function.owner):
            return None
        found = next(filter(None, (base.find(name) for base in function.owner.bases)), None)
        if found is None or found.objects[0].op != "function" or not function.node.args.args:
            return None
        return found.objects[0].detail, self.look_up(function.node.args.args[0].arg)

    def default_item(self, mapping: Value) -> Value:
        assert isinstance(mapping.node, ast.Call)
        return self._call_value(mapping.detail, mapping.node, [], {})

    def _is_discarded(self, node: ast.Call) -> bool:
        return isinstance(self.place.stmt, ast.Expr) and self.place.stmt.value is node

    def run_function(self, function: Function, node: ast.AST, arguments: Sequence[Value], keywords: Keywords) -> Value:
        caller = self.place
        recursive = any(place.scope.function is function for place in caller.chain())
        if recursive or len(caller.scope.calls) >= _DEEPEST_CALLS or not self.record.complete:
            self.record.escaped += map(freeze, arguments)
            return self.derive(node, [*arguments, *keywords.values()])
        self.entered.add(function.node)
        is_forward = function.name == "forward" and function.owner is not None
        scope = Scope(function.scope, function, caller, (*caller.scope.calls, node))
        scope.in_model, scope.supposed = caller.scope.in_model or is_forward, caller.scope.supposed
        self.record.scopes[function.name].append(scope)
        no_grad = caller.no_grad or not function.decorators.isdisjoint(vocabulary.NO_GRAD)
        # A lambda has no statement of its own, so its work counts as that of the statement that calls it.
        self.place = replace(caller, scope=scope, no_grad=no_grad and "enable_grad" not in function.decorators)
        try:
            self._bind_arguments(function, node, arguments, keywords)
            if isinstance(function.node, ast.Lambda):
                return self.evaluate(function.node.body)
            if function.is_generator:
                scope.yielded = self.make("box", node, detail="generator")
            self.run_block(function.node.body, function.place.code, caller)
        finally:
            self.place = caller
        result = scope.yielded or either(scope.results or [constant(None)])
        if result.graph and not function.decorators.isdisjoint(vocabulary.CACHES):
            function.cached.append(self.stored(result, node, None))
        return result

    def _bind_arguments(
        self, function: Function, node: ast.AST, arguments: Sequence[Value], keywords: Keywords
    ) -> None:
        signature = function.node.args
        positional = [it.arg for it in (*signature.posonlyargs, *signature.args)]
        spread = [keywords[None]] if None in keywords else []
        if isinstance(node, ast.Call) and any(isinstance(it, ast.Starred) for it in node.args):
            bound = max(0, len(arguments) - len(node.args))
            arguments, spread = arguments[:bound], [*spread, *arguments[bound:]]
        values = dict(zip(positional, arguments, strict=False))
        names = [*positional, *(it.arg for it in signature.kwonlyargs)]
        for name in names:
            value = values.get(name) or keywords.get(name) or (self.derive(node, spread) if spread else None)
            self.bind(name, value or function.defaults.get(name) or self.make("data", node))
        if signature.vararg:
            rest = self.box(node, arguments[len(positional) :])
            rest.items = list(spread)
            self.bind(signature.vararg.arg, rest)
        if signature.kwarg:
            extra = {Step(False, key): it for key, it in keywords.items() if key and key not in names}
            self.bind(signature.kwarg.arg, self.make("box", node, slots=extra, items=spread))


def _defines(target: Value, name: str) -> bool:
    if target.op == "import" or Step(True, name) in target.slots:
        return True
    return target.op in ("instance", "class") and target.detail.find(name) is not None


def _call_method_of(cls: Class) -> str | None:
    return next((name for name in ("__call__", "forward", "call") if cls.find(name)), None)
