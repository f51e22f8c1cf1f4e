"""Whether a loss is a sum of the terms that a loop collects, in torch or in TensorFlow. Only listed forms count."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from jupyter_gpumem.advisor.source.syntax import assigned_in, first_target, last_name, nodes_of, paths_in

_STACKS = ("stack", "convert_to_tensor")
_SUMS = ("add_n", "reduce_sum", "sum")
_MEANS = ("mean", "reduce_mean")


class Factor(NamedTuple):
    sign: str  # "*" or "/"
    number: ast.expr


class Term(NamedTuple):
    total: str  # the accumulator, as it is written
    expression: ast.expr
    is_list: bool


@dataclass(frozen=True)
class Total:
    """The sum of the terms times some factors, or still the list of them."""

    is_list: bool
    factors: tuple[Factor, ...] = ()
    of_means: bool = False  # each term counts with its mean, if it is more than one number


def term_of(statement: ast.stmt) -> Term | None:
    """What the statement adds to an accumulator."""
    found = None
    match statement:
        case ast.AugAssign(target, ast.Add(), term):
            found = Term(ast.unparse(target), term, False)
        case ast.Assign([target], ast.BinOp(left, ast.Add(), right)):
            terms = (new for old, new in ((left, right), (right, left)) if ast.unparse(old) == ast.unparse(target))
            found = next((Term(ast.unparse(target), added, False) for added in terms), None)
        case ast.Expr(ast.Call(ast.Attribute(target, "append"), [term])):
            found = Term(ast.unparse(target), term, True)
    if found is None or isinstance(found.expression, (ast.List, ast.Tuple, ast.Starred)):
        return None
    return None if found.total in paths_in(found.expression) else found


class Sums:
    def __init__(self, term: Term, is_number: Callable[[ast.expr], bool], own_functions: Collection[str]) -> None:
        """`own_functions` are the names of the user's, so that a `mean` of theirs is not taken for a library's."""
        self._term, self._is_number, self._own = term, is_number, own_functions
        self._known = {term.total: Total(term.is_list)}

    def after(self, statements: list[ast.stmt], loss: ast.expr) -> Total | None:
        """How `loss` follows from the terms once the statements have run. None unless it is their scaled sum."""
        for statement in statements:
            self._follow(statement)
        found = self._form(loss)
        return None if found is None or found.is_list else found

    def _follow(self, statement: ast.stmt) -> None:
        name, found = first_target(statement), None
        match statement:
            case ast.Assign([_], value):
                found = self._form(value)
            case ast.AugAssign(target, operator, value):
                name, found = ast.unparse(target), self._form(ast.BinOp(target, operator, value))
        # An item that is set, or a method that is called for its effect, changes its owner.
        changed = assigned_in(statement)
        changed |= {
            ast.unparse(node.value) for node in nodes_of(ast.Subscript, statement) if ast.unparse(node) in changed
        }
        for call in (node.value for node in nodes_of(ast.Expr, statement) if isinstance(node.value, ast.Call)):
            changed |= {ast.unparse(call.func.value)} if isinstance(call.func, ast.Attribute) else set()
        known = {path: total for path, total in self._known.items() if path not in changed}
        known |= {name: found} if name and found else {}
        self._known = {
            path: total
            for path, total in known.items()
            if changed.isdisjoint(paths_in([x.number for x in total.factors]))
        }

    def _form(self, node: ast.expr) -> Total | None:
        match node:
            case ast.BinOp(left, ast.Div(), right):
                return self._scaled(left, Factor("/", right))
            case ast.BinOp(left, ast.Mult(), right):
                return self._scaled(left, Factor("*", right)) or self._scaled(right, Factor("*", left))
            case ast.Call(function, [] | [_] as arguments, []):
                inner = self._form(arguments[0] if arguments else getattr(function, "value", function))
                name = "" if isinstance(function, ast.Name) and function.id in self._own else last_name(node)
                if inner is None or not inner.is_list or name not in (*_STACKS, *_SUMS, *_MEANS):
                    return None
                length = Factor("/", ast.parse(f"len({self._term.total})", mode="eval").body)
                return Total(name in _STACKS, (length,) * (name in _MEANS), name in _MEANS)
        return self._known.get(ast.unparse(node))

    def _scaled(self, node: ast.expr, factor: Factor) -> Total | None:
        inner = self._form(node)
        is_length = isinstance(factor.number, ast.Call) and last_name(factor.number) == "len"
        is_fixed = is_length or (
            self._known.keys().isdisjoint(paths_in(factor.number)) and self._is_number(factor.number)
        )
        return replace(inner, factors=(*inner.factors, factor)) if inner and not inner.is_list and is_fixed else None
