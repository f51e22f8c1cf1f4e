"""A small view keeps the whole of a large tensor or array alive.

## Why it costs memory

Slicing copies nothing. `tokens[:, 0]` is a window onto the memory of `tokens`, all of which stays as long as the window
does. `.detach()` and `.numpy()` share it too, and so does `.cpu()` for a tensor that is there already. The same holds
for slices of NumPy arrays, and for rows and columns taken from a pandas frame. A slice of a Series of texts or
other objects keeps every one of them.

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

For NumPy and pandas it is `.copy()`. From pandas 3, a column of text lives in Arrow, and `.copy()` still shares it.
Reversing the rows does copy them, so the edit reverses them twice: `.iloc[::-1].iloc[::-1].copy()`.

## When results change

The numbers stay the same. A copy no longer follows later writes to its base, nor the base those to the copy.
If the code makes any, the fix names the line and says that results change.

## False alarms

Views of something that you still hold cost nothing, and are not reported. Nor are views that together cover their base.
A single view that a loop has left behind is only a note.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import changed_roots, repeated_fill
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.fills import item_stores
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.flow.values import Place, Value, upstream
from jupyter_gpumem.advisor.phrases import function_of
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.proof.copies import nothing_writes_to
from jupyter_gpumem.advisor.proof.gradients import graph_is_unused
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule, recalled
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import first_target, is_call_of, last_name
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.holdings import Holding, common_path
from jupyter_gpumem.model.report import Finding, Fix, Location
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "view-pins-storage"

_MOST_HOLDERS = 32
_MOST_PARTS = 200
_FEWEST_PILED = 3
_SEQUENCES = ("chunk", "split", "unbind")
_ARRAYS = ("DataFrame", "Series", "Tensor", "ndarray")
_COPY = {"tensor": ".clone()", "array": ".copy()", "arrow": ".iloc[::-1].iloc[::-1].copy()"}
_ARROW = " Plain `.copy()` would go on sharing text that pandas keeps in Arrow, and reversing the rows twice does not."

Group = list[tuple[int, Holding]]


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    found = [(at, holding) for at, holding in enumerate(snapshot.holdings) if _is_suspect(holding, evidence)]
    found = sorted((entry for entry in found if entry[0] not in evidence.explained), key=lambda entry: -entry[1].unviewed_bytes)
    if not found or sum(holding.unviewed_bytes for _, holding in found) < evidence.warn_above:
        return
    changed = changed_roots(evidence, {holding.root for _, holding in found})
    if evidence.previous:  # a view starts to cost when its base is let go, and is no larger for that
        before = {holding.path: holding.unviewed_bytes for holding in evidence.previous.holdings}
        changed |= {holding.root for _, holding in found if holding.unviewed_bytes > 1.05 * before.get(holding.path, 0)}
    yield from recalled(evidence, CODE, (holding for _, holding in found if holding.root not in changed))
    groups: dict[object, tuple[list[Value], Group]] = {}
    for at, holding in (entry for entry in found[:_MOST_HOLDERS] if entry[1].root in changed):
        stores = _stores(holding, evidence)
        if holding.root.kind == "temporary" and not any(_is_view(leaf) for store in stores for leaf in _leaves(store)):
            continue  # they are a library's own, in the middle of its work
        turns = stores[0].place.turns if stores and stores[0].place else ()
        known, group = groups.setdefault(turns[-1].loop if turns else holding.root, ([], []))
        known += stores
        group.append((at, holding))
    for stores, group in groups.values():
        if sum(holding.unviewed_bytes for _, holding in group) >= evidence.warn_above:
            yield _claim(stores, group, evidence)


def _is_suspect(holding: Holding, evidence: Evidence) -> bool:
    if not holding.pinned_storages or holding.root.kind in ("output", "library") or holding.is_model:
        return False
    if holding.pinned_storages >= _FEWEST_PILED:
        return not holding.graph or holding.graph.spent
    # In the middle of a cell, the base may belong to an iterator that no scan can see.
    return not holding.graph and not evidence.is_unfinished(holding) and not holding.weight_bytes


def _stores(holding: Holding, evidence: Evidence) -> list[Value]:
    """The statements that put the views there."""
    if repeated := repeated_fill(evidence, holding):
        return repeated[:1]
    for start in evidence.program.candidates(holding, evidence.snapshot.stack):
        if start.op == "store" and start.place:
            items = [store for store in item_stores(start) if any(map(_is_view, store.objects))]
            return items or [start]
    return []


def _claim(stores: list[Value], group: Group, evidence: Evidence) -> Claim:
    holdings = [holding for _, holding in group]
    lead, path = holdings[0], common_path(holdings)
    size, device = sum(holding.unviewed_bytes for holding in holdings), main_device(lead.owned)
    needed = sum(holding.owned_bytes - holding.owned_graph_bytes for holding in holdings) - size
    store = stores[0] if stores else None
    if lead.root.kind == "temporary":
        statement = store.place.stmt if store and store.place else None
        path = first_target(statement) or path
    is_pile = sum(holding.pinned_storages for holding in holdings) >= _FEWEST_PILED
    is_leftover = store is None or store.place is None or (bool(store.place.turns) and lead.length is None)
    is_sure = is_pile or (not is_leftover and size >= 2 * max(needed, evidence.warn_above))
    verb = "kept" if evidence.snapshot.running else "keeps"
    why = "A slice is a view: it keeps all of the tensor or array that it was taken from."
    finding = Finding(
        CODE,
        "warning" if is_sure else "note",
        f"`{path}` {verb} {format_size(size + needed)} {on_device(device)} alive, and uses {format_size(needed)}",
        why + _ARROW if any("arrow" in holding.view_kinds for holding in holdings) else why,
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
    slices = [source for leaf in _leaves(store) for source in _chain(leaf) if isinstance(source.node, ast.Subscript)]
    found = next(iter([*filter(_is_surely_an_array, slices), *slices]), store)
    return locate(found.place, found.node) if found.place else None


def _fix(stores: list[Value], group: Group, evidence: Evidence) -> Fix:
    kinds = {kind for _, holding in group for kind in holding.view_kinds}
    if "arrow" in kinds:
        if not all(holding.kind in ("DataFrame", "Series") for _, holding in group) and not _is_from_pandas(stores):
            return offer("Store a copy of the part. `take()` makes one of Arrow's data, where `slice()` does not")
        kinds = {"arrow"}  # whose copy also serves for the columns of numbers
    has_graph = any(holding.graph for _, holding in group)
    is_filled = all(store.place and store.place.turns for store in stores)
    is_flat = all(holding.kind in _ARRAYS or (is_filled and holding.arrays == holding.length) for _, holding in group)
    try:
        draft = Draft(evidence)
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
        values = [value for node in targets for value in evidence.program.record.values[node]]
        was_written = any(holding.has_written_view for _, holding in group)
        conditions = [nothing_writes_to(evidence, _with_their_stores(values, stores, evidence), was_written)]
        conditions += [graph_is_unused(evidence, "the stored values", stores)] * has_graph
        in_place = [line for _, holding in group if len(calls) == 1 for line in _copying(holding, min(calls))]
        title, holders = f"Store a copy of the part, with `{min(calls)}`", [at for at, _ in group]
        return draft.fix(title, *conditions, holders=holders, in_place=in_place)
    except CannotRewrite as refusal:
        title = f"Store a copy of the part, with {' or '.join(f'`{_COPY[kind]}`' for kind in sorted(kinds))}"
        return offer(title, doubt("they stay the same if nothing writes to either afterwards"), refusal=refusal)


def _is_from_pandas(stores: list[Value]) -> bool:
    nodes = (source.node for store in stores for leaf in _leaves(store) for source in _chain(leaf))
    return any(last_name(getattr(node, "value", node)) in ("head", "iloc", "loc", "tail") for node in nodes)


def _with_their_stores(values: list[Value], stores: list[Value], evidence: Evidence) -> Iterator[tuple[Value, int]]:
    """A variable's value is older than the line that stores it, and only later writes count."""
    moments = sorted(run.after for store in stores if store.node for run in evidence.program.record.stores[store.node])
    return ((value, next((at for at in moments if at >= value.after), value.after)) for value in values)


def _copying(holding: Holding, call: str) -> list[str]:
    """Code that replaces the views by copies where they are."""
    path, is_flat = holding.path, holding.arrays == holding.length
    if holding.kind in _ARRAYS:
        return [f"{path} = {path}{call}"]
    if holding.kind == "dict" and is_flat:
        return [f"{path}.update({{key: part{call} for key, part in {path}.items()}})"]
    return [f"{path}[:] = [part{call} for part in {path}]"] * (holding.kind == "list" and is_flat)


def _expressions(store: Value, is_flat: bool, evidence: Evidence) -> list[tuple[ast.expr, Place]]:
    """What to copy: the stored expression if it is one array, and else the views among its parts.

    `is_flat` says that the scan found one array for each store.
    """
    node, place, stored = store.node, store.place, store.detail
    takes_items = isinstance(node, ast.AugAssign) or is_call_of(node, "extend")
    if isinstance(stored, ast.Call) and last_name(stored) in ("list", "tuple") and len(stored.args) == 1:
        stored, takes_items = stored.args[0], True
    values = evidence.program.record.values.get(stored, [])
    is_record = any(source.op == "const" or _is_record(source) for value in values for source in value.objects)
    is_one_array = values and not is_record and last_name(stored) not in _SEQUENCES
    if place and is_one_array and (_is_view(values[-1]) or (is_flat and not takes_items)):
        return [(stored, place)]
    views = [
        leaf
        for leaf in _leaves(store)
        if _is_view(leaf) and isinstance(leaf.node, (ast.Subscript, ast.Call, ast.Attribute))
    ]
    # `names[i]` may be a string. An index with several axes, or into a model's output, is sure to give an array.
    sure = [view for view in views if _is_surely_an_array(view)] or (views if len({view.node for view in views}) == 1 else [])
    return [(view.node, view.place) for view in sure if isinstance(view.node, ast.expr) and view.place and _is_whole(view)]


def _is_record(value: Value) -> bool:
    """A container or an object, also of a class that the analysis cannot see into, such as a named tuple."""
    is_made = value.detail == "collections.namedtuple" or value.maker.rpartition(".")[2][:1].isupper()
    return value.op in ("box", "instance") or (
        is_made and isinstance(value.node, ast.Call) and not is_call_of(value.node, *vocabulary.SHARES)
    )


def _leaves(value: Value) -> list[Value]:
    """The values within it that are no containers."""
    found, pending = [], [value]
    for current in pending:
        if current.op in ("store", "either", "contents") or _is_record(current):
            pending += [part for part in (*current.inputs, *current.slots.values(), *current.items) if part not in pending]
        else:
            found.append(current)
        if len(pending) > _MOST_PARTS:
            break
    return found


def _is_whole(value: Value) -> bool:
    """An item of a loop or of an unpacking has its source's node, and is not what that expression gives."""
    statement = value.place.stmt if value.place else None
    sources = (
        [node.iter for node in ast.walk(statement) if isinstance(node, (ast.For, ast.comprehension))] if statement else []
    )
    return value.node not in sources and not is_call_of(value.node, *_SEQUENCES)


def _chain(value: Value) -> list[Value]:
    """The value, and those whose memory it shares."""

    def shares(source: Value) -> bool:
        is_method = isinstance(source.node, (ast.Call, ast.Attribute)) and last_name(source.node) in vocabulary.SHARES
        is_step = isinstance(source.node, ast.Subscript) or is_method
        return source.op in ("store", "either") or (is_step and not _is_record(source))

    return upstream([value], shares)


def _is_view(value: Value) -> bool:
    nodes = (source.node for source in _chain(value) if source.op != "store")
    return any(isinstance(node, ast.Subscript) or is_call_of(node, *vocabulary.TAKES_PART) for node in nodes)


def _is_surely_an_array(value: Value) -> bool:
    chain = _chain(value)
    indices = [source.node.slice for source in chain if isinstance(source.node, ast.Subscript)]
    axes = (axis for index in indices if isinstance(index, ast.Tuple) for axis in index.elts)
    return any(isinstance(axis, ast.Slice) or ast.unparse(axis) == "..." for axis in axes) or any(
        source.op == "forward" for link in chain for source in link.inputs
    )


RULE = Rule(CODE, check, LEAK, order=55)
