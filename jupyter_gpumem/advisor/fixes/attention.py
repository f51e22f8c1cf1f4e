"""Replaces attention that is written by hand with torch's fused function, which never builds the table of scores."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.failure import place_of
from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import argument, assigned_in, is_call_of, last_name, names_in, nodes_of

_SWAPS_LAST_AXES = {("-2", "-1"), ("-1", "-2"), ("2", "3"), ("3", "2"), ("1", "2"), ("2", "1")}
_COMPARES = re.compile(r"([\w.]*)(\w)(\w),\1(\w)\3->\1\2\4")  # as einsum writes `q @ k.mT`
_MIXES = re.compile(r"([\w.]*)(\w)(\w),\1\3(\w)->\1\2\4")  # and `weights @ v`
_LARGE_NEGATIVE = ("-inf", "-1e", "-1000", "finfo", "-math.inf", "-torch.inf", "-float(")


@dataclass(frozen=True)
class _Scores:
    """The way from queries and keys to the weights of the values, as far as it has come."""

    query: ast.expr
    key: ast.expr
    scale: str = "1.0"
    mask: str | None = None
    dropout: str | None = None
    is_normalized: bool = False
    statements: tuple[ast.Assign, ...] = ()


@dataclass(frozen=True)
class Attention:
    scores: _Scores
    value: ast.expr
    node: ast.expr  # the product of the weights and the values
    statement: ast.stmt


def find_attention(body: list[ast.stmt]) -> Attention | None:
    """Among statements that follow each other."""
    known: dict[str, _Scores] = {}
    for statement in body:
        for node in nodes_of(ast.expr, statement) if isinstance(statement, (ast.Assign, ast.Return)) else ():
            sides = _product(node)
            if sides and (scores := _scores(sides[0], known)) and scores.is_normalized:
                return Attention(scores, sides[1], node, statement)
        match statement:
            case ast.Assign([ast.Name(name)], value) if scores := _scores(value, known):
                known[name] = replace(scores, statements=(*scores.statements, statement))
    return None


def fuse_attention(draft: Draft, found: Attention, body: list[ast.stmt], axes: int) -> None:
    """`axes` is how many the table has. The fused kernels take four."""
    scores = found.scores
    own = [*scores.statements, found.statement]
    between = [it for it in body[body.index(own[0]) : body.index(found.statement)] if it not in own]
    names = assigned_in(scores.statements) - assigned_in(found.statement)
    after = body[body.index(found.statement) + 1 :]
    outside = [it for it in nodes_of(ast.Name, found.statement) if it not in nodes_of(ast.Name, found.node)]
    if names & (names_in([*between, *after]) | {it.id for it in outside}):
        raise CannotRewrite("other code uses the scores or the weights")
    if assigned_in([*between, *scores.statements]) & names_in([scores.query, scores.key]) or axes not in (2, 3, 4):
        raise CannotRewrite("the queries or the keys change on the way")
    if scores.mask and axes != 4:
        raise CannotRewrite("the mask's shape would have to change")
    place = place_of(draft.evidence, found.statement)
    draft.need(place, "torch")
    rewrite, added = draft.at(place), {4: "", 3: "[None]", 2: "[None, None]"}[axes]
    given = [
        rewrite.operand(it) + added if added else rewrite.text(it) for it in (scores.query, scores.key, found.value)
    ]
    options = {"attn_mask": scores.mask, "dropout_p": scores.dropout, "scale": scores.scale}
    given += [f"{name}={it}" for name, it in options.items() if it]
    call = f"torch.nn.functional.scaled_dot_product_attention({', '.join(given)})"
    replace_node(rewrite, found.node, call + added.replace("None", "0"))
    for statement in scores.statements:
        rewrite.replace_statement(statement)


def _product(node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    match node:
        case ast.BinOp(left, ast.MatMult(), right) | ast.Call(ast.Attribute(_, "matmul" | "bmm"), [left, right]):
            return left, right
        case ast.Call(ast.Attribute(left, "matmul" | "bmm"), [right]):
            return left, right
        case ast.Call(ast.Attribute(_, "einsum"), [ast.Constant(str(formula)), left, right]) if _MIXES.fullmatch(
            formula.replace(" ", "")
        ):
            return left, right
    return None


def _scores(node: ast.expr, known: dict[str, _Scores]) -> _Scores | None:
    if isinstance(node, ast.Name):
        return known.get(node.id)
    match node:
        case ast.Call(ast.Attribute(_, "einsum"), [ast.Constant(str(formula)), query, key]):
            return _Scores(query, key) if _COMPARES.fullmatch(formula.replace(" ", "")) else None
    if sides := _product(node):
        return _Scores(sides[0], keys) if (keys := _transposed(sides[1])) else None
    if isinstance(node, ast.BinOp):
        return _with_arithmetic(node, known)
    if not isinstance(node, ast.Call):
        return None
    owner = getattr(node.func, "value", None)
    is_method = owner is not None and _scores(owner, known) is not None
    operand = owner if is_method else argument(node, 0)
    if operand is None or (scores := _scores(operand, known)) is None:
        return None
    first, second = (argument(node, at - is_method, *names) for at, names in ((1, ("dim", "p")), (2, ("training",))))
    text = ast.unparse(first) if first else ""
    if is_call_of(node, "softmax") and text in ("-1", "3") and not scores.is_normalized:
        return replace(scores, is_normalized=True)
    if is_call_of(node, "masked_fill") and second and not (scores.mask or scores.is_normalized):
        filler = ast.unparse(second)
        return replace(scores, mask=f"~({text})") if any(it in filler for it in _LARGE_NEGATIVE) else None
    if "drop" not in last_name(node).lower() or not scores.is_normalized or scores.dropout:
        return None
    if first is None:  # a layer
        layer = ast.unparse(node.func)
        return replace(scores, dropout=f"{layer}.p if {layer}.training else 0.0") if len(node.args) == 1 else None
    return replace(scores, dropout=f"{text} if {ast.unparse(second)} else 0.0" if second else text)


def _with_arithmetic(node: ast.BinOp, known: dict[str, _Scores]) -> _Scores | None:
    scores = _scores(node.left, known)
    if scores is None or scores.is_normalized or scores.mask or not names_in(node.right).isdisjoint(known):
        return None
    if isinstance(node.op, ast.Add):
        return replace(scores, mask=ast.unparse(node.right))
    if not isinstance(node.op, (ast.Mult, ast.Div)) or scores.scale != "1.0" or "torch" in names_in(node.right):
        return None
    factor = node.right if isinstance(node.op, ast.Mult) else ast.BinOp(ast.Constant(1), ast.Div(), node.right)
    return replace(scores, scale=ast.unparse(factor))


def _transposed(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Attribute(key, "mT" | "T"):
            return key
        case ast.Call(ast.Attribute(key, "transpose"), [one, other]):
            return key if (ast.unparse(one), ast.unparse(other)) in _SWAPS_LAST_AXES else None
    return None
