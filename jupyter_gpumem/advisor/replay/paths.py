"""Paths name a variable or a part of it, so that an edit to one key does not outdate what reads another."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from jupyter_gpumem.advisor.source.syntax import nodes_of

Path = tuple[str, ...]  # a variable, then its attributes and constant keys: `cfg["train"].rate` has three steps


def path_of(node: ast.AST | None) -> Path:
    """Empty unless the node is a name, followed by attributes and constant keys."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(str(key) | int(key))):
            start = path_of(owner)
            return (*start, str(key)) if start else ()
    return ()


def owner_of(node: ast.AST) -> Path:
    """The longest path that it starts with: `log["loss"]` for `log["loss"][phase].append`."""
    while not path_of(node) and isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = getattr(node.func, "value", node.func) if isinstance(node, ast.Call) else node.value
    return path_of(node)


def viewed_by(node: ast.AST | None) -> Path:
    """What `X` or `X[i : i + 64]` shares its memory with."""
    if isinstance(node, ast.Subscript) and nodes_of(ast.Slice, node.slice):
        return path_of(node.value)
    return path_of(node)


def is_within(path: Path, outer: Path) -> bool:
    return path[: len(outer)] == outer


def overlaps(path: Path, others: Iterable[Path]) -> bool:
    return any(is_within(path, other) or is_within(other, path) for other in others)
