"""Which of the notebook's variables each cell makes, fills and reads, itself or through the functions that it can run.

It goes by names, and not by the flow of values, so that it covers every cell and errs toward "read".
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jupyter_gpumem.advisor.source.graphs import reachable
from jupyter_gpumem.advisor.source.identifiers import names_in_magics, words_of
from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import (
    COMPREHENSIONS,
    DEFINITIONS,
    FunctionNode,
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

_READ_NAMES_IN_TEXT = words("eval exec globals locals query vars")
_FITS = words("fit fit_generator fit_one_cycle fit_predict fit_transform fine_tune partial_fit train_on_batch")
_FILLS = words(
    "add append appendleft extend fill insert load_state_dict load_weights put set_weights setdefault update"
)
_DEEPEST_CALL = 3


@dataclass
class Use:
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


def uses(cells: Sequence[Code], plain_data: Collection[str] = ()) -> list[Use]:
    """For each of the user's cells. The variables in `plain_data` are known to hold no function."""
    notebook = _Notebook(plain_data)
    return [notebook.add(cell) for cell in cells if cell.execution_count and not is_own_command(cell.text)]


def names_read(cells: Sequence[Code], statements: Iterable[ast.AST]) -> set[str]:
    """The notebook's variables that the statements may read after those cells, also through functions."""
    notebook = _Notebook(())
    for cell in cells:
        notebook.add(cell)
    return notebook.closure(set().union(*map(free_names, statements)))


class _Notebook:
    """What the cells so far have defined."""

    def __init__(self, plain_data: Collection[str]) -> None:
        self._plain_data = plain_data
        self._leads_to: defaultdict[str, set[str]] = defaultdict(set)  # the names that using a name may read
        self._makers: set[str] = set()  # classes, and functions whose result can run their code later
        self._functions: dict[str, Function] = {}

    def add(self, cell: Code) -> Use:
        use, parsed = Use(cell), parse(cell.text)
        use.needed = names_in_magics(cell.text)
        use.read = set() if cell.stopped_at == 0 else set(use.needed)
        for top in parsed.tree.body if parsed else []:
            has_loop = any(isinstance(node, (ast.For, ast.While)) for node in _walk_now(top))
            for statement in _simple_statements([top]):
                # In a loop, the lines below the one that failed may have run in an earlier turn.
                line = top.lineno if has_loop else getattr(statement, "lineno", top.lineno)
                has_begun = cell.stopped_at is None or line <= cell.stopped_at
                names = self._define(statement) if isinstance(statement, DEFINITIONS) else self._link(statement)
                use.needed |= names | _bound(statement)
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
        return set().union(*map(free_names, definition.decorator_list))

    def _link(self, statement: ast.AST) -> set[str]:
        """Notes the code that it puts into variables, and gives the names that it reads."""
        names, called = free_names(statement), called_names(statement) - self._makers
        deferred = (node for node in ast.walk(statement) if isinstance(node, (ast.Lambda, ast.GeneratorExp)))
        code = {name for name in names - called if name in self._leads_to}.union(*map(free_names, deferred))
        for target in _targets(statement).difference(self._plain_data) if code else ():
            self._leads_to[target] |= code
        return names

    def _note_changes(self, statement: ast.AST, use: Use) -> None:
        changes = self._changes(statement, frozenset())
        use.filled |= changes.filled
        use.fitted |= changes.fitted
        stop = use.cell.stopped_at
        if stop and getattr(statement, "lineno", 0) <= stop <= getattr(statement, "end_lineno", 0):
            return  # it failed before it could assign
        use.made |= changes.made

    def _changes(self, node: ast.AST, callers: frozenset[str]) -> Use:
        """The changes of a statement or a function's body, with those of the functions that it calls."""
        changes = Use(Code(""))
        for inner in _walk_now(node):
            if isinstance(inner, (ast.Attribute, ast.Subscript)) and isinstance(inner.ctx, ast.Store):
                changes.filled.add(root_name(inner))
            elif isinstance(inner, ast.Call):
                self._note_call(inner, changes, callers)
        if not isinstance(node, Function):
            bound = _bound(node)
            changes.filled |= bound & free_names(node)
            changes.made |= dict.fromkeys(sorted(bound - free_names(node)))
            if isinstance(value := getattr(node, "value", None), ast.Call) and _method_of(value) == "fit":
                changes.fitted |= bound  # `model = Ridge().fit(X, y)`
        return changes

    def _note_call(self, call: ast.Call, changes: Use, callers: frozenset[str]) -> None:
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

    def _note_function(self, function: Function, call: ast.Call, changes: Use, callers: frozenset[str]) -> None:
        """Adds what a call of one of the user's functions changes outside that function."""
        inner = self._changes(function, callers | {function.name})
        declared = {name for node in nodes_of(ast.Global, function) for name in node.names} & _bound(function)
        updated: set[str] = set()  # from their old value, as in `total += x`
        for statement in _simple_statements(function.body):
            updated |= _bound(statement) & free_names(statement)
        own, passed = _locals_of(function), _variables_passed(function, call)

        def outside(names: set[str]) -> set[str]:
            return (names - own) | {passed[name] for name in names & passed.keys()}

        changes.made |= inner.made | dict.fromkeys(sorted(declared - updated))
        changes.filled |= outside(inner.filled) | (declared & updated)
        changes.fitted |= outside(inner.fitted)


def _variables_passed(function: Function, call: ast.Call) -> dict[str, str]:
    """The caller's variable for each parameter that gets one, and that the function does not bind again."""
    parameters = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
    given = dict(zip(parameters, call.args, strict=False)) | {named.arg or "": named.value for named in call.keywords}
    rebound = _bound(function)
    return {name: node.id for name, node in given.items() if isinstance(node, ast.Name) and name not in rebound}


def _method_of(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _walk_now(node: ast.AST) -> Iterator[ast.AST]:
    """Walks the node, but not the functions and classes that it only defines."""
    later = (*DEFINITIONS, ast.Lambda)
    return reachable(
        [node], lambda inner: (child for child in ast.iter_child_nodes(inner) if not isinstance(child, later))
    )


def _bound(node: ast.AST) -> set[str]:
    """The variables that it assigns. A comprehension's are its own."""
    nodes = list(_walk_now(node))
    own = set(walk([inner.target for inner in nodes if isinstance(inner, ast.comprehension)]))
    names = (inner for inner in nodes if isinstance(inner, ast.Name) and inner not in own)
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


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


def free_names(node: ast.AST) -> set[str]:
    """The names that it reads from the notebook. A function's and a comprehension's own variables are left out."""
    found: set[str] = set()
    pending: list[tuple[ast.AST, frozenset[str]]] = [(node, frozenset())]
    reads_text = not _READ_NAMES_IN_TEXT.isdisjoint(called_names(node))
    while pending:
        inner, own = pending.pop()
        if isinstance(inner, FunctionNode):
            pending += [(default, own) for default in (*inner.args.defaults, *inner.args.kw_defaults) if default]
            own |= _locals_of(inner)
        elif isinstance(inner, COMPREHENSIONS):
            pending.append((inner.generators[0].iter, own))
            targets = nodes_of(ast.Name, [generator.target for generator in inner.generators])
            own |= {target.id for target in targets if isinstance(target.ctx, ast.Store)}
        if isinstance(inner, ast.AugAssign):
            found |= {root_name(inner.target)} - own
        elif isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Load) and inner.id not in own:
            found.add(inner.id)
        elif reads_text and isinstance(inner, ast.Constant) and isinstance(inner.value, str):
            found |= words_of(inner.value)
        pending += [(child, own) for child in ast.iter_child_nodes(inner)]
    return found


def _locals_of(function: FunctionNode) -> set[str]:
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    shared = {name for node in _walk_now(function) if isinstance(node, ast.Global) for name in node.names}
    return (parameters | _bound(function)) - shared


def _gives_code(definition: Function | ast.ClassDef) -> bool:
    """Whether what a call of it gives may run its code later."""
    if isinstance(definition, ast.ClassDef) or any(map(has_yield, definition.body)):
        return True
    # It may give an object of one of the user's classes, whose names have capitals.
    if any(name[:1].isupper() for name in called_names(definition)):
        return True
    return any(isinstance(node, (*DEFINITIONS, ast.Lambda, ast.GeneratorExp)) for node in walk(definition.body))


def _targets(statement: ast.AST) -> set[str]:
    """The variables that it binds or may put something into."""
    stored = {root_name(node) for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)}
    receivers = (node.func for node in nodes_of(ast.Call, statement) if isinstance(node.func, ast.Attribute))
    return stored | set(map(root_name, receivers))
