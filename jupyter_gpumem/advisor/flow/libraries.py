"""Evaluates calls into code that the analysis does not enter. Each is judged by its name and by what made its owner."""

from __future__ import annotations

import ast
from abc import abstractmethod

from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.effects import Kind
from jupyter_gpumem.advisor.flow.expressions import ANY_ATTRIBUTE, Expressions, Keywords, constant, constant_key, truth
from jupyter_gpumem.advisor.flow.machine import carried, generators_in, records_in
from jupyter_gpumem.advisor.flow.values import Backward, Call, Op, Partial, Value, either, freeze
from jupyter_gpumem.advisor.source.syntax import is_switched_on
from jupyter_gpumem.model.paths import Step

CHANGES_RECEIVER = vocabulary.ADDS_ITEM | vocabulary.ADDS_ITEMS | {"setdefault"}

_PASSES_OBJECTS_ON = ("builtins", "collections", "copy", "functools", "itertools", "operator", "random")
_MODEL_MAKERS = ("keras.", "tensorflow.", "timm.", "torch.", "torchvision.models.")
_LOADS_OBJECTS = ("pickle.load", "pickle.loads", "torch.load")


class Libraries(Expressions):
    @abstractmethod
    def call_value(self, callee: Value, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value: ...

    def call_object(self, target: Value, node: ast.Call, given: list[Value]) -> Value:
        """Something is called that is neither a function nor a class: a model, a loss, a tokenizer."""
        self.draw([target, *given], node)
        is_layer = target.is_model or vocabulary.makes_layer(target.maker)
        if is_layer:
            self.hand_on("forward", node, given, target.carries | carried(given))
        elif target.maker and not target.is_unseen:
            self._run_library(target.maker, "", node, given, target.carries)
        else:
            self.hand_on("unknown", node, given)
        prepares = not is_layer and vocabulary.never_trains(target.maker) and not target.maker.startswith(_MODEL_MAKERS)
        result = self.derive(node, given, "data" if prepares else "forward")
        result.detail = target.maker
        return result

    def call_foreign_method(
        self, receiver: Value, name: str, node: ast.Call, arguments: list[Value], keywords: Keywords
    ) -> Value:
        given = [*arguments, *keywords.values()]
        self.record.calls.append(Call(f".{name}", node, self.place, receiver, tuple(given)))
        if name not in vocabulary.DRAWS_NOTHING:
            self.draw([receiver, *given], node)
        if name in vocabulary.BACKWARD_METHODS:
            roots = [receiver] if receiver.graph or not arguments else arguments[:1]
            return self._backward("gradient" if name == "gradient" else "backward", node, roots)
        if name in vocabulary.GRAPH_ATTRIBUTES:
            self.hand_on("grad-mode", node, [receiver])
        if name.startswith("register_") and name.endswith("hook"):
            return self._register(node, given)
        if name == "zero_grad" or name in vocabulary.STEPS:
            self.note("clears-grad" if name == "zero_grad" else "step", node, receiver.objects, carried(given))
        for target in receiver.objects if name in vocabulary.OF_A_MODEL and not arguments else ():
            target.is_model |= target.op == "data" and not target.graph
        if any(target.is_model for target in receiver.objects):
            return self._call_model_method(receiver, name, node, given)
        if name in vocabulary.MAKES_LEAF:
            return self.ask_for_gradients(receiver, node)
        if name in vocabulary.REMOVES or (name == "get" and not arguments):
            self.change(receiver, node)
        if name in vocabulary.MAPS and arguments and arguments[0].objects[0].op == "function":
            self._run_method(receiver, name, node, [])
            return self._map(arguments[0], [receiver], node)
        if (result := self._call_container_method(receiver, name, node, arguments)) is not None:
            return result
        is_forward = name == "forward" or name in self.model_names
        if is_forward:
            self.hand_on("forward", node, given)
        else:
            self._run_method(receiver, name, node, given)
        if self._is_discarded(node) and given:  # it is called for its effect, which may be to keep its arguments
            self.put(receiver, None, self.stored(self.derive(node, given), node, _written(node, arguments, 0)))
        elif name.endswith("_") or (self._is_discarded(node) and name not in ("zero_grad", *vocabulary.PLAIN_METHODS)):
            self.change(receiver, node)
        self._write_by_keyword([receiver], keywords, node)
        result = self.derive(
            node, [receiver, *given], "forward" if is_forward else "data", name in vocabulary.CUT_METHODS
        )
        if not is_forward and not result.graph:
            result.maker, result.carries = receiver.objects[-1].maker, receiver.objects[-1].carries | carried(given)
        if name == "prepare" and len(arguments) > 1:  # accelerate gives each back in a wrapper of its own
            for at, argument in enumerate(arguments):
                wrapper = result.slots[Step(False, at)] = self.derive(node, [receiver, argument])
                wrapper.item_of = result
        if name in ("manual_seed", "set_state"):  # each gives back the generator
            result.generators = generators_in([receiver])
        return result

    def _run_method(self, receiver: Value, name: str, node: ast.Call, given: list[Value]) -> None:
        for target in receiver.objects:
            is_plain = name in vocabulary.PLAIN_METHODS or target.graph or target.op == "const"
            if target.op == "class" and name == "apply":  # an autograd Function
                self.hand_on("callback", node, given, carried(filter(None, [target.detail.find("forward")])))
            elif target.op in ("instance", "class") or (target.is_unseen and not is_plain):
                self.hand_on("unknown", node, [receiver, *given])
            elif target.maker and not is_plain:
                self._run_library(target.maker, name, node, given, target.carries, receiver)
            else:
                # What it is, is not known. It may be an object of any class of the user's that has such a method.
                methods = (
                    cls.variables.get(name) for cls in self.record.classes if not target.maker and not target.graph
                )
                if code := carried([target, *given, *filter(None, methods)]):
                    self.hand_on("callback", node, [receiver, *given], code)
                self._note_by_name("torch", name, node)

    def _run_library(
        self, dotted: str, name: str, node: ast.Call, given: list[Value], code: frozenset[ast.AST], *owner: Value
    ) -> None:
        """`name` is a function in the package of `dotted`, or a method of what that made."""
        code |= carried(given)
        self.record.handed |= code
        if not vocabulary.never_trains(dotted):
            self.hand_on("library", node, [*owner, *given], code)
        elif code:
            self.hand_on("callback", node, given, code)
        self._note_by_name(dotted, name, node)

    def _note_by_name(self, dotted: str, name: str, node: ast.Call) -> None:
        package = dotted.partition(".")[0]
        if package in vocabulary.OUTSIDE or name in vocabulary.WRITES_FILES or ".tensorboard" in dotted:
            self.note("outside", node)
        elif package in vocabulary.SHOWING or dotted == "builtins.print":
            self.note("shows", node)
        elif dotted == "time.sleep":
            pass
        elif (
            package in ("albumentations", "time") or "random" in dotted.split(".") or is_switched_on(node, "generator")
        ):
            self.note("random", node)
        elif name in vocabulary.DRAWS or (package == "torchvision" and not name):
            self.note("random" if package != "torch" else "draws", node)

    def _register(self, node: ast.Call, given: list[Value]) -> Value:
        self.record.hooks.append((self.place, carried(given) or frozenset([node])))
        self.record.handed |= carried(given)
        self.note("outside", node)
        return self.make("data", node, cut=True, maker="torch.utils.hooks.RemovableHandle")

    def _write_by_keyword(self, first: list[Value], keywords: Keywords, node: ast.Call) -> None:
        for target in [*first[: is_switched_on(node, "inplace")], *filter(None, map(keywords.get, ("out", "file")))]:
            self.change(target, node)

    def ask_for_gradients(self, tensor: Value, node: ast.AST) -> Value:
        """`x.requires_grad_()` makes each variable that refers to the tensor a leaf from here on."""
        leaf = self.make("leaf", node, [tensor] if tensor.graph else [], graph=True)
        scopes = [self.place.scope.top, *([tensor.place.scope] if tensor.op == "store" and tensor.place else [])]
        objects = {target for target in tensor.objects if target.op != "const"}
        for variables in (scope.variables for scope in dict.fromkeys(scopes)):
            for name in [name for name, value in variables.items() if not objects.isdisjoint(value.objects)]:
                self.write(variables, name, self.stored(leaf, node, None))
        return leaf

    def _call_model_method(self, model: Value, name: str, node: ast.Call, given: list[Value]) -> Value:
        self.record.handed |= carried(given)
        if name in vocabulary.SAME_MODEL:
            self.note("step" if name == "apply" else "mode", node, model.objects, carried(given))
            return model
        if name in vocabulary.WEIGHTS:
            return self.make("leaf", node, (model,), graph=True)
        if name in vocabulary.CHANGES_MODEL or name in CHANGES_RECEIVER:
            self.change(model, node)
        elif name in ("generate", "predict"):
            self.note("draws", node)
        elif name not in (*vocabulary.READS_MODEL, *vocabulary.STEPS, *vocabulary.PLAIN_METHODS, "zero_grad"):
            # One of its layers, or another way into its forward pass. Without an input it can be neither.
            is_unseen = not given or (self._is_discarded(node) and name != "forward" and self._is_unread(model, name))
            self.hand_on("library" if is_unseen else "forward", node, given, carried(given))
            if given:
                return self.derive(node, given, "forward")
        return self.derive(node, [model, *given], cut=True)

    def _is_unread(self, model: Value, name: str) -> bool:
        return name not in self.model_names and any(target.is_unseen for target in model.objects)

    def _call_container_method(
        self, receiver: Value, name: str, node: ast.Call, arguments: list[Value]
    ) -> Value | None:
        is_box = all(target.op == "box" for target in receiver.objects)
        if name in vocabulary.ADDS_ITEM and arguments and (name != "add" or self._is_discarded(node)):
            if not is_box:
                self._run_method(receiver, name, node, arguments)
            self.put(receiver, None, self.stored(arguments[-1], node, _written(node, arguments, -1)))
        elif name in vocabulary.ADDS_ITEMS and is_box and arguments:
            self.put(receiver, None, self.stored(self.element(arguments[0], node), node, _written(node, arguments, 0)))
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
            key = constant_key(arguments[0]) if arguments else None
            return either([self.item(receiver, key, node), *arguments[1:]])
        elif name == "items" and not arguments:
            return self._zip([Value("data", cut=True), receiver], node)
        elif name in ("values", "copy") and is_box:
            return receiver
        else:
            return None
        return constant(None)

    def call_library(self, dotted: str, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value:
        package, name = dotted.partition(".")[0], dotted.rpartition(".")[2]
        given = [*arguments, *keywords.values()]
        self.record.calls.append(Call(dotted, node, self.place, None, tuple(given)))
        if (followed := self._follow_library(dotted, node, arguments, keywords)) is not None:
            return followed
        self._note_library(dotted, node, arguments, keywords)
        if name in vocabulary.CONTAINERS and (not arguments or name == "defaultdict"):
            slots = {
                Step(name == "SimpleNamespace", key): value
                for key, value in keywords.items()
                if key and name != "deque"
            }
            return self.make("box", node, slots=slots, detail=arguments[0] if arguments else None)
        if name in vocabulary.MAKES_LEAF or truth(keywords.get("requires_grad", constant(False))) is not False:
            return self.make("leaf", node, graph=True)
        if dotted == "builtins.print":
            return constant(None)
        cuts = vocabulary.CUT_BUILTINS if package == "builtins" else vocabulary.CUT_METHODS
        op: Op = "forward" if name == "functional_call" else "data"
        # These packages take no tensor that has a graph, but may pick from a list of them.
        has_list = any(target.members and freeze(target).graph for value in given for target in value.objects)
        result = self.derive(node, given, op, cut=(package in vocabulary.CUT_PACKAGES and not has_list) or name in cuts)
        if dotted in vocabulary.GENERATORS:
            result.generators = (result,)
        elif name[:1].isupper() or package == "itertools":  # an object that keeps it, such as a sampler
            result.generators = generators_in(given)
        result.is_model = vocabulary.makes_layer(dotted) or (name == "from_pretrained" and "Model" in dotted)
        result.is_unseen |= (package == "builtins" and name in vocabulary.RUNS_TEXT) or name == "get_ipython"
        # These give back objects that they were given or have read, so nothing is known of what they give.
        is_made = package not in _PASSES_OBJECTS_ON and dotted not in _LOADS_OBJECTS
        if is_made or name in ("Random", "namedtuple", "open"):
            result.maker, result.carries = dotted, carried(given)
        elif not result.cut:
            result.items = records_in(given)
        return result

    def _follow_library(self, dotted: str, node: ast.Call, arguments: list[Value], keywords: Keywords) -> Value | None:
        """The result of a function whose work is known. None for any other."""
        package, name = dotted.partition(".")[0], dotted.rpartition(".")[2]
        if dotted in vocabulary.BACKWARD_FUNCTIONS:
            roots = arguments[:1] or [value for key, value in keywords.items() if key in ("outputs", "tensors", None)]
            return self._backward("gradient" if name == "grad" else "backward", node, roots)
        if not arguments:
            return None
        if dotted in vocabulary.PUSHES_ITEM and len(arguments) >= 2:
            self.put(arguments[0], None, self.stored(arguments[1], node, _written(node, arguments, 1)))
            return constant(None)
        if name in vocabulary.SAME_ITEMS or (name in vocabulary.WRAPS_MODEL and package == "torch"):
            self._note_by_name(dotted, name, node)
            if code := carried(keywords.values()):
                self.hand_on("callback", node, arguments, code)
            return arguments[0]
        if name == "checkpoint":
            result = self.derive(node, [self.call_value(arguments[0], node, arguments[1:], {})])
            result.detail = "checkpoint"
            return result
        if dotted == "functools.partial":
            result = self.derive(node, [*arguments, *keywords.values()])
            result.detail, result.carries = Partial(arguments[0], arguments[1:], keywords), carried(arguments)
            return result
        if name.startswith("register_") and name.endswith("hook"):
            return self._register(node, arguments)
        return self._call_builtin(name, node, arguments) if package == "builtins" else None

    def _note_library(self, dotted: str, node: ast.Call, arguments: list[Value], keywords: Keywords) -> None:
        package, name = dotted.partition(".")[0], dotted.rpartition(".")[2]
        given = [*arguments, *keywords.values()]
        if name not in vocabulary.DRAWS_NOTHING:
            self.draw(given, node)
        if package == "builtins" and name in vocabulary.RUNS_TEXT - {"getattr"}:
            self.hand_on("unknown", node, given)
        elif package == "torch" and name in vocabulary.GRAD_MODE:
            self.note("grad-mode", node)
        elif dotted.startswith(vocabulary.DIFFERENTIATING) or name in vocabulary.DIFFERENTIATING_TOO:
            self.hand_on("library", node, given, carried(given))
        elif name.startswith("clip_grad"):
            self.note("clears-grad", node)
        elif name == "functional_call":
            self.hand_on("forward", node, given, carried(given))
        elif vocabulary.makes_layer(dotted):
            self.record.handed |= carried(given)
            if not name.endswith("Loss"):
                self.note("draws", node)
        elif name not in ("isinstance", "super", "wraps"):
            self._run_library(dotted, name, node, given, frozenset())
        is_for_effect = self._is_discarded(node) and package not in (*vocabulary.SHOWING, "builtins")
        if arguments and (
            name.endswith("_") or name.startswith("heap") or (is_for_effect and name not in vocabulary.WRITES_FILES)
        ):
            self.change(arguments[0], node)
        self._write_by_keyword(arguments, keywords, node)

    def _call_builtin(self, name: str, node: ast.Call, arguments: list[Value]) -> Value | None:
        if name == "map":
            box = self._map(arguments[0], arguments[1:], node)
            self.defer(box, node)
            return box
        if name in ("zip", "enumerate"):
            box = self._zip(arguments if name == "zip" else [Value("data", cut=True), arguments[0]], node)
            box.carries = frozenset[ast.AST]().union(
                *(target.carries for value in arguments for target in value.objects)
            )
            return box
        key = constant_key(arguments[1]) if len(arguments) > 1 else None
        if name == "setattr" and len(arguments) == 3:
            store = self.stored(arguments[2], node, _written(node, arguments, 2))
            self.put(arguments[0], Step(True, key.key) if key else ANY_ATTRIBUTE, store)
            return constant(None)
        if name == "getattr" and key is not None:
            return either([self.attribute(arguments[0], str(key.key), node), *arguments[2:]])
        if name == "getattr":
            self.hand_on("returns", node, arguments[:1])
        if name == "next":
            return self.element(arguments[0], node)
        if name in ("list", "tuple") and (source := arguments[0].objects[0]).op == "box":
            self.use(source, node)
            copy = self.make("box", node, slots=dict(source.slots), items=list(source.items))
            copy.items += [member for other in arguments[0].objects[1:] for member in (other.members or [other])]
            if source.detail == "generator":  # what it yields is stored for the first time here
                self.record.collections.append(copy)
                copy.items = [self.stored(self.element(source, node, turn), node, None) for turn in self.turns(node)]
            return copy
        return None

    def _zip(self, iterables: list[Value], node: ast.Call) -> Value:
        rows = [self.box(node, [self.element(iterable, node, turn) for iterable in iterables]) for turn in (0, 1)]
        return self.make("box", node, items=rows)

    def _map(self, function: Value, iterables: list[Value], node: ast.Call) -> Value:
        box = self.box(node)
        self.record.collections.append(box)
        for turn in self.turns(node):
            result = self.call_value(function, node, [self.element(iterable, node, turn) for iterable in iterables], {})
            box.items.append(self.stored(result, node, None))
        return box

    def _backward(self, kind: Kind, node: ast.Call, roots: list[Value]) -> Value:
        self.record.backwards.append(Backward(self.place, node, tuple(map(freeze, roots))))
        self.note(kind, node, self.record.backwards[-1].roots)
        if kind == "backward":
            return constant(None)
        return self.derive(node, roots, cut=not is_switched_on(node, "create_graph"))

    def _is_discarded(self, node: ast.Call) -> bool:
        return isinstance(self.place.stmt, ast.Expr) and self.place.stmt.value is node


def _written(node: ast.Call, arguments: list[Value], at: int) -> ast.expr | None:
    """The expression of an argument, unless `*` or `partial` has supplied some."""
    is_literal = len(node.args) == len(arguments) and not any(
        isinstance(argument, ast.Starred) for argument in node.args
    )
    return node.args[at] if is_literal and arguments else None
