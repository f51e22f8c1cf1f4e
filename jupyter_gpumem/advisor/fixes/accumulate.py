"""Makes a training loop add up the gradients of several batches before each step of its optimizer."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.batch_sizes import BatchSize, leading_to
from jupyter_gpumem.advisor.analyses.failure import place_of, stops
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import (
    argument,
    called_names,
    is_call_of,
    keyword,
    last_name,
    names_in,
    nodes_of,
)

_UPDATES = ("step", "update", "unscale_", "clip_grad_norm_", "clip_grad_value_", "zero_grad")
_PASS_THROUGH = ("enumerate", "tqdm", "progress_bar")


def accumulate(draft: Draft, setting: BatchSize, times: int) -> None:
    """It changes nothing unless the whole loop has a form that it knows."""
    evidence = draft.evidence
    loop = next((it.loop for it in reversed(stops(evidence)) if it.loop and "backward" in called_names(it.loop)), None)
    if loop is None:
        raise CannotRewrite("the loop and its backward pass are in different functions")
    backward, updates, clears = _parts(loop)
    rewrite = draft.at(place_of(evidence, loop))
    loss = _loss(backward)
    is_over_batches = any(setting.value in it.objects for it in leading_to(evidence, [loop.iter]))
    if is_over_batches:
        _count_batches(draft, rewrite, loop, updates, clears, times)
    else:
        _repeat_passes(rewrite, loop, updates[0], clears, times)
    if not _is_sum(draft, loss):
        is_receiver = any(loss is getattr(it.func, "value", None) for it in nodes_of(ast.Call, backward))
        is_tight = isinstance(loss, (ast.Name, ast.Attribute, ast.Subscript, ast.Call))
        opening, closing = ("", f" / {times}") if is_tight else ("(", f") / {times}")
        rewrite.surround(loss, *((f"({opening}", f"{closing})") if is_receiver and is_tight else (opening, closing)))


def _parts(loop: ast.For) -> tuple[ast.stmt, list[ast.stmt], list[ast.stmt]]:
    """The backward pass, the statements that update the weights, and the others that clear the gradients."""

    def is_update(statement: ast.stmt) -> bool:
        return isinstance(statement, ast.Expr) and is_call_of(statement.value, *_UPDATES)

    body = loop.body
    backwards = [it for it in body if "backward" in called_names(it)]
    if len(backwards) != 1 or not isinstance(backwards[0], ast.Expr) or loop.orelse:
        raise CannotRewrite("the loop does not have exactly one plain backward pass")
    later = body[body.index(backwards[0]) + 1 :]
    start = next((at for at, it in enumerate(later) if is_update(it)), len(later))
    end = next((at for at, it in enumerate(later) if at > start and not is_update(it)), len(later))
    updates = later[start:end]
    clears = [it for it in body if it not in updates and is_update(it) and "zero_grad" in called_names(it)]
    rest = [it for it in body if it not in (*updates, *clears)]
    if (
        "step" not in called_names(updates)
        or called_names(rest) & {"step", "zero_grad"}
        or nodes_of(ast.Continue, rest)
    ):
        raise CannotRewrite("the optimizer's calls do not stand together after the backward pass")
    return backwards[0], updates, clears


def _loss(statement: ast.stmt) -> ast.expr:
    """Of `loss.backward()`, `scaler.scale(loss).backward()` and `accelerator.backward(loss)`."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Attribute(_, "scale"), [loss]), "backward"), [])):
            return loss
        case ast.Expr(ast.Call(ast.Attribute(loss, "backward"), []) | ast.Call(ast.Attribute(_, "backward"), [loss])):
            return loss
    raise CannotRewrite("the backward pass has an unusual form")


def _is_sum(draft: Draft, loss: ast.expr) -> bool:
    """The gradients of a sum over samples add up as they are."""
    made = [it.node for value in draft.program.record.values.get(loss, [])[-1:] for it in value.objects]
    makers = [
        it.node for node in made if isinstance(node, ast.Call) for it in leading_to(draft.evidence, [node.func])[:3]
    ]
    reductions = (keyword(it, "reduction") for it in (*made, *makers))
    return any(is_call_of(it, "sum") for it in made) or any(it and ast.unparse(it) == "'sum'" for it in reductions)


def _count_batches(
    draft: Draft, rewrite: Rewrite, loop: ast.For, updates: list[ast.stmt], clears: list[ast.stmt], times: int
) -> None:
    """The last batches get their step too, even if they are fewer."""
    batches, number = loop.iter, None
    if is_call_of(batches, "enumerate") and isinstance(batches, ast.Call) and isinstance(loop.target, ast.Tuple):
        start = argument(batches, 1, "start")
        first = ast.unparse(start) if start else "0"
        index = rewrite.text(loop.target.elts[0])
        number = {"0": f"({index} + 1)", "1": index}.get(first) if index != "_" else None
    if number is None:
        number = rewrite.fresh_name("batch_number", draft.program.record.notebook.variables)
        is_bare = isinstance(loop.target, ast.Tuple) and not rewrite.text(loop.target).startswith("(")
        rewrite.surround(loop.target, f"{number}, " + "(" * is_bare, ")" * is_bare)
        rewrite.surround(loop.iter, "enumerate(", ", 1)")
    while is_call_of(batches, *_PASS_THROUGH) and isinstance(batches, ast.Call) and batches.args:
        batches = batches.args[0]
    makers = [it.node for value in draft.program.record.values.get(batches, [])[-1:] for it in value.objects]
    is_sized = is_call_of(batches, "range") or (
        isinstance(batches, ast.Name) and all(is_call_of(it, "DataLoader") for it in makers)
    )
    is_last = f" or {number.strip('()')} == len({rewrite.text(batches)})" if is_sized else ""
    rewrite.wrap(updates, f"if {number} % {times} == 0{is_last}:")
    cleared = [rewrite.text(it) for it in clears]
    for statement in clears:
        rewrite.replace_statement(statement)
    if cleared:
        rewrite.insert_before(loop, *cleared)
        rewrite.insert_after(updates[-1], *(f"\t{it}" for it in cleared))
    if not is_sized:
        rewrite.insert_after(loop, f"if {number} % {times}:", *(f"\t{rewrite.text(it)}" for it in (*updates, *clears)))


def _repeat_passes(rewrite: Rewrite, loop: ast.For, update: ast.stmt, clears: list[ast.stmt], times: int) -> None:
    """For a loop that counts steps, and draws a batch in each."""
    before = loop.body[: loop.body.index(update)]
    passes = [it for it in before if it not in clears]
    if not names_in(loop.target).isdisjoint(names_in(passes)) or last_name(loop.iter) not in (
        "range",
        "tqdm",
        "trange",
    ):
        raise CannotRewrite("the source does not show how the loop takes its batches")
    early = [it for it in clears if it in before[before.index(passes[0]) :]]
    for statement in early:
        rewrite.replace_statement(statement)
    rewrite.insert_before(passes[0], *map(rewrite.text, early))
    rewrite.wrap(passes, f"for {rewrite.fresh_name('_')} in range({times}):")
