"""Finds the expression that gave a variable its wide type, and gives it the narrow one."""

from __future__ import annotations

import ast
import json
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.arguments import replace_node, set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place, Value
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import argument, is_call_of, keyword, last_name, words
from jupyter_gpumem.model.facts.contents import Contents
from jupyter_gpumem.model.holdings import Holding

MOST_COLUMNS = 60

# With the number of arguments that may come before `dtype`.
_MAKERS = {"arange": 3, "array": 1, "asarray": 1, "empty": 1, "eye": 3, "full": 2, "genfromtxt": 1, "identity": 1}
_MAKERS |= {"loadtxt": 1, "ones": 1, "zeros": 1}
_READERS = words("read_csv read_table")
_KEEP_THE_TYPE = words("copy flatten ravel reshape squeeze swapaxes transpose")
_DEEPEST = 12


class Site(NamedTuple):
    place: Place
    node: ast.expr


class Origin(NamedTuple):
    store: Site | None = None  # the value that was assigned to it
    widening: Site | None = None  # within that, or behind it, with no change of type in between
    is_intended: bool = False  # its maker was given the type


def origin_of(holding: Holding, evidence: Evidence) -> Origin:
    stores = (it for it in evidence.program.candidates(holding) if it.op == "store" and isinstance(it.detail, ast.expr))
    store = next((it for it in stores if _is_plain_assignment(it)), None)
    if store is None or store.place is None:
        return Origin()
    site = Site(store.place, store.detail)
    widening = _widening(site, evidence, 0)
    is_made = widening is not None and is_call_of(widening.node, *_MAKERS)
    return Origin(site, widening, is_made and widening is not None and _is_given_a_type(widening.node))


def _is_plain_assignment(store: Value) -> bool:
    """Not one part of a tuple that is unpacked."""
    node = store.node
    return (
        isinstance(node, (ast.Assign, ast.AnnAssign))
        and node.value is store.detail
        and not any(isinstance(it, (ast.Tuple, ast.List)) for it in getattr(node, "targets", ()))
    )


def _is_given_a_type(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and argument(node, _MAKERS[last_name(node)], "dtype") is not None


def _widening(site: Site, evidence: Evidence, depth: int) -> Site | None:
    def inside(node: ast.expr) -> Site | None:
        return _widening(Site(site.place, node), evidence, depth + 1) if depth < _DEEPEST else None

    match node := site.node:
        case ast.BinOp(left, operator, ast.Constant(int() | float() as number)):
            widens = isinstance(operator, ast.Div) or isinstance(number, float)
            earlier = inside(left)
            # `np.array(images) / 255` gets its type from the division.
            is_cast = earlier is not None and not is_call_of(earlier.node, "array", "asarray", "arange", "full")
            return earlier if is_cast or not widens else site
        case ast.Subscript(owner) | ast.Attribute(owner, "T"):
            return inside(owner)
        case ast.Call(ast.Attribute(owner, name)) if name in _KEEP_THE_TYPE:
            return inside(owner)
        case ast.Call() if is_call_of(node, "astype", "double", *_MAKERS, *_READERS):
            return site
        case ast.Call() if depth < _DEEPEST:  # one of the user's functions, with one way out
            scopes = [it for it in evidence.program.record.scopes.get(last_name(node), []) if it.calls[-1:] == (node,)]
            function = scopes[-1].function if scopes else None
            returns = [it for it in ast.walk(function.node) if isinstance(it, ast.Return)] if function else []
            place = evidence.program.record.places.get(returns[0]) if len(returns) == 1 else None
            return _widening(Site(place, returns[0].value), evidence, depth + 1) if place and returns[0].value else None
    return None


def conversion(contents: Contents) -> str:
    """The method call that narrows the whole array or frame."""
    method = {"polars": "cast", "torch": "float"}.get(contents.library, "astype")
    return f".{method}({_types(contents) * (contents.library != 'torch')})"


def _types(contents: Contents) -> str:
    def spelled(name: str) -> str:
        if contents.library != "polars":
            return f'"{name}"'
        return "pl.Categorical" if name == "category" else f"pl.{name.capitalize().replace('Uint', 'UInt')}"

    if (first := contents.narrowings[0]).column is None:
        return spelled(first.narrower)
    pairs = (f"{json.dumps(it.column, ensure_ascii=False)}: {spelled(it.narrower)}" for it in contents.narrowings)
    return f"{{{', '.join(pairs)}}}"


def narrow(draft: Draft, origin: Origin, contents: Contents) -> None:
    if origin.store is None:
        raise CannotRewrite("the source does not show where it is made")
    if len(contents.narrowings) > MOST_COLUMNS:
        raise CannotRewrite("it has too many columns to name each")
    if contents.library == "polars" and not draft.program.is_imported(origin.store.place, "pl", "polars"):
        raise CannotRewrite("polars is not imported as `pl`")
    if origin.widening is None or not _narrow_at(draft, origin.widening, origin.store, contents):
        draft.at(origin.store.place).call_method(origin.store.node, conversion(contents))


def _narrow_at(draft: Draft, site: Site, store: Site, contents: Contents) -> bool:
    """So that the wide array is never made. False if only converting the result is safe."""
    node, types = site.node, _types(contents)
    if contents.narrowings[0].column is not None:
        name = "schema_overrides" if contents.library == "polars" else "dtype"
        if not (isinstance(node, ast.Call) and is_call_of(node, *_READERS) and node is store.node) or keyword(
            node, name
        ):
            return False
        set_keyword(draft.at(site.place), node, name, types)
        return True
    # Only the result's range is known, and an integer on the way to it may be larger.
    if contents.narrowings[0].narrower != "float32" and node is not store.node:
        return False
    if contents.library == "torch" and not is_call_of(node, "double"):
        return False
    match node:
        case ast.BinOp(left):
            draft.at(site.place).call_method(left, conversion(contents))
        case ast.Call(ast.Attribute(_, "double") as method):
            rewrite = draft.at(site.place)
            line, end = rewrite.end(method)
            rewrite.replace((line, end - len("double")), (line, end), "float")
        case ast.Call() if is_call_of(node, "astype") and (given := argument(node, 0, "dtype")):
            replace_node(draft.at(site.place), given, types)
        case ast.Call() if is_call_of(node, *_MAKERS):
            set_keyword(draft.at(site.place), node, "dtype", types)
        case _:
            return False
    return True
