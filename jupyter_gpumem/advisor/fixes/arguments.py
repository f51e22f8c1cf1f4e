"""Changes the arguments of a call."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import keyword

_LONGEST_LINE = 110


def replace_node(rewrite: Rewrite, node: ast.expr, text: str) -> None:
    rewrite.replace(rewrite.start(node), rewrite.end(node), text)


def set_keyword(rewrite: Rewrite, call: ast.Call, name: str, value: str) -> None:
    """A new keyword gets a line of its own where the last argument has one."""
    if (old := keyword(call, name)) is not None:
        replace_node(rewrite, old, value)
        return
    if any(named.arg is None for named in call.keywords):
        raise CannotRewrite(f"`**` may already pass `{name}`")
    given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if not given:
        rewrite.insert(rewrite.parentheses(call)[1], f"{name}={value}")
        return
    last = max(given, key=rewrite.end)
    line, column = rewrite.start(last)
    is_alone = line > call.lineno and all(argument is last or rewrite.end(argument)[0] < line for argument in given)
    closing = rewrite.parentheses(call)[1]
    has_comma = rewrite.has_comma(rewrite.end(last), closing)
    if is_alone and has_comma and closing[0] > rewrite.end(last)[0]:
        rewrite.insert((closing[0], 0), f"{' ' * column}{name}={value},\n")
    elif rewrite.end(last)[1] + len(name + value) > _LONGEST_LINE:
        rewrite.insert(rewrite.end(last), f",\n{' ' * min(map(rewrite.start, given))[1]}{name}={value}")
    else:
        rewrite.insert(rewrite.end(last), f", {name}={value}")


def remove_keyword(rewrite: Rewrite, call: ast.Call, name: str) -> None:
    given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    given.sort(key=rewrite.start)
    position = next(
        position
        for position, argument in enumerate(given)
        if isinstance(argument, ast.keyword) and argument.arg == name
    )
    if position == 0:
        raise CannotRewrite(f"`{name}` is the first argument")
    rewrite.replace(rewrite.end(given[position - 1]), rewrite.end(given[position]), "")
