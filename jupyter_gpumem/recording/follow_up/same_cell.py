"""Whether a cell is a new run of an earlier one, and with which change. Not every front end sends a cell's id."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from enum import IntEnum
from functools import lru_cache

from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.model.evidence import Code

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|#.*|\w+|\S""")
_NUMBER = re.compile(r"\b\d\w*( \. \d\w*)?")
_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ALIKE = 0.6
_MOST_COMPARED = 2000  # tokens
_LONGEST_LINE = 2000


class Change(IntEnum):
    NONE = 0  # comments and spacing are none
    NUMBERS = 1  # a loop that leaks for fewer steps still leaks
    CODE = 2
    OFFERED = 3  # the edit of a fix


@lru_cache(maxsize=64)
def code_lines(text: str) -> tuple[str, ...]:
    """With their indents, and without comments, blank lines or `%%gpumem`."""
    found = []
    for line in text.splitlines():
        tokens = [it for it in _TOKEN.findall(line[:_LONGEST_LINE]) if it[0] != "#"]
        if tokens and tokens[:3] != ["%", "%", "gpumem"]:
            found.append(" " * (len(line) - len(line.lstrip())) + " ".join(tokens))
    return tuple(found)


def contains(text: str, part: str) -> bool:
    whole, inner = ("\n".join(["", *code_lines(it), ""]) for it in (text, part))
    return bool(inner.strip()) and inner in whole


def change_between(old: str, new: str) -> Change:
    if code_lines(old) == code_lines(new):
        return Change.NONE
    first, second = ([_NUMBER.sub("0", line) for line in code_lines(it)] for it in (old, new))
    return Change.NUMBERS if first == second else Change.CODE


def is_run_of(old: Code, new: Code) -> bool:
    if old.cell_id and new.cell_id:
        return old.cell_id == new.cell_id or code_lines(old.text) == code_lines(new.text)
    if {line.strip() for line in code_lines(old.text)} <= {line.strip() for line in code_lines(new.text)}:
        return True
    return is_alike(old.text, new.text) and not bound_names(old.text).isdisjoint(bound_names(new.text))


def is_alike(one: str, other: str) -> bool:
    first, second = (" ".join(code_lines(it)).split()[:_MOST_COMPARED] for it in (one, other))
    matcher = SequenceMatcher(None, first, second)
    return matcher.quick_ratio() >= _ALIKE and matcher.ratio() >= _ALIKE


def fills(text: str, name: str) -> bool:
    """Whether it binds the name, and does more than empty it."""
    if name not in text or name not in bound_names(text):
        return False
    emptied = re.compile(rf"\s*({name} = (None|0|\[ \]|\{{ \}}|\w+ \( \))|del .*)")
    return any(name in line.split() and not emptied.fullmatch(line) for line in code_lines(text))


@lru_cache(maxsize=64)
def bound_names(text: str) -> frozenset[str]:
    """The notebook's variables that a cell sets."""
    parsed = parse(text)
    return frozenset(_bound(parsed.tree)) if parsed else frozenset()


def _bound(tree: ast.AST) -> Iterator[str]:
    nodes = [tree]
    while nodes:
        node = nodes.pop()
        if isinstance(node, _DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, _SCOPES):
            nodes += ast.iter_child_nodes(node)
