"""Finds two operands that broadcast to something far larger than either. The caller checks it against the bytes."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from jupyter_gpumem.advisor.shapes.evaluation import Operation
from jupyter_gpumem.advisor.shapes.links import combined, is_new_axis, keys_of, with_type
from jupyter_gpumem.advisor.source.syntax import argument, is_call_of, keyword, walk
from jupyter_gpumem.model.facts.operands import NUMBER, LibraryCall
from jupyter_gpumem.model.facts.values import Array

Side = tuple[ast.expr | None, Array]  # an operand, and where the user's line has it

_LEAST_FACTOR = 8  # by which the result is larger than either operand


@dataclass(frozen=True, kw_only=True)
class Broadcast:
    operation: Operation
    wide: Array  # the operand with more axes
    narrow: Array
    nodes: tuple[ast.expr | None, ast.expr | None]  # of those two
    table: Array
    is_loss: bool
    is_guess: bool = False  # the run has not shown both shapes
    is_prediction: bool = False  # one operand comes from a model with a single output

    @property
    def extra_axis(self) -> int | None:
        """The axis of length 1 without which both operands would have the same shape."""
        shape = self.wide.shape
        for axis in range(1, len(shape)):
            if shape[axis] == 1 and shape[:axis] + shape[axis + 1 :] == self.narrow.shape:
                return -1 if axis == len(shape) - 1 else axis
        return None


def is_by_entry(operation: Operation) -> bool:
    return operation.kind == "elementwise" or "loss" in operation.callee.lower()


def in_library(calls: Sequence[LibraryCall], operation: Operation) -> Iterator[Broadcast]:
    """Only the innermost frame with arrays counts: further out, `fit(X, y)` has a column and a vector too."""
    call = next((call for call in reversed(calls) if call.arrays), None)
    for one, other in combinations(call.arrays.values() if call else (), 2):
        if len(one.shape) == len(other.shape) == 2:  # a column and a row, as an outer product has them
            continue
        sides = [(_node_of(array, calls, operation), array) for array in (one, other)]
        if broadcast := _of(operation, *sides):
            is_loss = broadcast.is_loss or any("loss" in call.function.lower() for call in calls)
            yield replace(broadcast, is_loss=is_loss)


def _node_of(array: Array, calls: Sequence[LibraryCall], operation: Operation) -> ast.expr | None:
    """The argument that the user's line passed it as."""
    called = (call for call in calls if call.function == operation.callee or call.owner == operation.callee != "")
    for call in called:
        for position, name in enumerate(call.parameters):
            if call.arrays.get(name) == array and isinstance(operation.node, ast.Call):
                return argument(operation.node, position, name)
    return next((node for node, operand in operation.operands if operand.shape == array.shape), None)


def in_source(operations: Iterable[Operation]) -> Iterator[Broadcast]:
    """Where the variables show both operands."""
    for operation in operations:
        for sides in combinations(operation.operands, 2):
            if broadcast := _of(operation, *sides):
                yield broadcast


def inferred(operations: Iterable[Operation], lengths: Iterable[int] = ()) -> Iterator[Broadcast]:
    """A column against a vector, where the variables show one of them or neither."""
    for operation in filter(is_by_entry, operations):
        options: list[tuple[Side, Side]] = []
        match operation.operands, operation.unknown:
            case [(node, known)], [unknown] if known.shape and known.shape[1:] in ((), (1,)):
                shape = known.shape[:1] if known.shape[1:] else (*known.shape, 1)
                options = [((node, known), (unknown, replace(known, shape=shape)))]
            case [], [_, _]:
                vectors = [replace(NUMBER, shape=(length,)) for length in lengths]
                options = [((None, replace(vector, shape=(*vector.shape, 1))), (None, vector)) for vector in vectors]
        for sides in options:
            if broadcast := _of(operation, *sides):
                yield replace(broadcast, is_guess=True)


def of_predictions(operations: Sequence[Operation]) -> Iterator[Broadcast]:
    """The unknown operand comes from a model with one output, whose own layers are far narrower than the table."""
    for broadcast in inferred(operations):
        inside = set(walk(broadcast.operation.unknown))
        for model in (operation.model for operation in operations if operation.model and operation.node in inside):
            if model.out_features == 1 and not model.convolves and 2 * model.matrix_sides < broadcast.table.shape[0]:
                yield replace(broadcast, is_prediction=True)


def _of(operation: Operation, *sides: Side) -> Broadcast | None:
    (wide_node, wide), (narrow_node, narrow) = sorted(sides, key=lambda side: -len(side[1].shape))
    table = combined(wide, narrow)
    if table is None or wide.is_frame or narrow.is_frame:
        return None
    if math.prod(table.shape) < _LEAST_FACTOR * max(1, math.prod(wide.shape), math.prod(narrow.shape)):
        return None
    if isinstance(operation.node, ast.Compare):
        table = with_type(table, "bool")
    is_loss = "loss" in operation.callee.lower()
    return Broadcast(
        operation=operation, wide=wide, narrow=narrow, nodes=(wide_node, narrow_node), table=table, is_loss=is_loss
    )


def has_new_axis(node: ast.expr) -> bool:
    """Whether the expression itself makes a column or a row."""
    if is_call_of(node, "reshape", "t", "view") or keyword(node, "keepdim") or keyword(node, "keepdims"):
        return True
    if isinstance(node, ast.Subscript):
        return any(map(is_new_axis, keys_of(node)))
    return without_new_axis(node) is not node or (isinstance(node, ast.Attribute) and node.attr == "T")


def without_new_axis(node: ast.expr) -> ast.expr:
    """`a`, for `a[:, None]`, `a.unsqueeze(1)` or `np.expand_dims(a, 1)`."""
    match node:
        case ast.Call(ast.Attribute(_, "expand_dims"), [owner, *_]):
            return owner
        case ast.Call(ast.Attribute(_, "unsqueeze"), [owner, _]):  # `torch.unsqueeze(a, 1)`
            return owner
        case ast.Call(ast.Attribute(owner, "unsqueeze")):
            return owner
        case ast.Subscript(owner):
            others = [key for key in keys_of(node) if not is_new_axis(key)]
            if len(others) < len(keys_of(node)) and all(ast.unparse(key) in (":", "...") for key in others):
                return owner
    return node
