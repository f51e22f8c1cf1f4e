"""Finds the call of a library that was running when memory ran out, and has it work in parts."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import Stop, place_of, stops
from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import COMPREHENSIONS, PATHS, nodes_of, own_calls, walk

_BRANCHES = (*COMPREHENSIONS, ast.Lambda, ast.IfExp, ast.BoolOp)  # their parts may run many times, or not at all


class RunningCall(NamedTuple):
    node: ast.Call
    place: Place
    stop: Stop


def running_call(evidence: Evidence, is_wanted: Callable[[ast.Call], bool], what: str) -> RunningCall:
    """In the outermost of the user's frames whose statement has such a call."""
    for stop in stops(evidence):
        calls = [call for call in own_calls(stop.statement) if is_wanted(call)]
        if (span := evidence.facts.span) and stop is stops(evidence)[-1]:
            calls = [call for call in calls if (call.end_lineno, call.end_col_offset) == span[2:]]
        if len(calls) == 1:
            return RunningCall(calls[0], place_of(evidence, stop.statement), stop)
    raise CannotRewrite(f"the source does not show {what}")


def named_arguments(call: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
    """Those that are passed by position get the names of their parameters."""
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    is_unpacked = len(named) < len(call.keywords) or any(isinstance(argument, ast.Starred) for argument in call.args)
    if is_unpacked or len(call.args) > len(parameters):
        raise CannotRewrite("the source does not show all of the call's arguments")
    return dict(zip(parameters, call.args, strict=False)) | named


def gather_in_parts(
    draft: Draft,
    call: RunningCall,
    *,
    result: ast.expr,
    field: str = "",
    arguments: Mapping[str, ast.expr],
    sliced: Sequence[str],
    count: str = "",
    size: int,
    item: str,
    each: str = "{}",
    around: str = "{}",
) -> None:
    """Turn `result`, the call's list or what has that in `field`, into a comprehension over calls for `size` items.

    Each call gets its share of the lists in `sliced`, and of the number `count`. `item` is a name for one of the
    results. `each` and `around` are patterns for what becomes of one of them, and of the whole list.
    """
    rewrite, taken = draft.at(call.place), draft.program.record.notebook.variables
    start, item = rewrite.fresh_name("start", taken), rewrite.fresh_name(item, taken)
    texts = _texts_to_change(draft, call, arguments, sliced, count)
    total = texts[count] if count else f"len({texts[sliced[0]]})"
    for name, text in texts.items():
        if name == count:
            is_even = size == 1 or (total.isdecimal() and int(total) % size == 0)
            text = str(size) if is_even else f"min({size}, {total} - {start})"
        elif name in sliced:
            text += f"[{start} : {start} + {size}]"
        replace_node(rewrite, arguments[name], text)
    if all(node.lineno == node.end_lineno for node in arguments.values()):  # so no line is inside a string
        for line in range(result.lineno, result.end_lineno or 0):
            rewrite.insert((line + 1, 0), "    ")
    indent = " " * rewrite.start(call.place.stmt)[1]
    before, _, after = around.partition("{}")
    lines = (f"{before}[", each.format(item), f"for {start} in range(0, {total}, {size})", f"for {item} in ")
    rewrite.surround(result, f"\n{indent}    ".join(lines), f"{field}\n{indent}]{after}")


def _texts_to_change(
    draft: Draft, call: RunningCall, arguments: Mapping[str, ast.expr], sliced: Sequence[str], count: str
) -> dict[str, str]:
    """The code for the whole of each argument that is shared out or must be computed only once, by parameter."""
    texts = {}
    for name, node in arguments.items():
        # Made anew for each part, `generator=torch.Generator().manual_seed(0)` would give the same images again.
        if nodes_of(ast.Call, node) or (name in sliced and not isinstance(node, PATHS)):
            texts[name] = _computed_once(draft, call, f"all_{name}" if name in sliced else f"shared_{name}", node)
        elif name in sliced or name == count:
            texts[name] = draft.at(call.place).operand(node)
    return texts


def _computed_once(draft: Draft, call: RunningCall, wish: str, node: ast.expr) -> str:
    """Gives the name of a new variable, which is set just before the statement."""
    statement, rewrite = call.place.stmt, draft.at(call.place)
    branches = (part for part in walk(statement) if isinstance(part, _BRANCHES))
    is_in_branch = any(call.node in walk(branch) for branch in branches)
    if is_in_branch or not isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return)):
        raise CannotRewrite("one of its arguments would be computed anew for each part")
    name = rewrite.fresh_name(wish, draft.program.record.notebook.variables)
    rewrite.insert_before(statement, f"{name} = {rewrite.text(node)}")
    return name
