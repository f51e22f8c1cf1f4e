"""Whether a loss is a sum of the terms that a loop collects, in torch or in TensorFlow. Only listed forms count."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from jupyter_gpumem.advisor.source.names import bound_by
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
class ScaledSum:
    """The sum of the terms times some factors, or still the list of them."""

    is_list: bool
    factors: tuple[Factor, ...] = ()
    of_means: bool = False  # each term counts with its mean, if it is more than one number


def term_of(statement: ast.stmt) -> Term | None:
    """What the statement adds to an accumulator."""
    term = _addition_in(statement)
    if term is None or isinstance(term.expression, (ast.List, ast.Tuple, ast.Starred)):
        return None
    return None if term.total in paths_in(term.expression) else term


def _addition_in(statement: ast.stmt) -> Term | None:
    match statement:
        case ast.AugAssign(target, ast.Add(), added):
            return Term(ast.unparse(target), added, is_list=False)
        case ast.Assign([target], ast.BinOp(left, ast.Add(), right)):
            total = ast.unparse(target)
            if ast.unparse(left) == total:
                return Term(total, right, is_list=False)
            if ast.unparse(right) == total:
                return Term(total, left, is_list=False)
        case ast.Expr(ast.Call(ast.Attribute(target, "append"), [added])):
            return Term(ast.unparse(target), added, is_list=True)
    return None


class Sums:
    def __init__(self, term: Term, is_number: Callable[[ast.expr], bool], own_functions: Collection[str]) -> None:
        """`own_functions` names the user's functions, so that a `mean` of theirs is not taken for a library's."""
        self._term, self._is_number, self._own = term, is_number, own_functions
        self._known = {term.total: ScaledSum(term.is_list)}

    def after(self, statements: list[ast.stmt], loss: ast.expr) -> ScaledSum | None:
        """How `loss` follows from the terms once the statements have run. None unless it is their scaled sum."""
        for statement in statements:
            self._follow(statement)
        total = self._form(loss)
        return None if total is None or total.is_list else total

    def _follow(self, statement: ast.stmt) -> None:
        name, result = first_target(statement), None
        match statement:
            case ast.Assign([_], value):
                result = self._form(value)
            case ast.AugAssign(target, operator, value):
                name, result = ast.unparse(target), self._form(ast.BinOp(target, operator, value))
        changed = _changed_by(statement)
        known = {path: total for path, total in self._known.items() if path not in changed}
        if name and result:
            known[name] = result
        self._known = {path: total for path, total in known.items() if changed.isdisjoint(_paths_in_factors(total))}

    def _form(self, node: ast.expr) -> ScaledSum | None:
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
                if name not in _MEANS:
                    return ScaledSum(is_list=name in _STACKS)
                by_length = Factor("/", ast.parse(f"len({self._term.total})", mode="eval").body)
                return ScaledSum(is_list=False, factors=(by_length,), of_means=True)
        return self._known.get(ast.unparse(node))

    def _scaled(self, node: ast.expr, factor: Factor) -> ScaledSum | None:
        inner = self._form(node)
        is_fixed = self._is_fixed(factor.number)
        if inner is None or inner.is_list or not is_fixed:
            return None
        return replace(inner, factors=(*inner.factors, factor))

    def _is_fixed(self, number: ast.expr) -> bool:
        """Whether it is a length, or a plain number that is not computed from the terms."""
        if isinstance(number, ast.Call) and last_name(number) == "len":
            return True
        return self._known.keys().isdisjoint(paths_in(number)) and self._is_number(number)


def _changed_by(statement: ast.stmt) -> set[str]:
    """An item that is set, or a method that is called for its effect, changes its owner."""
    assigned = assigned_in(statement) | bound_by(statement)
    owners = [node.value for node in nodes_of(ast.Subscript, statement) if ast.unparse(node) in assigned]
    for node in nodes_of(ast.Expr, statement):
        if isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
            owners.append(node.value.func.value)
    return assigned | set(map(ast.unparse, owners))


def _paths_in_factors(total: ScaledSum) -> set[str]:
    return paths_in([factor.number for factor in total.factors])
