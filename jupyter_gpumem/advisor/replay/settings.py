"""Statements that make a bundle of settings, of which one can be set without making the bundle anew."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass

from jupyter_gpumem.advisor.replay.definitions import CONSTRUCTORS, Function, bound_arguments
from jupyter_gpumem.advisor.replay.usage import Path, overlaps, own_usage, parameters_of, path_of
from jupyter_gpumem.advisor.source.syntax import (
    argument,
    arguments_of,
    is_call_of,
    keyword,
    last_name,
    names_in,
    nodes_of,
)

# Each takes keywords or a dict, and has them as its attributes.
NAMESPACES = ("AttrDict", "Box", "Bunch", "ConfigDict", "EasyDict", "Munch", "Namespace", "SimpleNamespace", "edict")


@dataclass(frozen=True)
class Entry:
    target: str  # as code, such as `config["train"]["batch_size"]`
    value: ast.expr  # in terms of the notebook's variables

    @property
    def code(self) -> str:
        return f"{self.target} = {ast.unparse(self.value)}"


Entries = dict[Path, Entry]


def entries_of(node: ast.stmt) -> Entries:
    """Of a class's attributes, or of a dict, a namespace or a tuple that is written out. Empty for anything else."""
    if isinstance(node, ast.ClassDef):
        return dict(_attributes(node, node.name, (node.name,)))
    match node:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
            is_plain = all(map(path_of, names)) and names_in(names).isdisjoint(names_in(values))
            return {
                path_of(to): Entry(ast.unparse(to), value) for to, value in zip(names, values, strict=True) if is_plain
            }
    target = target_of(node)
    return dict(_items(getattr(node, "value", None), ast.unparse(target), path_of(target))) if target else {}


def target_of(node: ast.stmt | None) -> ast.expr | None:
    match node:
        case ast.Assign([target]) | ast.AnnAssign(target) if path_of(target):
            return target
    return None


def changed_entries(new: Entries, old: Entries, is_stale: Callable[[ast.expr], bool]) -> Entries:
    """Those that are edited, or that are computed from something that is."""
    found: Entries = {}
    for path, entry in new.items():
        is_edited = path not in old or ast.dump(old[path].value) != ast.dump(entry.value)
        usage = own_usage(entry.value)
        follows = any(overlaps(read, found) for read in (*usage.reads, *usage.arguments.values()) if read[1:])
        if is_edited or follows or is_stale(entry.value):
            found[path] = entry
    return found


def _attributes(node: ast.ClassDef, owner: str, start: Path) -> Iterator[tuple[Path, Entry]]:
    earlier: dict[str, ast.expr] = {}
    for statement in node.body:
        if isinstance(statement, ast.ClassDef):
            yield from _attributes(statement, f"{owner}.{statement.name}", (*start, statement.name))
        target, value = target_of(statement), getattr(statement, "value", None)
        if isinstance(target, ast.Name) and value is not None:
            value = keyword(value, "default") or value if is_call_of(value, "field") else value
            yield from _entry(_substituted(value, earlier), f"{owner}.{target.id}", (*start, target.id))
            earlier[target.id] = _expression(f"{owner}.{target.id}")


def _entry(value: ast.expr, target: str, path: Path) -> Iterator[tuple[Path, Entry]]:
    yield from list(_items(value, target, path)) or [(path, Entry(target, value))]


def _items(value: ast.expr | None, owner: str, start: Path) -> Iterator[tuple[Path, Entry]]:
    match value:
        case ast.Dict(keys, values) if all(isinstance(getattr(key, "value", None), str) for key in keys):
            for key, item in zip((getattr(key, "value", "") for key in keys), values, strict=True):
                yield from _entry(item, f"{owner}[{key!r}]", (*start, key))
        case ast.Call(args=[ast.Dict() as inner], keywords=[]) if is_call_of(value, "create", *NAMESPACES):
            yield from _items(inner, owner, start)
        case ast.Call(args=[], keywords=named) if is_call_of(value, "dict", *NAMESPACES) and all(
            given.arg for given in named
        ):
            for given in named:
                step = f"[{given.arg!r}]" if is_call_of(value, "dict") else f".{given.arg}"
                yield from _entry(given.value, owner + step, (*start, given.arg or ""))


def keywords_of(node: ast.stmt) -> Entries:
    """Those of the call that it makes, as if the result had them as attributes. Such a call may be among them."""
    target = target_of(node)
    return dict(_keywords(getattr(node, "value", None), ast.unparse(target), path_of(target))) if target else {}


def _keywords(value: ast.expr | None, owner: str, start: Path) -> Iterator[tuple[Path, Entry]]:
    if not isinstance(value, ast.Call):
        return
    by_position = {
        "args" if at == 1 else f"_{at}": given for at, given in enumerate(value.args)
    }  # `Trainer(model, args)`
    for name, inner in (by_position | {given.arg or "_": given.value for given in value.keywords}).items():
        target, path = f"{owner}.{name}", (*start, name)
        yield from (name == "args" and list(_keywords(inner, target, path))) or [(path, Entry(target, inner))]


def without_values(node: ast.stmt) -> dict[str, str]:
    """Of a class, the text of each method by its name, and under "" all else but its attributes' values."""
    found = {"": ""}
    for inner in (*getattr(node, "decorator_list", ()), *getattr(node, "bases", ()), *getattr(node, "body", ())):
        if isinstance(inner, Function):
            found[inner.name] = found.get(inner.name, "") + ast.dump(inner)
        elif isinstance(inner, ast.ClassDef):
            found[""] += repr(without_values(inner))
        elif not isinstance(target_of(inner), ast.Name):
            found[""] += ast.dump(inner)
    return found


@dataclass(frozen=True)
class Construction:
    """What a call of one of the user's classes does."""

    entries: Entries  # the attributes that it sets
    others: list[ast.AST]  # all else in its constructor, in terms of the notebook's variables


def construction_of(node: ast.stmt | None, made: ast.ClassDef) -> Construction | None:
    """None unless the statement gives the object a name, and the source shows each argument."""
    target = target_of(node)
    calls = nodes_of(ast.Call, node) if node else []
    call = next((call for call in calls if path_of(call.func) == (made.name,)), None)
    if target is None or call is None or any(isinstance(given, ast.Starred) for given in call.args):
        return None
    if any(given.arg is None for given in call.keywords):
        return None
    methods = {statement.name: statement for statement in made.body if isinstance(statement, Function)}
    has_fields = "__init__" not in methods and bool(made.decorator_list)
    # What is done with the object, as in `Net().to(device)`, and the arguments of a constructor that is a library's.
    chained = [outer for outer in calls if call in ast.walk(outer.func)]
    others: list[ast.AST] = [ast.Constant(last_name(outer)) for outer in chained]
    others += [argument for outer in chained for argument in arguments_of(outer)]
    if not has_fields and "__init__" not in methods:
        others += arguments_of(call)
    found = Construction(dict(_fields(made, call, target)) if has_fields else {}, others)
    for constructor in (methods[name] for name in CONSTRUCTORS if name in methods):
        if constructor.args.kwarg or constructor.args.vararg:
            others += [given.value for given in call.keywords if given.arg not in parameters_of(constructor)]
            others += call.args[len(constructor.args.args) - 1 :]
        given = _defaults(constructor) | bound_arguments(call, constructor)
        known = {"self": target, **given}
        for statement in constructor.body:
            _follow(statement, known, found)
            if is_call_of(getattr(statement, "value", None), "save_hyperparameters"):
                for name, value in given.items():
                    found.entries[(*path_of(target), "hparams", name)] = Entry(
                        f"{ast.unparse(target)}.hparams.{name}", value
                    )
    return found


def _follow(statement: ast.stmt, known: dict[str, ast.expr], found: Construction) -> None:
    target, value = target_of(statement), getattr(statement, "value", None)
    if isinstance(target, ast.Name) and value is not None:
        known[target.id] = _substituted(value, known)
    elif target is not None and value is not None and path_of(target)[0] == "self":
        target = _substituted(target, known)
        found.entries[path_of(target)] = Entry(ast.unparse(target), _substituted(value, known))
    else:
        found.others.append(_Substitution(known).visit(deepcopy(statement)))


def _fields(made: ast.ClassDef, call: ast.Call, target: ast.expr) -> Iterator[tuple[Path, Entry]]:
    """Of a dataclass."""
    declared = [statement for statement in made.body if isinstance(statement, ast.AnnAssign)]
    for at, attribute in enumerate(declared):
        name = last_name(attribute.target)
        value = argument(call, at, name) or _expression(f"{made.name}.{name}")
        yield (*path_of(target), name), Entry(f"{ast.unparse(target)}.{name}", value)


def _defaults(function: Function) -> dict[str, ast.expr]:
    given = function.args
    pairs = [
        *zip(reversed([*given.posonlyargs, *given.args]), reversed(given.defaults), strict=False),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    return {parameter.arg: default for parameter, default in pairs if default is not None}


def can_be_set(node: ast.ClassDef) -> bool:
    is_frozen = any(keyword(decorator, "frozen") for decorator in node.decorator_list)
    return not is_frozen and "NamedTuple" not in map(last_name, node.bases)


def is_plain_class(node: ast.ClassDef) -> bool:
    """Whether its objects only hold settings."""
    methods = (
        statement for statement in node.body if isinstance(statement, Function) and not statement.name.startswith("__")
    )
    return can_be_set(node) and names_in(node.bases) <= {"object"} and all(method.decorator_list for method in methods)


def options_of(node: ast.AST | None) -> Entries:
    """The defaults that it gives argparse. The path is the attribute's name alone, and the target is the parser."""
    found: Entries = {}
    for call in nodes_of(ast.Call, node) if node else ():
        if is_call_of(call, "set_defaults"):
            parser = ast.unparse(getattr(call.func, "value", call.func))
            found.update(((given.arg,), Entry(parser, given.value)) for given in call.keywords if given.arg)
        elif is_call_of(call, "add_argument") and (default := keyword(call, "default")):
            flags = [str(constant.value) for constant in nodes_of(ast.Constant, call.args)]
            name = getattr(keyword(call, "dest"), "value", None) or _attribute_for(max(flags, key=len, default=""))
            found[(str(name),)] = Entry(ast.unparse(getattr(call.func, "value", call.func)), default)
    return found


def words_of(node: ast.AST | None) -> Entries:
    """The same for the words that it gives a parser, as in `parse_args(["--batch-size", "64"])`."""
    found: Entries = {}
    for words in nodes_of(ast.List, node) if node else ():
        for flag, value in zip(words.elts, words.elts[1:], strict=False):
            if isinstance(flag, ast.Constant) and str(flag.value).startswith("--"):
                found[(_attribute_for(str(flag.value)),)] = Entry("", value)
    return found


def _attribute_for(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def taken_from(node: ast.stmt, keys: list[Path]) -> Entries:
    """For a statement such as `args = parser.parse_args([])`: each key is taken from a new result."""
    target, found = target_of(node), Entries()
    assert target is not None and isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value is not None
    for (key,) in keys:
        found[(*path_of(target), key)] = Entry(
            f"{ast.unparse(target)}.{key}", ast.Attribute(node.value, key, ast.Load())
        )
    return found


def _expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def _substituted(node: ast.expr, values: Mapping[str, ast.expr]) -> ast.expr:
    return _Substitution(values).visit(deepcopy(node))  # type: ignore[no-any-return]


class _Substitution(ast.NodeTransformer):
    def __init__(self, values: Mapping[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self._values or not isinstance(node.ctx, ast.Load):
            return node
        return _expression(ast.unparse(self._values[node.id]))
