"""Which of the notebook's variables each cell makes, fills and reads, itself or through the functions that it can run.

It goes by names, and not by the flow of values, so that it covers every cell and errs toward "read".
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jupyter_gpumem.advisor.source.graphs import reachable
from jupyter_gpumem.advisor.source.identifiers import names_in_magics
from jupyter_gpumem.advisor.source.lasting_calls import FITS
from jupyter_gpumem.advisor.source.names import assigned_by, declared_global, free_names, locals_of, walk_scope
from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import (
    DEFINITIONS,
    Nodes,
    called_names,
    has_yield,
    is_switched_on,
    keyword,
    nodes_of,
    root_name,
    walk,
    words,
)
from jupyter_gpumem.model.evidence import Code

Function = ast.FunctionDef | ast.AsyncFunctionDef

_FITS = FITS | {"fit_transform"}  # a fitted scaler is worth keeping too
_FILLS = words(
    "add append appendleft extend fill insert load_state_dict load_weights put set_weights setdefault update"
)
_DEEPEST_CALL = 3


@dataclass(kw_only=True)
class CellUse:
    """What one cell does with the notebook's variables."""

    cell: Code
    needed: set[str] = field(default_factory=set)  # all that it names, also below the line at which it failed
    read: set[str] = field(default_factory=set)
    made: dict[str, None] = field(default_factory=dict)  # in order, those bound to something new
    filled: set[str] = field(default_factory=set)  # changed, or computed from their old value
    fitted: set[str] = field(default_factory=set)

    @property
    def count(self) -> int:
        return self.cell.execution_count or 0


def uses(cells: Sequence[Code], plain_data: Collection[str] = ()) -> list[CellUse]:
    """For each of the user's cells. The variables in `plain_data` are known to hold no function."""
    notebook = _Notebook(plain_data)
    return [notebook.add(cell) for cell in cells if cell.execution_count and not is_own_command(cell.text)]


def names_read(cells: Sequence[Code], statements: Nodes) -> set[str]:
    """The notebook's variables that the statements may read after those cells, also through functions."""
    notebook = _Notebook(())
    for cell in cells:
        notebook.add(cell)
    return notebook.closure(free_names(statements))


class _Notebook:
    """What the cells so far have defined."""

    def __init__(self, plain_data: Collection[str]) -> None:
        self._plain_data = plain_data
        self._leads_to: defaultdict[str, set[str]] = defaultdict(set)  # the names that using a name may read
        self._makers: set[str] = set()  # classes, and functions whose result can run their code later
        self._functions: dict[str, Function] = {}

    def add(self, cell: Code) -> CellUse:
        use, parsed = CellUse(cell=cell), parse(cell.text)
        use.needed = names_in_magics(cell.text)
        use.read = set() if cell.stopped_at == 0 else set(use.needed)
        for top in parsed.tree.body if parsed else []:
            has_loop = any(isinstance(node, (ast.For, ast.While)) for node in walk_scope(top))
            for statement in _simple_statements([top]):
                # In a loop, the lines below the one that failed may have run in an earlier turn. This errs
                # toward "read" more than `Place.has_run`, which asks only about the loops around a statement.
                line = top.lineno if has_loop else getattr(statement, "lineno", top.lineno)
                has_begun = cell.stopped_at is None or line <= cell.stopped_at
                if isinstance(statement, DEFINITIONS):
                    names, assigned = self._define(statement), assigned_by(statement.body)
                else:
                    names, assigned = self._link(statement), assigned_by(statement)
                use.needed |= names | assigned
                if has_begun:
                    use.read |= names
                    if not isinstance(statement, DEFINITIONS):
                        self._note_changes(statement, use)
        use.needed, use.read = self.closure(use.needed), self.closure(use.read)
        return use

    def closure(self, names: set[str]) -> set[str]:
        return set(reachable(names, lambda name: self._leads_to.get(name, ())))

    def _define(self, definition: Function | ast.ClassDef) -> set[str]:
        """Gives the names that the definition itself reads."""
        self._leads_to[definition.name] = free_names(definition)
        if _gives_code(definition):
            self._makers.add(definition.name)
        if not isinstance(definition, ast.ClassDef):
            self._functions[definition.name] = definition
        return free_names(definition.decorator_list)

    def _link(self, statement: ast.AST) -> set[str]:
        """Notes the code that it puts into variables, and gives the names that it reads."""
        names, called = free_names(statement), called_names(statement) - self._makers
        deferred = (node for node in ast.walk(statement) if isinstance(node, (ast.Lambda, ast.GeneratorExp)))
        code = {name for name in names - called if name in self._leads_to}.union(*map(free_names, deferred))
        for target in _possible_keepers(statement).difference(self._plain_data) if code else ():
            self._leads_to[target] |= code
        return names

    def _note_changes(self, statement: ast.AST, use: CellUse) -> None:
        changes = self._changes(statement, frozenset())
        use.filled |= changes.filled
        use.fitted |= changes.fitted
        stop = use.cell.stopped_at
        if stop and getattr(statement, "lineno", 0) <= stop <= getattr(statement, "end_lineno", 0):
            return  # it failed before it could assign
        use.made |= changes.made

    def _changes(self, node: ast.AST, callers: frozenset[str]) -> CellUse:
        """The changes of a statement or a function's body, with those of the functions that it calls."""
        changes = CellUse(cell=Code(""))
        for inner in walk_scope(node.body if isinstance(node, Function) else node):
            if isinstance(inner, (ast.Attribute, ast.Subscript)) and isinstance(inner.ctx, ast.Store):
                changes.filled.add(root_name(inner))
            elif isinstance(inner, ast.Call):
                self._note_call(inner, changes, callers)
        if not isinstance(node, Function):
            bound = assigned_by(node)
            changes.filled |= bound & free_names(node)
            changes.made |= dict.fromkeys(sorted(bound - free_names(node)))
            if isinstance(value := getattr(node, "value", None), ast.Call) and _method_of(value) == "fit":
                changes.fitted |= bound  # `model = Ridge().fit(X, y)`
        return changes

    def _note_call(self, call: ast.Call, changes: CellUse, callers: frozenset[str]) -> None:
        method, receiver = _method_of(call), root_name(call.func)
        if method in _FITS:
            changes.fitted.add(receiver)
        is_in_place = is_switched_on(call, "inplace") or (method.endswith("_") and not method.startswith("_"))
        if method in _FITS or method in _FILLS or is_in_place:
            changes.filled.add(receiver)
        if out := keyword(call, "out"):
            changes.filled.add(root_name(out))
        function = self._functions.get(receiver) if isinstance(call.func, ast.Name) else None
        if function is not None and function.name not in callers and len(callers) <= _DEEPEST_CALL:
            self._note_function(function, call, changes, callers)

    def _note_function(self, function: Function, call: ast.Call, changes: CellUse, callers: frozenset[str]) -> None:
        """Adds what a call of one of the user's functions changes outside that function."""
        inner = self._changes(function, callers | {function.name})
        declared = declared_global(function) & assigned_by(function.body)
        updated: set[str] = set()  # from their old value, as in `total += x`
        for statement in _simple_statements(function.body):
            updated |= assigned_by(statement) & free_names(statement)
        own, passed = locals_of(function), _variables_passed(function, call)

        def outside(names: set[str]) -> set[str]:
            return (names - own) | {passed[name] for name in names & passed.keys()}

        changes.made |= inner.made | dict.fromkeys(sorted(declared - updated))
        changes.filled |= outside(inner.filled) | (declared & updated)
        changes.fitted |= outside(inner.fitted)


def _variables_passed(function: Function, call: ast.Call) -> dict[str, str]:
    """The caller's variable for each parameter that gets one, and that the function does not bind again."""
    parameters = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
    given = dict(zip(parameters, call.args, strict=False)) | {named.arg or "": named.value for named in call.keywords}
    rebound = assigned_by(function.body)
    return {name: node.id for name, node in given.items() if isinstance(node, ast.Name) and name not in rebound}


def _method_of(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _simple_statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Definitions, and the other statements, with a block's head apart from its body."""
    pending = list(body)[::-1]
    while pending:
        node = pending.pop()
        is_block = hasattr(node, "body") or isinstance(node, ast.Match)
        if is_block and not isinstance(node, (*DEFINITIONS, ast.expr)):
            pending += list(ast.iter_child_nodes(node))[::-1]
        else:
            yield node


def _gives_code(definition: Function | ast.ClassDef) -> bool:
    """Whether what a call of it gives may run its code later."""
    if isinstance(definition, ast.ClassDef) or any(map(has_yield, definition.body)):
        return True
    # It may give an object of one of the user's classes, whose names have capitals.
    if any(name[:1].isupper() for name in called_names(definition)):
        return True
    return any(isinstance(node, (*DEFINITIONS, ast.Lambda, ast.GeneratorExp)) for node in walk(definition.body))


def _possible_keepers(statement: ast.AST) -> set[str]:
    """The variables that may keep a function which the statement names: its targets and its methods' owners."""
    stored = {root_name(node) for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)}
    receivers = (node.func for node in nodes_of(ast.Call, statement) if isinstance(node.func, ast.Attribute))
    return stored | set(map(root_name, receivers))
