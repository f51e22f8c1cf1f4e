"""Which of the notebook's variables each cell reads, itself or through the functions that it can run.

It goes by names, and not by the flow of values, so that it covers every cell and errs toward "read".
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import FunctionNode, called_names, has_yield, root_name, words
from jupyter_gpumem.model.evidence import Code

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_READ_NAMES_IN_TEXT = words("eval exec globals locals query vars")
_MAGIC_LINE = re.compile(r"(?m)^\s*(?:[\w, ]+=\s*)?[%!](?!%?gpumem).*")


class Use(NamedTuple):
    cell: Code
    read: frozenset[str]
    bound: frozenset[str]


def uses(cells: Sequence[Code], plain_data: Collection[str]) -> list[Use]:
    """For each of the user's cells. The variables in `plain_data` are known to hold no function."""
    leads_to: defaultdict[str, set[str]] = defaultdict(set)  # the names that using a name may read
    makers: set[str] = set()  # classes, and functions whose result can run their code later
    found = []
    for cell in (it for it in cells if it.execution_count and not is_own_command(it.text)):
        parsed = parse(cell.text)
        read = _words(" ".join(_MAGIC_LINE.findall(cell.text)) if parsed else cell.text)
        bound: set[str] = set()
        for statement in _simple_statements(parsed.tree.body if parsed else []):
            if isinstance(statement, _DEFINITIONS):
                leads_to[statement.name] = _names_in(statement)
                makers.update([statement.name] * _gives_code(statement))
                read.update(*map(_names_in, statement.decorator_list))
                continue
            names, targets = _names_in(statement), _targets(statement)
            read |= names
            bound |= {it.id for it in ast.walk(statement) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}
            called = called_names(statement) - makers
            code = {it for it in names - called if it in leads_to}.union(*map(_names_in, _deferred(statement)))
            for target in targets.difference(plain_data) if code else ():
                leads_to[target] |= code
        found.append(Use(cell, frozenset(_closure(read, leads_to)), frozenset(bound)))
    return found


def _simple_statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Definitions, and the other statements, with a block's head apart from its body."""
    pending = list(body)[::-1]
    while pending:
        node = pending.pop()
        if (
            isinstance(node, _DEFINITIONS)
            or not (hasattr(node, "body") or isinstance(node, ast.Match))
            or isinstance(node, ast.expr)
        ):
            yield node
        else:
            pending += list(ast.iter_child_nodes(node))[::-1]


def _names_in(node: ast.AST) -> set[str]:
    """Those that it reads from the notebook. A function's own variables are left out."""
    found: set[str] = set()
    pending: list[tuple[ast.AST, frozenset[str]]] = [(node, frozenset())]
    reads_text = not _READ_NAMES_IN_TEXT.isdisjoint(called_names(node))
    while pending:
        it, own = pending.pop()
        if isinstance(it, FunctionNode):
            pending += [(default, own) for default in (*it.args.defaults, *it.args.kw_defaults) if default]
            own |= _locals_of(it)
        if isinstance(it, ast.AugAssign):
            found |= {root_name(it.target)} - own
        elif isinstance(it, ast.Name) and isinstance(it.ctx, ast.Load) and it.id not in own:
            found.add(it.id)
        elif reads_text and isinstance(it, ast.Constant) and isinstance(it.value, str):
            found |= _words(it.value)
        pending += [(child, own) for child in ast.iter_child_nodes(it)]
    return found


def _locals_of(function: FunctionNode) -> set[str]:
    own = {it.arg for it in ast.walk(function.args) if isinstance(it, ast.arg)}
    shared: set[str] = set()
    pending = list(ast.iter_child_nodes(function))
    for node in pending:
        if isinstance(node, ast.Global):
            shared.update(node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif not isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.comprehension)):
            pending += ast.iter_child_nodes(node)
    return own - shared


def _gives_code(definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    """A plain function may also give an object of one of the user's classes, which have capitals."""
    inner = (it for statement in definition.body for it in ast.walk(statement))
    makes_objects = any(it[:1].isupper() for it in called_names(definition))
    is_lazy = isinstance(definition, ast.ClassDef) or any(map(has_yield, definition.body))
    return (
        is_lazy or makes_objects or any(isinstance(it, (*_DEFINITIONS, ast.Lambda, ast.GeneratorExp)) for it in inner)
    )


def _deferred(statement: ast.AST) -> list[ast.AST]:
    return [it for it in ast.walk(statement) if isinstance(it, (ast.Lambda, ast.GeneratorExp))]


def _targets(statement: ast.AST) -> set[str]:
    """The variables that it binds or may put something into."""
    stored = {root_name(it) for it in ast.walk(statement) if isinstance(getattr(it, "ctx", None), ast.Store)}
    receivers = (
        it.func for it in ast.walk(statement) if isinstance(it, ast.Call) and isinstance(it.func, ast.Attribute)
    )
    return stored | set(map(root_name, receivers))


def _closure(names: set[str], leads_to: defaultdict[str, set[str]]) -> set[str]:
    pending = list(names)
    for name in pending:
        new = leads_to.get(name, set()) - names
        names |= new
        pending += new
    return names


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
