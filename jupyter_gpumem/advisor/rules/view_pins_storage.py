"""A small view keeps the whole of a large tensor or array alive.

## Why it costs memory

Slicing copies nothing. `tokens[:, 0]` is a window onto the memory of `tokens`, all of which stays as long as the window
does. `.detach()` and `.numpy()` share it too, and so does `.cpu()` for a tensor that is there already. The same holds
for slices of NumPy arrays, and for rows and columns taken from a pandas frame.

## Example

```python
with torch.no_grad():
    for batch in batches:
        features.append(model(batch)[:, 0])
```

## Fix

```python
        features.append(model(batch)[:, 0].clone())
```

For NumPy and pandas it is `.copy()`.

## When results change

The numbers stay the same. A copy no longer follows later writes to its base, so if the code makes any, the fix says
that it cannot promise.

## False alarms

Views of something that you still hold cost nothing, and are not reported. Nor are views that together cover their base.
A single view that a loop has left behind is only a note.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import changed_roots, item_stores, repeated_fill
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.flow.values import Place, Value, upstream
from jupyter_gpumem.advisor.phrases import function_of
from jupyter_gpumem.advisor.rule import Claim, Rule, recalled
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import last_name
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.holdings import Holding, common_path
from jupyter_gpumem.model.report import Finding, Fix, Location
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "view-pins-storage"

_MOST_HOLDERS = 32
_MOST_PARTS = 200
_FEWEST_PILED = 3
_TAKES_PART = ("chunk", "diagonal", "head", "narrow", "select", "split", "tail", "unbind")
_SHARES = (
    *("T", "asarray", "contiguous", "cpu", "data", "detach", "flatten", "float", "from_numpy", "numpy", "permute"),
    *("ravel", "reshape", "squeeze", "t", "to", "to_numpy", "transpose", "unsqueeze", "values", "view"),
)
_SEQUENCES = ("chunk", "split", "unbind")
_ARRAYS = ("DataFrame", "Series", "Tensor", "ndarray")
_COPY = {"tensor": ".clone()", "array": ".copy()"}

Group = list[tuple[int, Holding]]


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    found = [(at, it) for at, it in enumerate(snapshot.holdings) if _is_suspect(it, evidence)]
    found = sorted((it for it in found if it[0] not in evidence.explained), key=lambda it: -it[1].unviewed_bytes)
    if not found or sum(it.unviewed_bytes for _, it in found) < evidence.warn_above:
        return
    changed = changed_roots(evidence, {it.root for _, it in found})
    if evidence.previous:  # a view starts to cost when its base is let go, and is no larger for that
        before = {it.path: it.unviewed_bytes for it in evidence.previous.holdings}
        changed |= {it.root for _, it in found if it.unviewed_bytes > 1.05 * before.get(it.path, 0)}
    yield from recalled(evidence, CODE, (it for _, it in found if it.root not in changed))
    groups: dict[object, tuple[list[Value], Group]] = {}
    for at, holding in (it for it in found[:_MOST_HOLDERS] if it[1].root in changed):
        stores = _stores(holding, evidence)
        if holding.root.kind == "temporary" and not any(_is_view(it) for store in stores for it in _leaves(store)):
            continue  # they are a library's own, in the middle of its work
        turns = stores[0].place.turns if stores and stores[0].place else ()
        known, group = groups.setdefault(turns[-1].loop if turns else holding.root, ([], []))
        known += stores
        group.append((at, holding))
    for stores, group in groups.values():
        if sum(it.unviewed_bytes for _, it in group) >= evidence.warn_above:
            yield _claim(stores, group, evidence)


def _is_suspect(holding: Holding, evidence: Evidence) -> bool:
    if not holding.pinned_storages or holding.root.kind in ("output", "library") or holding.is_model:
        return False
    if holding.pinned_storages >= _FEWEST_PILED:
        return not holding.graph or holding.graph.spent
    # In the middle of a cell, the base may belong to an iterator that no scan can see.
    return not holding.graph and not evidence.is_unfinished and not holding.weight_bytes


def _stores(holding: Holding, evidence: Evidence) -> list[Value]:
    """The statements that put the views there."""
    if repeated := repeated_fill(evidence, holding):
        return repeated[:1]
    for start in evidence.program.candidates(holding, evidence.snapshot.stack):
        if start.op == "store" and start.place:
            items = [it for it in item_stores(start) if any(map(_is_view, it.objects))]
            return items or [start]
    return []


def _claim(stores: list[Value], group: Group, evidence: Evidence) -> Claim:
    holdings = [it for _, it in group]
    lead, path = holdings[0], common_path(holdings)
    size, device = sum(it.unviewed_bytes for it in holdings), main_device(lead.owned)
    needed = sum(it.owned_bytes - it.owned_graph_bytes for it in holdings) - size
    store = stores[0] if stores else None
    if lead.root.kind == "temporary":
        statement = store.place.stmt if store and store.place else None
        path = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else path
    is_pile = sum(it.pinned_storages for it in holdings) >= _FEWEST_PILED
    is_leftover = store is None or store.place is None or (bool(store.place.turns) and lead.length is None)
    is_sure = is_pile or (not is_leftover and size >= 2 * max(needed, evidence.warn_above))
    verb = "kept" if evidence.snapshot.running else "keeps"
    finding = Finding(
        CODE,
        "warning" if is_sure else "note",
        f"`{path}` {verb} {format_size(size + needed)} {on_device(device)} alive, and uses {format_size(needed)}",
        "A slice is a view: it keeps all of the tensor or array that it was taken from.",
        size,
        device,
        path,
        _where_sliced(store) if store else None,
        fixes=(_fix(stores, group, evidence),),
        function=function_of(lead),
    )
    return Claim(finding, frozenset(at for at, _ in group))


def _where_sliced(store: Value) -> Location | None:
    """The line that takes the view, or failing that, the one that stores it."""
    slices = [it for leaf in _leaves(store) for it in _chain(leaf) if isinstance(it.node, ast.Subscript)]
    found = next(iter([*filter(_is_surely_an_array, slices), *slices]), store)
    return locate(found.place, found.node) if found.place else None


def _fix(stores: list[Value], group: Group, evidence: Evidence) -> Fix:
    kinds = {kind for _, it in group for kind in it.view_kinds}
    has_graph = any(it.graph for _, it in group)
    is_filled = all(it.place and it.place.turns for it in stores)
    is_flat = all(it.kind in _ARRAYS or (is_filled and it.arrays == it.length) for _, it in group)
    reason = "a copy has the same numbers"
    try:
        draft = Draft(evidence.program, evidence.snapshot)
        targets = {node: place for store in stores for node, place in _expressions(store, is_flat, evidence)}
        if not targets:
            raise CannotRewrite("the source does not show where the view is taken")
        calls = set()
        for node, place in targets.items():
            kind = "array" if last_name(node) == "numpy" else next(iter(kinds)) if len(kinds) == 1 else None
            if kind is None:
                raise CannotRewrite("it may be a tensor or an array")
            calls.add(call := ".detach()" * (has_graph and kind == "tensor") + _COPY[kind])
            draft.at(place).call_method(node, call)
        keeps: bool | None = True
        if any(_writes_to_base(node, place, evidence) for node, place in targets.items()):
            keeps, reason = None, "the code writes to the base in place, which a copy does not follow"
        elif has_graph and evidence.program.backward_of(stores):
            keeps, reason = None, "only if no backward pass goes through the stored values"
        return draft.fix(f"Store a copy of the part, with `{min(calls)}`", keeps, reason, [at for at, _ in group])
    except CannotRewrite:
        return Fix(
            f"Store a copy of the part, with {' or '.join(f'`{_COPY[it]}`' for it in sorted(kinds))}", True, reason
        )


def _expressions(store: Value, is_flat: bool, evidence: Evidence) -> list[tuple[ast.expr, Place]]:
    """What to copy: the stored expression if it is one array, and else the views among its parts.

    `is_flat` says that the scan found one array for each store.
    """
    node, place, stored = store.node, store.place, store.detail
    takes_items = isinstance(node, ast.AugAssign) or (isinstance(node, ast.Call) and last_name(node) == "extend")
    if isinstance(stored, ast.Call) and last_name(stored) in ("list", "tuple") and len(stored.args) == 1:
        stored, takes_items = stored.args[0], True
    values = evidence.program.record.values.get(stored, [])
    is_record = any(it.op == "const" or _is_record(it) for value in values for it in value.objects)
    is_one_array = values and not is_record and last_name(stored) not in _SEQUENCES
    if place and is_one_array and (_is_view(values[-1]) or (is_flat and not takes_items)):
        return [(stored, place)]
    views = [
        it for it in _leaves(store) if _is_view(it) and isinstance(it.node, (ast.Subscript, ast.Call, ast.Attribute))
    ]
    # `names[i]` may be a string. An index with several axes, or into a model's output, is sure to give an array.
    sure = [it for it in views if _is_surely_an_array(it)] or (views if len({it.node for it in views}) == 1 else [])
    return [(it.node, it.place) for it in sure if isinstance(it.node, ast.expr) and it.place and _is_whole(it)]


def _is_record(value: Value) -> bool:
    """A container or an object, also of a class that the analysis cannot see into, such as a named tuple."""
    is_made = isinstance(value.node, ast.Call) and last_name(value.node)[:1].isupper()
    return value.op in ("box", "instance") or (is_made and value.op in ("data", "forward"))


def _leaves(value: Value) -> list[Value]:
    """The values within it that are no containers."""
    found, pending = [], [value]
    for it in pending:
        if it.op in ("store", "either", "contents") or _is_record(it):
            pending += [part for part in (*it.inputs, *it.slots.values(), *it.items) if part not in pending]
        else:
            found.append(it)
        if len(pending) > _MOST_PARTS:
            break
    return found


def _is_whole(value: Value) -> bool:
    """An item of a loop or of an unpacking has its source's node, and is not what that expression gives."""
    statement = value.place.stmt if value.place else None
    sources = (
        [it.iter for it in ast.walk(statement) if isinstance(it, (ast.For, ast.comprehension))] if statement else []
    )
    return value.node not in sources and not (isinstance(value.node, ast.Call) and last_name(value.node) in _SEQUENCES)


def _chain(value: Value) -> list[Value]:
    """The value, and those whose memory it shares."""

    def shares(it: Value) -> bool:
        is_method = isinstance(it.node, (ast.Call, ast.Attribute)) and last_name(it.node) in (*_SHARES, *_TAKES_PART)
        is_step = isinstance(it.node, ast.Subscript) or is_method
        return it.op in ("store", "either") or (is_step and not _is_record(it))

    return upstream([value], shares)


def _is_view(value: Value) -> bool:
    nodes = (it.node for it in _chain(value) if it.op != "store")
    return any(
        isinstance(it, ast.Subscript) or (isinstance(it, ast.Call) and last_name(it) in _TAKES_PART) for it in nodes
    )


def _is_surely_an_array(value: Value) -> bool:
    chain = _chain(value)
    indices = [it.node.slice for it in chain if isinstance(it.node, ast.Subscript)]
    axes = (axis for it in indices if isinstance(it, ast.Tuple) for axis in it.elts)
    return any(isinstance(it, ast.Slice) or ast.unparse(it) == "..." for it in axes) or any(
        source.op == "forward" for it in chain for source in it.inputs
    )


def _writes_to_base(node: ast.expr, place: Place, evidence: Evidence) -> bool:
    """Whether a later statement of the block changes, in place, a variable whose memory the view shares."""
    stores = (it for value in evidence.program.record.values[node] for it in _chain(value) if it.op == "store")
    names = {ast.unparse(target) for it in stores for target in getattr(it.node, "targets", ())}
    later = (it for statement in place.block[place.block.index(place.stmt) + 1 :] for it in ast.walk(statement))
    for it in later:
        match it:
            case ast.AugAssign(target=base) | ast.Subscript(value=base, ctx=ast.Store()) if ast.unparse(base) in names:
                return True
            case ast.Call(func=ast.Attribute(value=base, attr=name)) if (
                name.endswith("_") and ast.unparse(base) in names
            ):
                return True
    return False


RULE = Rule(CODE, check, order=55)
