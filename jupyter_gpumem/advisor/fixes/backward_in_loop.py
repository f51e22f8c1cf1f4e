"""Moves backward into the loop. That is exact only for a loss that is a sum, so this refuses any other."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.program import Keep
from jupyter_gpumem.advisor.flow.values import Backward, freeze, upstream
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import last_name

Factor = tuple[str, ast.expr]  # "*" or "/", and a number
Form = tuple[bool, tuple[Factor, ...]]  # whether the terms have been added up yet, and what scales them


@dataclass
class _Layout:
    """The statements of one optimizer step."""

    loop: ast.For | ast.While
    keep: ast.stmt
    backward: ast.stmt
    before: list[ast.stmt]  # of the loop, in its block
    between: list[ast.stmt]  # from the end of the sum to backward
    after: list[ast.stmt]  # of backward, in its block
    window: ast.If | None  # the `if` that takes a step every so many items


def move_backward_into_loop(draft: Draft, keep: Keep, backward: Backward, scalar: bool) -> None:
    """`scalar` says that the held tensors are single numbers."""
    layout = _layout(draft, keep, backward)
    rewrite = draft.at(keep.place)
    total, term, is_list = _term(layout.keep)
    if is_list and not scalar:
        raise CannotRewrite("a term is more than one number")
    _require_no_other_terms(draft, term, backward)
    factors = _factors(draft, layout, total, is_list)
    changing = {total, *_assigned([layout.loop, *layout.between])}
    late = [it for it in factors if not changing.isdisjoint(_mentioned(it[1]))]
    scale = "".join(f" {sign} {rewrite.operand(number)}" for sign, number in factors if (sign, number) not in late)

    if isinstance(term, ast.Name):
        name = term.id
        rewrite.insert_before(layout.keep, f"({name}{scale}).backward()" if scale else f"{name}.backward()")
        rewrite.call_method(term, ".detach()")
    else:
        name = rewrite.fresh_name("part", keep.place.scope.top.variables)
        start, end = rewrite.start(layout.keep), rewrite.end(layout.keep)
        bare = rewrite.start(term)[0] == rewrite.end(term)[0] or isinstance(term, ast.Call)
        rewrite.replace(start, rewrite.start(term), f"{name} = " + "(" * (not bare))
        rewrite.replace(rewrite.end(term), end, ")" * (not bare))
        add = f"{total}.append({name}.detach())" if is_list else f"{total} += {name}.detach()"
        if isinstance(layout.keep, ast.Assign):
            add = f"{total} = {total} + {name}.detach()"
        rewrite.insert_after(layout.keep, f"({name}{scale}).backward()" if scale else f"{name}.backward()", add)
    rewrite.replace_statement(layout.backward, *_scale_gradients(rewrite, layout, late, keep))
    _clear_gradients_in_time(rewrite, layout, total)


def _layout(draft: Draft, keep: Keep, backward: Backward) -> _Layout:
    turn, statement = keep.turn, backward.place.stmt
    if turn is None or not isinstance(turn.loop, (ast.For, ast.While)) or turn.loop.orelse:
        raise CannotRewrite("there is no loop statement")
    if not keep.place.scope.calls == turn.place.scope.calls == backward.place.scope.calls:
        raise CannotRewrite("the sum and backward are in different functions")
    loop, block, at = turn.loop, backward.place.block, backward.place.block.index(statement)
    before = turn.place.block[: turn.place.block.index(loop)]
    window = backward.place.outer.stmt if backward.place.outer else None
    if block is turn.place.block and at > len(before):
        layout = _Layout(loop, keep.place.stmt, statement, before, block[len(before) + 1 : at], block[at + 1 :], None)
    elif isinstance(window, ast.If) and window in loop.body and block is window.body and not window.orelse:
        layout = _Layout(loop, keep.place.stmt, statement, before, block[:at], block[at + 1 :], window)
    else:
        raise CannotRewrite("backward is neither after the loop nor at the end of a window")
    others = [it for it in draft.program.record.backwards if it.node is not backward.node and not it.supposed]
    in_the_way = [it for it in loop.body if it is not layout.window] + layout.between
    if (
        any(outer.stmt in (loop, *layout.between) for it in others for outer in it.place.chain())
        or any(it.place.block is turn.place.block for it in others)
        or any(isinstance(it, (ast.Continue, ast.Return, ast.Break)) for x in layout.between for it in ast.walk(x))
        or _calls(in_the_way, "step")
        or _calls([it for it in loop.body if it is not layout.window], "zero_grad")
    ):
        raise CannotRewrite("other steps of training are in the way")
    return layout


def _require_no_other_terms(draft: Draft, term: ast.expr, backward: Backward) -> None:
    """Anything that joins the sum by another statement, or that it starts from, would lose its gradient."""
    terms = {it.origin or it for it in draft.program.record.values[term]}
    rest = upstream(backward.roots, lambda it: it.graph and (it.origin or it) not in terms)
    if any(it.op in ("forward", "leaf") for it in rest):
        raise CannotRewrite("the sum has other terms")


def _term(statement: ast.stmt) -> tuple[str, ast.expr, bool]:
    """The accumulator, what is added to it, and whether it is a list."""
    match statement:
        case ast.AugAssign(op=ast.Add(), target=target, value=term) if not isinstance(term, ast.List):
            return ast.unparse(target), term, False
        case ast.Assign(targets=[target], value=ast.BinOp(op=ast.Add(), left=left, right=right)):
            for old, term in ((left, right), (right, left)):
                if ast.unparse(old) == ast.unparse(target) and ast.unparse(target) not in _mentioned(term):
                    return ast.unparse(target), term, False
        case ast.Expr(ast.Call(ast.Attribute(value=target, attr="append"), args=[term])):
            return ast.unparse(target), term, True
    raise CannotRewrite("the statement does not add a term")


def _factors(draft: Draft, layout: _Layout, total: str, is_list: bool) -> tuple[Factor, ...]:
    """The numbers by which the sum is scaled on its way to backward. Raises unless that is all that happens to it."""
    forms: dict[str, Form | None] = {total: (not is_list, ())}
    length = ast.parse(f"len({total})", mode="eval").body

    def is_number(node: ast.expr) -> bool:
        return not any(freeze(value).graph for value in draft.program.record.values[node])

    def form(node: ast.expr) -> Form | None:
        match node:
            case ast.BinOp(op=ast.Div() | ast.Mult()) if is_number(node.right) and (inner := form(node.left)):
                return (True, (*inner[1], ("/" if type(node.op) is ast.Div else "*", node.right))) if inner[0] else None
            case ast.BinOp(op=ast.Mult()) if is_number(node.left) and (inner := form(node.right)):
                return (True, (*inner[1], ("*", node.left))) if inner[0] else None
            case ast.Call(args=[] | [_], keywords=[]) if last_name(node) in ("sum", "mean", "stack"):
                operand = node.args[0] if node.args else getattr(node.func, "value", node.func)
                inner, name = form(operand), last_name(node)
                if inner is None or inner[0]:
                    return None
                return (name != "stack", (*inner[1], ("/", length)) if name == "mean" else inner[1])
        return forms.get(ast.unparse(node))

    for statement in layout.between:
        if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            forms[ast.unparse(statement.targets[0])] = form(statement.value)
        elif isinstance(statement, ast.AugAssign):
            forms[ast.unparse(statement.target)] = form(ast.BinOp(statement.target, statement.op, statement.value))
        else:
            forms.update(dict.fromkeys(_assigned([statement])))
    match layout.backward:
        case ast.Expr(ast.Call(ast.Attribute(value=loss, attr="backward"), args=[], keywords=[])):
            if (found := form(loss)) and found[0]:
                return found[1]
    raise CannotRewrite("the loss is not a sum of the terms")


def _scale_gradients(rewrite: Rewrite, layout: _Layout, late: list[Factor], keep: Keep) -> list[str]:
    """A divisor that is known only at the end, such as a count of tokens, is applied to the gradients."""
    if not late:
        return []
    steps = [it for it in layout.after if _is_call(it, "step") and "sched" not in ast.unparse(it).lower()]
    optimizer = ast.unparse(steps[0].value.func.value) if len(steps) == 1 else None  # type: ignore[attr-defined]
    if not _calls([*layout.before, *layout.between, *layout.after], "zero_grad") or optimizer is None:
        raise CannotRewrite("it is not clear which gradients belong to this step")
    group, weight = (rewrite.fresh_name(it, keep.place.scope.top.variables) for it in ("group", "weight"))
    scaled = [f"\t\t\t{weight}.grad {sign}= {ast.unparse(number)}" for sign, number in late]
    header = [f"for {group} in {optimizer}.param_groups:", f'\tfor {weight} in {group}["params"]:']
    return [*header, f"\t\tif {weight}.grad is not None:", *scaled]


def _clear_gradients_in_time(rewrite: Rewrite, layout: _Layout, total: str) -> None:
    """Gradients now arrive during the loop, so `zero_grad` must come before it."""
    clears = [it for it in layout.between if _calls([it], "zero_grad")]
    if not all(_is_call(it, "zero_grad") for it in clears):
        raise CannotRewrite("gradients are cleared on a condition")
    for statement in clears:
        rewrite.insert_before(layout.loop, rewrite.text(statement))
        rewrite.replace_statement(statement)
    if layout.window is None:
        return
    if clears:
        rewrite.insert_after(layout.window.body[-1], *map(rewrite.text, clears))
    # The terms of a last, incomplete window were thrown away with the accumulator. Their gradients must go too.
    if total in _assigned(layout.before) and not isinstance(layout.window.test, ast.BoolOp):
        clears = clears or [it for it in layout.after if _is_call(it, "zero_grad")]
        if not clears:
            raise CannotRewrite("gradients are not cleared in the window")
        rewrite.insert_after(layout.loop, *(f"{rewrite.text(it)}  # drop an incomplete window" for it in clears))


def _is_call(statement: ast.stmt, name: str) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == name


def _calls(statements: list[ast.stmt], name: str) -> bool:
    return any(isinstance(it, ast.Call) and last_name(it) == name for x in statements for it in ast.walk(x))


def _mentioned(node: ast.AST) -> set[str]:
    return {ast.unparse(it) for it in ast.walk(node) if isinstance(it, (ast.Name, ast.Attribute, ast.Subscript))}


def _assigned(statements: list[ast.stmt]) -> set[str]:
    """What the statements bind, or change through a method that is called for its effect."""
    nodes = [it for statement in statements for it in ast.walk(statement)]
    bound = {ast.unparse(it) for it in nodes if isinstance(getattr(it, "ctx", None), ast.Store)}
    effects = (it.value.func for it in nodes if isinstance(it, ast.Expr) and isinstance(it.value, ast.Call))
    return bound | {ast.unparse(it.value) for it in effects if isinstance(it, ast.Attribute)}
