"""Finds the expression that gave a variable its wide type, and gives it the narrow one."""

from __future__ import annotations

import ast
import json
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.value_uses import uses_in
from jupyter_gpumem.advisor.fixes.arguments import replace_node, set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place, Stored, Value
from jupyter_gpumem.advisor.proof.data.narrowing import is_moderate
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import argument, is_call_of, last_name, nodes_of, words
from jupyter_gpumem.model.facts.contents import Contents
from jupyter_gpumem.model.holdings import Holding

MOST_COLUMNS = 60

# With the number of arguments that may come before `dtype`.
_MAKERS = {"array": 1, "asarray": 1, "empty": 1, "eye": 3, "full": 2, "genfromtxt": 1, "identity": 1}
_MAKERS |= {"loadtxt": 1, "ones": 1, "zeros": 1}
_READERS = words("read_csv read_table")
_CHANGE_COLUMNS = words("converters new_columns schema")
_KEEP_THE_TYPE = words("copy flatten ravel reshape squeeze swapaxes transpose")
_DEEPEST = 12


class DtypeSite(NamedTuple):
    place: Place
    node: ast.expr
    is_shifted: bool = False  # more than a moderate factor may lie between it and the variable, such as an offset


class Origin(NamedTuple):
    store: DtypeSite | None = None  # the value that was assigned to it
    widening: DtypeSite | None = None  # within that, or behind it, with no change of type in between
    is_intended: bool = False  # its maker was given the type
    value: Value | None = None  # the store, as the flow analysis has it


def origin_of(holding: Holding, evidence: Evidence) -> Origin:
    stores = [candidate for candidate in evidence.program.candidates(holding) if isinstance(candidate, Stored)]
    store = next((store for store in stores if _is_plain_assignment(store)), None)
    site = DtypeSite(store.place, store.expression) if store and store.place and store.expression else None
    widening = _widening(site, evidence) if site else None
    if widening is None and stores:
        widening = _widening_in_a_function(store or stores[0], evidence)
    is_intended = widening is not None and _is_given_a_type(widening.node)
    return Origin(store=site, widening=widening, is_intended=is_intended, value=store)


def _widening_in_a_function(store: Value, evidence: Evidence) -> DtypeSite | None:
    """As in `X, y = load()`. The function may have other uses for the values, so an edit must not go there."""
    made = store.objects[0]
    if len(store.objects) > 1 or not (made.place and made.place.scope.function and isinstance(made.node, ast.expr)):
        return None
    widening = _widening(DtypeSite(made.place, made.node), evidence)
    return widening._replace(is_shifted=True) if widening else None


def runs_once(node: ast.expr, evidence: Evidence) -> bool:
    """Whether each run of its cell evaluates it exactly once. Otherwise an edit would narrow values never read."""
    statement = uses_in(evidence).place_of(node)
    if statement is None or statement.turns or statement.scope.supposed:
        return False
    if any(hasattr(place.stmt, "orelse") or isinstance(place.stmt, ast.Match) for place in statement.chain()):
        return False
    runs = [read for read in evidence.program.record.reads if read.text == statement.top.code.text]
    return 0 < len(evidence.program.record.values.get(node, ())) <= len(runs)


def _is_plain_assignment(store: Stored) -> bool:
    """Not one part of a tuple that is unpacked."""
    node = store.node
    return (
        isinstance(node, (ast.Assign, ast.AnnAssign))
        and node.value is store.expression
        and not any(isinstance(target, (ast.Tuple, ast.List)) for target in getattr(node, "targets", ()))
    )


def _is_given_a_type(node: ast.expr) -> bool:
    position = {**_MAKERS, "arange": 3}.get(last_name(node))
    return isinstance(node, ast.Call) and position is not None and argument(node, position, "dtype") is not None


def _widening(site: DtypeSite, evidence: Evidence, depth: int = 0) -> DtypeSite | None:
    """The expression that gave the site's value its type."""
    if depth > _DEEPEST:
        return None

    def inside(node: ast.expr) -> DtypeSite | None:
        return _widening(DtypeSite(site.place, node), evidence, depth + 1)

    match node := site.node:
        case ast.BinOp(left, _, ast.Constant(int() | float() as number)):
            return _widening_in_arithmetic(site, node, number, earlier=inside(left))
        case ast.Subscript(owner) | ast.Attribute(owner, "T"):
            return inside(owner)
        case ast.Call(ast.Attribute(owner, name)) if name in _KEEP_THE_TYPE:
            return inside(owner)
        case ast.Call() if is_call_of(node, "arange", "astype", "double", *_MAKERS, *_READERS):
            return site
        case ast.Call() if returned := _only_return(node, evidence):
            return _widening(returned, evidence, depth + 1)
    return None


def _widening_in_arithmetic(
    site: DtypeSite, node: ast.BinOp, number: float, earlier: DtypeSite | None
) -> DtypeSite | None:
    """For `left / 255` and the like. `earlier` is what gave `left` its type."""
    widens = isinstance(node.op, ast.Div) or isinstance(number, float)
    # `np.array(images) / 255` gets its type from the division.
    is_cast = earlier is not None and not is_call_of(earlier.node, "array", "asarray", "arange", "full")
    widening = site if widens and not is_cast else earlier
    only_scales = isinstance(node.op, (ast.Mult, ast.Div)) and is_moderate(node.right)
    return widening if widening is None or only_scales else widening._replace(is_shifted=True)


def _only_return(call: ast.Call, evidence: Evidence) -> DtypeSite | None:
    """What the call gives, if it is to a function of the user's that has one `return`."""
    record = evidence.program.record
    scopes = [scope for scope in record.scopes.get(last_name(call), []) if scope.calls[-1:] == (call,)]
    function = scopes[-1].function if scopes else None
    returns = nodes_of(ast.Return, function.node) if function else []
    if len(returns) != 1:
        return None
    place, value = record.places.get(returns[0]), returns[0].value
    return DtypeSite(place, value) if place and value else None


def conversion(contents: Contents) -> str:
    """The method call that narrows the whole array or frame."""
    if contents.library == "torch":
        return ".float()"
    method = "cast" if contents.library == "polars" else "astype"
    return f".{method}({_types(contents)})"


def _types(contents: Contents) -> str:
    def spelled(name: str) -> str:
        if contents.library != "polars":
            return f'"{name}"'
        return "pl.Categorical" if name == "category" else f"pl.{name.capitalize().replace('Uint', 'UInt')}"

    if (first := contents.narrowings[0]).column is None:
        return spelled(first.narrower)
    pairs = (
        f"{json.dumps(column.column, ensure_ascii=False)}: {spelled(column.narrower)}" for column in contents.narrowings
    )
    return f"{{{', '.join(pairs)}}}"


def narrow(draft: Draft, origin: Origin, contents: Contents) -> None:
    assert origin.store is not None
    if len(contents.narrowings) > MOST_COLUMNS:
        raise CannotRewrite("it has too many columns to name each")
    if contents.library == "polars" and not draft.program.is_imported(origin.store.place, "pl", "polars"):
        raise CannotRewrite("polars is not imported as `pl`")
    if origin.widening is None or not _narrow_at(draft, origin.widening, origin.store, contents):
        draft.at(origin.store.place).call_method(origin.store.node, conversion(contents))


def _narrow_at(draft: Draft, site: DtypeSite, store: DtypeSite, contents: Contents) -> bool:
    """Edits the site, so that the wide array is never made. False if only converting the result is safe."""
    node, types = site.node, _types(contents)
    if contents.narrowings[0].column is not None:
        return node is store.node and _give_types_to_reader(draft, site, contents)
    # Only the result's values were read. On the way to it an integer may be larger, or a float before an offset.
    if site.is_shifted or (contents.narrowings[0].narrower != "float32" and node is not store.node):
        return False
    if not runs_once(node, draft.evidence):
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


def _give_types_to_reader(draft: Draft, site: DtypeSite, contents: Contents) -> bool:
    """False unless the site is a call such as `read_csv(path)` that leaves the columns as they are."""
    call = site.node
    if not isinstance(call, ast.Call) or not is_call_of(call, *_READERS):
        return False
    name = "schema_overrides" if contents.library == "polars" else "dtype"
    if any(keyword.arg in (name, None, *_CHANGE_COLUMNS) for keyword in call.keywords):
        return False
    set_keyword(draft.at(site.place), call, name, _types(contents))
    return True
