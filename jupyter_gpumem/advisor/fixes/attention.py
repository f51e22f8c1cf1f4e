"""Replaces attention that is written by hand with torch's fused function, which never builds the table of scores."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.failure import place_of
from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.proof.switches import same_when_fused
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import argument, assigned_in, is_call_of, last_name, names_in, nodes_of
from jupyter_gpumem.model.facts.values import Array, Model, Variables

_COMPARES = re.compile(r"([\w.]*)(\w)(\w),\1(\w)\3->\1\2\4")  # as einsum writes `q @ k.mT`
_MIXES = re.compile(r"([\w.]*)(\w)(\w),\1\3(\w)->\1\2\4")  # and `weights @ v`
_MINUS_INFINITY = re.compile(r"float\('-inf'\)|-float\('inf'\)|-\w+\.inf")
_LOWEST_NUMBER = re.compile(r"torch\.finfo\(.*\)\.min|-torch\.finfo\(.*\)\.max")
_HIGHEST_FILLER = -1e4  # with a higher one, such as the mistyped -1e-9, the masked positions still have weight
_ADDED_AXES = {4: "", 3: "[None]", 2: "[None, None]"}  # the index that turns that many axes into four


@dataclass(frozen=True, kw_only=True)
class _Scores:
    """The way from queries and keys to the weights of the values, as far as it has come."""

    query: ast.expr
    key: ast.expr
    scale: ast.expr | None = None
    mask: str | None = None
    finite_filler: ast.expr | None = None  # what the masked scores are set to, unless that is minus infinity
    dropout: str | None = None
    dropout_layer: str | None = None
    axes: tuple[tuple[int, ...], ...] = ()  # as they are written: the two that are swapped, and that of the softmax
    is_normalized: bool = False
    statements: tuple[ast.Assign, ...] = ()


@dataclass(frozen=True)
class Attention:
    scores: _Scores
    value: ast.expr
    node: ast.expr  # the product of the weights and the values
    statement: ast.stmt


def find_attention(body: list[ast.stmt]) -> Attention | None:
    """The first attention that is written by hand in these consecutive statements."""
    known: dict[str, _Scores] = {}
    for statement in body:
        for node in nodes_of(ast.expr, statement) if isinstance(statement, (ast.Assign, ast.Return)) else ():
            sides = _product(node)
            if sides and (scores := _scores(sides[0], known)) and scores.is_normalized:
                return Attention(scores, value=sides[1], node=node, statement=statement)
        match statement:
            case ast.Assign([ast.Name(name)], value) if scores := _scores(value, known):
                known[name] = replace(scores, statements=(*scores.statements, statement))
    return None


def fuse_attention(draft: Draft, found: Attention, body: list[ast.stmt], axes: int, seen: Variables | None) -> None:
    """`axes` is how many the table has; the fused kernels take four. `seen` is None unless that code was running."""
    scores = found.scores
    _require_self_contained(found, body)
    _require_usual_axes(scores, axes)
    place = place_of(draft.evidence, found.statement)
    draft.need(place, "torch")
    rewrite = draft.at(place)
    replace_node(rewrite, found.node, _fused_call(rewrite, found, axes, seen))
    for statement in scores.statements:
        rewrite.replace_statement(statement)
    has_dropout = _has_dropout_on(scores, place, seen)
    draft.conditions.append(same_when_fused(has_dropout=has_dropout, finite_filler=scores.finite_filler))


def _require_self_contained(attention: Attention, body: list[ast.stmt]) -> None:
    """The statements that compute the scores are removed, and their inputs are read later, at the fused call."""
    scores, last = attention.scores, attention.statement
    own = [*scores.statements, last]
    between = [statement for statement in body[body.index(own[0]) : body.index(last)] if statement not in own]
    after = body[body.index(last) + 1 :]
    in_product = nodes_of(ast.Name, attention.node)
    beside_product = {name.id for name in nodes_of(ast.Name, last) if name not in in_product}
    intermediates = assigned_in(scores.statements)
    if (intermediates - assigned_in(last)) & (names_in([*between, *after]) | beside_product):
        raise CannotRewrite("other code uses the scores or the weights")
    inputs = names_in(scores.statements) - intermediates
    if inputs & assigned_in(between):
        raise CannotRewrite("the queries, the keys or the mask change on the way")
    if intermediates & names_in([scores.query, scores.key]):
        raise CannotRewrite("the queries or the keys change on the way")


def _require_usual_axes(scores: _Scores, axes: int) -> None:
    are_last = [{axis % axes for axis in written} == set(range(axes - len(written), axes)) for written in scores.axes]
    if axes not in _ADDED_AXES or not all(are_last):
        raise CannotRewrite("it does not work on the last two axes")
    if scores.mask and axes != 4:
        raise CannotRewrite("the mask's shape would have to change")


def _fused_call(rewrite: Rewrite, attention: Attention, axes: int, seen: Variables | None) -> str:
    scores, added = attention.scores, _ADDED_AXES[axes]
    text_of = rewrite.operand if added else rewrite.text
    query, key, value = text_of(scores.query), text_of(scores.key), text_of(attention.value)
    scale = ast.unparse(scores.scale) if scores.scale else "1.0"
    if scores.scale and not _is_number(scores.scale, seen):  # `scale=` takes no tensor, such as a learned temperature
        query, scale = f"({rewrite.operand(scores.query)} * ({scale}))", "1.0"
    given = [query + added, key + added, value + added]
    options = {"attn_mask": scores.mask, "dropout_p": scores.dropout, "scale": scale}
    given += [f"{name}={option}" for name, option in options.items() if option]
    removed = added.replace("None", "0")
    return f"torch.nn.functional.scaled_dot_product_attention({', '.join(given)}){removed}"


def _is_number(node: ast.expr, seen: Variables | None) -> bool:
    """The run describes the tensors that the code mentions, so whatever else it mentions is a number."""
    if "torch" in names_in(node):
        return False
    measured = {attribute.value for attribute in nodes_of(ast.Attribute, node) if attribute.attr in ("shape", "size")}
    if seen is None:
        return all(name in measured or name.id == "math" for name in nodes_of(ast.Name, node))
    paths = (part for part in nodes_of(ast.expr, node) if part not in measured)
    return not any(isinstance(seen.get(ast.unparse(path)), Array) for path in paths)


def _has_dropout_on(scores: _Scores, place: Place, seen: Variables | None) -> bool:
    """Code that builds a graph may train at another time, whatever mode the layer is in now."""
    layer = seen.get(scores.dropout_layer or "") if seen else None
    is_off = isinstance(layer, Model) and layer.layer is not None and not layer.layer.is_random
    return scores.dropout is not None and not (is_off and place.no_grad)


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
            return _Scores(query=query, key=key) if _COMPARES.fullmatch(formula.replace(" ", "")) else None
    if sides := _product(node):
        if (transposed := _transposed(sides[1])) is None:
            return None
        key, swapped = transposed
        return _Scores(query=sides[0], key=key, axes=(swapped,))
    if isinstance(node, ast.BinOp):
        return _with_arithmetic(node, known)
    if isinstance(node, ast.Call):
        return _with_call(node, known)
    return None


def _with_call(call: ast.Call, known: dict[str, _Scores]) -> _Scores | None:
    """A softmax, a mask or dropout, each written as `scores.softmax(...)` or as `softmax(scores, ...)`."""
    owner = getattr(call.func, "value", None)
    is_method = owner is not None and _scores(owner, known) is not None
    operand = owner if is_method else argument(call, 0)
    if operand is None or (scores := _scores(operand, known)) is None:
        return None
    start = 0 if is_method else 1  # the position of the first argument after the scores
    first = argument(call, start, "dim", "p")
    if scores.is_normalized:
        is_dropout = "drop" in last_name(call).lower()
        return _with_dropout(scores, call, first, argument(call, start + 1, "training")) if is_dropout else None
    if is_call_of(call, "softmax") and (axis := _integer(first)) is not None:
        return replace(scores, is_normalized=True, axes=(*scores.axes, (axis,)))
    if is_call_of(call, "masked_fill") and len(call.args) == start + 2 and not scores.mask:
        hidden, filler = call.args[start:]
        return _masked(scores, ast.unparse(hidden), filler)
    return None


def _with_dropout(scores: _Scores, call: ast.Call, rate: ast.expr | None, training: ast.expr | None) -> _Scores | None:
    if scores.dropout:
        return None
    if rate is not None:
        text = ast.unparse(rate)
        return replace(scores, dropout=f"{text} if {ast.unparse(training)} else 0.0" if training else text)
    if len(call.args) != 1:
        return None
    layer = ast.unparse(call.func)  # such as `self.dropout`, which has the rate itself
    return replace(scores, dropout=f"{layer}.p if {layer}.training else 0.0", dropout_layer=layer)


def _masked(scores: _Scores, hidden: str, filler: ast.expr) -> _Scores | None:
    if _MINUS_INFINITY.fullmatch(ast.unparse(filler)):
        return replace(scores, mask=f"~({hidden})")
    match filler:
        case ast.UnaryOp(ast.USub(), ast.Constant(int(size) | float(size))):
            is_low = -size <= _HIGHEST_FILLER
        case _:
            is_low = _LOWEST_NUMBER.fullmatch(ast.unparse(filler)) is not None
    return replace(scores, mask=f"~({hidden})", finite_filler=filler) if is_low else None


def _integer(node: ast.expr | None) -> int | None:
    text = ast.unparse(node) if node else ""
    return int(text) if text.removeprefix("-").isdecimal() else None


def _with_arithmetic(node: ast.BinOp, known: dict[str, _Scores]) -> _Scores | None:
    scores = _scores(node.left, known)
    if scores is None or scores.is_normalized or scores.mask or not names_in(node.right).isdisjoint(known):
        return None
    if isinstance(node.op, ast.Add) and not isinstance(node.right, ast.Constant):
        # A mask of booleans would be taken to say which positions count.
        bias = ast.Call(ast.Attribute(node.right, "to"), [ast.Attribute(scores.query, "dtype")], [])
        return replace(scores, mask=ast.unparse(bias))
    if not isinstance(node.op, (ast.Mult, ast.Div)) or scores.scale:
        return None
    factor = node.right if isinstance(node.op, ast.Mult) else ast.BinOp(ast.Constant(1), ast.Div(), node.right)
    return replace(scores, scale=factor)


def _transposed(node: ast.expr) -> tuple[ast.expr, tuple[int, int]] | None:
    """The keys, and the axes that are swapped."""
    match node:
        case ast.Attribute(key, "mT"):
            return key, (-2, -1)
        case ast.Attribute(key, "T") | ast.Call(ast.Attribute(key, "t"), []):
            return key, (0, 1)
        case ast.Call(ast.Attribute(key, "transpose"), [one, other]):
            first, second = _integer(one), _integer(other)
            return None if first is None or second is None else (key, (first, second))
    return None
