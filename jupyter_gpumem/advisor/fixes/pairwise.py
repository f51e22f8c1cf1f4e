"""Rewrites a sum over a table of all pairs, so that the table is never built whole."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.failure import place_of, statement_with
from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.shapes.evaluation import Operation, is_new_axis
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import PATHS, first_target, is_call_of, keyword, last_name, mentions, nodes_of


def has_new_axis(node: ast.expr) -> bool:
    """Whether the expression itself makes a column or a row."""
    return _without_new_axis(node) is not node or is_call_of(node, "reshape", "view") or last_name(node) in ("T", "t")


def use_cdist(draft: Draft, difference: Operation, reduction: Operation) -> None:
    table, node = difference.result, reduction.node
    if table is None or reduction.result is None or not isinstance(getattr(difference.node, "op", None), ast.Sub):
        raise CannotRewrite("it is not a distance")
    axes = len(table.shape)
    if axes < 3 or reduction.axes != (axes - 1,) or len(reduction.result.shape) == axes or "16" in table.dtype:
        raise CannotRewrite("it is not a distance")
    rows, columns = sorted(difference.operands, key=lambda it: len(it[1].shape) < 3 or it[1].shape[-2] != 1)
    is_crossed = len(rows[1].shape) == axes and rows[1].shape[-2] == 1 and (1, *columns[1].shape)[-3] == 1
    is_plain = all(_without_new_axis(at) is not at or len(it.shape) == 2 for at, it in (rows, columns))
    if not is_crossed or not is_plain or not table.is_floating:
        raise CannotRewrite("the source does not show the two sets of points")
    first, last = (statement_with(reduction.code, it) for it in (difference.node, node))
    place = place_of(draft.evidence, last)
    form = _distance(
        node, reduction.operands[0][0], difference.node if first is last else _only_use(first, difference.node, place)
    )
    draft.need(place, "torch")
    rewrite = draft.at(place)
    points = ", ".join(rewrite.text(_without_new_axis(it)) for it, _ in (rows, columns))
    replace_node(rewrite, node, form.format(points))
    if first is not last:
        rewrite.replace_statement(first)


def _only_use(statement: ast.stmt, value: ast.expr, user: Place) -> ast.expr:
    """Of a name that the statement just above gives to the value."""
    at = user.block.index(user.stmt)
    is_named = isinstance(statement, ast.Assign) and statement.value is value and user.block[at - 1 : at] == [statement]
    uses = mentions(user.block[at:], first_target(statement) or "") if is_named else []
    if len(uses) != 1:
        raise CannotRewrite("other code uses the differences")
    return uses[0]


def in_blocks(draft: Draft, reduction: Operation, operations: list[Operation], rows: int) -> None:
    node, (_, table) = reduction.node, reduction.operands[0]
    if 0 in reduction.axes or (table.library == "torch" and last_name(node) in ("min", "max")):
        raise CannotRewrite("the blocks' results could not simply be joined")
    inner = set(nodes_of(ast.expr, node))
    made = {it.node for it in operations if it.node in inner and it.result and it.result.shape == table.shape}
    operands = [it for operation in operations if operation.node in made for it in operation.operands]
    sources = {at for at, it in operands if at not in made and len(it.shape) == len(table.shape) and it.shape[0] > 1}
    source = _without_new_axis(sources.pop()) if len(sources) == 1 and made else None
    if not isinstance(source, PATHS) or any(it.shape == table.shape and at not in made for at, it in operands):
        raise CannotRewrite("the table is built in another statement, or its rows come from several operands")
    place = place_of(draft.evidence, statement_with(reduction.code, node))
    is_short = table.library != "torch" and draft.program.is_imported(place, "np", "numpy")
    if not is_short:
        draft.need(place, "torch" if table.library == "torch" else "numpy")
    join = "np.concatenate" if is_short else "torch.cat" if table.library == "torch" else "numpy.concatenate"
    rewrite = draft.at(place)
    start = rewrite.fresh_name("start")
    rewrite.insert(rewrite.end(source), f"[{start} : {start} + {rows}]")
    rewrite.surround(node, f"{join}([", f" for {start} in range(0, len({rewrite.text(source)}), {rows})])")


def _distance(call: ast.expr, operand: ast.expr, difference: ast.expr) -> str:
    """The call that takes its place, with `{}` for the points."""
    if is_call_of(call, "norm") and operand is difference:
        order = keyword(call, "p") or keyword(call, "ord")
        is_named = (
            isinstance(call, ast.Call)
            and (keyword(call, "dim") or keyword(call, "axis"))
            and all(it is operand for it in call.args)
        )
        if is_named:
            return "torch.cdist({}" + (f", p={ast.unparse(order)})" if order else ")")
    elif is_call_of(call, "sum"):
        match operand:
            case (
                ast.BinOp(inner, ast.Pow(), ast.Constant(2))
                | ast.Call(ast.Attribute(inner, "pow"), [ast.Constant(2)])
                | ast.Call(ast.Attribute(_, "pow"), [inner, ast.Constant(2)])
                | ast.Call(ast.Attribute(inner, "square"), [])
                | ast.Call(ast.Attribute(_, "square"), [inner])
            ) if inner is difference:
                return "torch.cdist({}).square()"
            case ast.Call(ast.Attribute(inner, "abs"), []) | ast.Call(ast.Attribute(_, "abs"), [inner]) if (
                inner is difference
            ):
                return "torch.cdist({}, p=1)"
    raise CannotRewrite("it is not a distance")


def _without_new_axis(node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(ast.Attribute(owner, "unsqueeze"), [_]) | ast.Call(ast.Attribute(_, "expand_dims"), [owner, *_]):
            return owner
        case ast.Subscript(owner, key):
            keys = key.elts if isinstance(key, ast.Tuple) else [key]
            if sum(map(is_new_axis, keys)) == 1 and all(
                is_new_axis(it) or ast.unparse(it) in (":", "...") for it in keys
            ):
                return owner
    return node
