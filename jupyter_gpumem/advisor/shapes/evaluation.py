"""Goes through expressions in Python's own order, and lists each operation with the shape of its result."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from jupyter_gpumem.advisor.shapes import calls
from jupyter_gpumem.advisor.source.syntax import last_name, own_expressions, root_name
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.facts.values import Array, Model, Shape, Variables
from jupyter_gpumem.sizing import shapes
from jupyter_gpumem.sizing.shapes import ITEM_BYTES

Kind = Literal["elementwise", "product", "lookup", "reduction", "move", "model", "call"]
Functions = Mapping[str, tuple[Code, ast.FunctionDef]]

_PACKAGES = {"torch": "torch", "F": "torch", "nn": "torch", "np": "numpy", "numpy": "numpy"}
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_NAMES: dict[type, str] = {
    ast.Add: "an addition",
    ast.Sub: "a subtraction",
    ast.Mult: "a multiplication",
    ast.Div: "a division",
    ast.Pow: "a power",
    ast.MatMult: "a matrix product",
}
_DEEPEST_CALLS = 3
_DEEPEST_NESTING = 60


@dataclass(frozen=True, eq=False)
class Operation:
    kind: Kind
    name: str  # in words
    node: ast.expr
    code: Code
    operands: tuple[tuple[ast.expr, Array], ...]
    result: Array | None
    model: Model | None = None  # that it calls
    axes: Shape = ()  # that a reduction takes away, counted from the first


class Evaluation:
    """A value is an `Array`, a `Model`, an integer, a string, a tuple of those, or None where it is not known."""

    def __init__(self, code: Code, variables: Variables, functions: Functions, depth: int = 0) -> None:
        self._code, self._functions, self._depth = code, functions, depth
        self._variables: dict[str, Any] = dict(variables)
        self._nesting = 0
        self.operations: list[Operation] = []

    def run(self, statements: Iterable[ast.stmt]) -> Any:
        """Gives what the first `return` returns. A variable whose shape is known keeps it."""
        for statement in statements:
            values = list(map(self.value, own_expressions(statement)))
            match statement:
                case ast.Return():
                    return values[0] if values else None
                case ast.Assign([ast.Name(name)]) if self._depth or name not in self._variables:
                    self._variables[name] = values[0]
                case ast.With(body=body) if self._depth:
                    if (result := self.run(body)) is not None:
                        return result
        return None

    def value(self, node: ast.expr | None) -> Any:
        if node is None or self._nesting > _DEEPEST_NESTING:
            return None
        self._nesting += 1
        try:
            return self._value(node)
        finally:
            self._nesting -= 1

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and self._is_variable(node):
            return self._variables[ast.unparse(node)]
        match node:
            case ast.Constant(value):
                return value if type(value) in (int, bool, str) else None
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.value, items))
            case ast.UnaryOp(op, operand):
                value = self.value(operand)
                return -value if type(value) is int and isinstance(op, ast.USub) else value
            case ast.BinOp(left, op, right):
                return self._binary(node, type(op), left, right)
            case ast.Compare(left, [op], [right]):
                return self._binary(node, type(op), left, right)
            case ast.Attribute(owner, name):
                return _attribute(self.value(owner), name)
            case ast.Subscript():
                return self._subscript(node)
            case ast.Call():
                return self._call(node)
            case ast.Name(name):
                return {"float": "float64", "int": "int64", "bool": "bool"}.get(name)
            case ast.Lambda():
                return None
        for inner in ast.iter_child_nodes(node):
            self.value(inner if isinstance(inner, ast.expr) else None)
        return None

    def _is_variable(self, node: ast.expr) -> bool:
        return bool(root_name(node)) and ast.unparse(node) in self._variables

    def _note(self, kind: Kind, name: str, node: ast.expr, given: Iterable[tuple[ast.expr, Any]], result: Any) -> Any:
        operands = tuple((at, it) for at, it in given if isinstance(it, Array))
        self.operations.append(Operation(kind, name, node, self._code, operands, _array(result)))
        return result

    def _binary(self, node: ast.expr, op: type, left: ast.expr, right: ast.expr) -> Any:
        one, other = self.value(left), self.value(right)
        if type(one) is int and type(other) is int:
            is_division = op is ast.FloorDiv and other != 0
            return _ARITHMETIC[op](one, other) if op in _ARITHMETIC else one // other if is_division else None
        arrays, result = [it for it in (one, other) if isinstance(it, Array)], None
        if op is ast.MatMult:
            result = calls.combined(arrays, shapes.product(one.shape, other.shape)) if len(arrays) == 2 else None
        elif arrays:  # an operand that is not known is taken for a number
            result = calls.combined(arrays, shapes.broadcast(*(it.shape for it in arrays)))
        if result and isinstance(node, ast.Compare):
            result = calls.with_type(result, "bool")
        name = _NAMES.get(op, "a comparison" if isinstance(node, ast.Compare) else "an operation on each element")
        kind: Kind = "product" if op is ast.MatMult else "elementwise"
        return self._note(kind, name, node, [(left, one), (right, other)], result)

    def _subscript(self, node: ast.Subscript) -> Any:
        whole = self.value(node.value)
        keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if type(whole) is tuple:
            at = self.value(node.slice)
            return whole[at] if type(at) is int and -len(whole) <= at < len(whole) else None
        if not isinstance(whole, Array) or whole.is_frame:
            return None
        rest, shape, lookups = list(whole.shape), list[int](), list[tuple[ast.expr, Array]]()
        for number, key in enumerate(keys):
            if is_new_axis(key):
                shape.append(1)
            elif ast.unparse(key) == "...":
                count = len(rest) - sum(not is_new_axis(it) for it in keys[number + 1 :])
                shape, rest = shape + rest[:count], rest[count:]
            elif not rest:
                return None
            elif isinstance(key, ast.Slice):
                if (length := self._slice_length(key, rest.pop(0))) is None:
                    return None
                shape.append(length)
            elif isinstance(index := self.value(key), Array) and index.dtype != "bool" and not lookups:
                shape, rest, lookups = shape + list(index.shape), rest[1:], [(key, index)]
            elif type(index) is int:
                rest.pop(0)
            else:
                return None
        result = replace(whole, shape=(*shape, *rest))
        return (
            self._note("lookup", "a lookup of rows", node, [(node.value, whole), *lookups], result)
            if lookups
            else result
        )

    def _slice_length(self, key: ast.Slice, size: int) -> int | None:
        written = (key.lower, key.upper, key.step)
        start, stop, step = bounds = list(map(self.value, written))
        if any(it and type(bound) is not int for it, bound in zip(written, bounds, strict=True)):
            return None
        return len(range(size)[start : stop : step or 1])

    def _call(self, node: ast.Call) -> Any:
        name, callee = last_name(node), self._variables.get(ast.unparse(node.func)) if root_name(node) else None
        owner = node.func.value if isinstance(node.func, ast.Attribute) and callee is None else None
        receiver = self.value(owner)
        given = [(it, self.value(it)) for it in node.args]
        named = {it.arg: self.value(it.value) for it in node.keywords if it.arg}
        if isinstance(callee, Model):
            return self._run_model(
                node, callee, [*given, *((it.value, named.get(it.arg or "")) for it in node.keywords)]
            )
        if isinstance(node.func, ast.Name) and name in self._functions and self._depth < _DEEPEST_CALLS:
            return self._run_function(*self._functions[name], [it for _, it in given], named)
        if owner is not None and isinstance(receiver, Array):
            given.insert(0, (owner, receiver))
        values = [it for _, it in given]
        result = calls.result_of(name, _PACKAGES.get(root_name(owner), ""), values, named)
        if name in calls.VIEWS or name in ("len", "size"):
            return result
        self._note(_kind_of(name), f"`{name}()`" if name else "a call", node, given, result)
        if name in calls.REDUCTIONS and isinstance(result, Array) and (shape := values[0].shape):
            axes = tuple(it % len(shape) for it in calls.axes_of(name, values, named, shape) or ())
            self.operations[-1] = replace(self.operations[-1], axes=axes)
        return replace(result, shape=()) if name in calls.LOSSES and result else result

    def _run_model(self, node: ast.Call, model: Model, given: list[tuple[ast.expr, Any]]) -> Any:
        arrays = [it for _, it in given if isinstance(it, Array)]
        if not model.parameters and len(arrays) == 2 and model.kind.endswith("Loss"):
            result = calls.result_of("mse_loss", "", arrays, {})
            self._note("elementwise", f"the loss `{model.kind}`", node, given, result)
            return replace(arrays[0], shape=())
        result = calls.output_of(model, arrays[0]) if arrays else None
        self._note("model", f"a call of `{model.kind}`", node, given, result)
        self.operations[-1] = replace(self.operations[-1], model=model)
        return result

    def _run_function(self, code: Code, function: ast.FunctionDef, given: list[Any], named: dict[str, Any]) -> Any:
        inner = Evaluation(code, {}, self._functions, self._depth + 1)
        names = [it.arg for it in (*function.args.posonlyargs, *function.args.args)]
        inner._variables = dict(zip(names, given, strict=False)) | named
        result = inner.run(function.body)
        self.operations += inner.operations
        return result


def is_new_axis(key: ast.expr) -> bool:
    return ast.unparse(key) == "None" or last_name(key) == "newaxis"


def _array(value: object) -> Array | None:
    return value if isinstance(value, Array) else None


def _attribute(owner: Any, name: str) -> Any:
    if not isinstance(owner, Array):
        return name if name in ITEM_BYTES else None
    if name in ("T", "mT"):
        return calls.combined([owner], owner.shape[::-1] if name == "T" else shapes.swapped(owner.shape, -1, -2))
    if name == "values" and owner.library == "pandas":
        return Array(owner.shape, "float64", 8)
    return owner.shape if name == "shape" else owner if name in ("data", "logits") else None


def _kind_of(name: str) -> Kind:
    kinds: dict[Kind, frozenset[str]] = {
        "elementwise": calls.PAIRED,
        "product": calls.PRODUCTS | {"cdist", "einsum", "outer"},
        "reduction": calls.REDUCTIONS,
        "move": calls.MOVES,
    }
    return next((kind for kind, names in kinds.items() if name in names), "call")
