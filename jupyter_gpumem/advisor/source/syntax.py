"""Small questions about a syntax tree."""

from __future__ import annotations

import ast

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def has_yield(node: ast.AST) -> bool:
    if isinstance(node, FunctionNode):
        return False
    return isinstance(node, (ast.Yield, ast.YieldFrom)) or any(map(has_yield, ast.iter_child_nodes(node)))


def last_name(node: ast.expr) -> str:
    """`no_grad` for `torch.no_grad()`."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
