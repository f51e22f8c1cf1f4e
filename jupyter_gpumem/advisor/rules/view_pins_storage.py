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
from dataclasses import dataclass, field

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import changed_roots, repeated_fill
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.fills import item_stores
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.flow.values import (
    REFERENCES,
    Box,
    Computed,
    Const,
    Either,
    Forward,
    FrozenContainer,
    Instance,
    Place,
    Stored,
    Value,
    stored_expression,
    upstream,
)
from jupyter_gpumem.advisor.phrases import function_of
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.proof.copies import nothing_writes_to
from jupyter_gpumem.advisor.proof.gradients import graph_is_unused
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule, recalled
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import first_target, is_call_of, last_name
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.holdings import Holding, common_path
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.model.report import Finding, Fix, Location
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "view-pins-storage"

_MOST_HOLDERS = 32
_MOST_PARTS = 200
_FEWEST_PILED = 3
_LEAST_GROWTH = 1.05  # of the unused bytes, for a holder to count as changed
_SEQUENCES = ("chunk", "split", "unbind")
_ARRAYS = ("DataFrame", "Series", "Tensor", "ndarray")
_COPY = {"tensor": ".clone()", "array": ".copy()", "arrow": ".iloc[::-1].iloc[::-1].copy()"}
_ARROW = " Plain `.copy()` would go on sharing text that pandas keeps in Arrow, and reversing the rows twice does not."


@dataclass
class ViewGroup:
    """The holders of views that one loop fills, or that lie under one variable. They get one finding."""

    indices: list[int] = field(default_factory=list)
    holdings: list[Holding] = field(default_factory=list)  # largest first
    stores: list[Value] = field(default_factory=list)  # that put the views there

    @property
    def unviewed_bytes(self) -> int:
        return sum(holding.unviewed_bytes for holding in self.holdings)


def check(evidence: Evidence) -> Iterator[Claim]:
    suspects = _suspects(evidence)
    if not suspects or sum(holding.unviewed_bytes for holding in suspects.values()) < evidence.warn_above:
        return
    changed = _changed_roots(list(suspects.values()), evidence)
    yield from recalled(evidence, CODE, (holding for holding in suspects.values() if holding.root not in changed))
    largest = list(suspects)[:_MOST_HOLDERS]
    for group in _groups([index for index in largest if suspects[index].root in changed], evidence):
        if group.unviewed_bytes >= evidence.warn_above:
            yield Claim(_finding(group, evidence), frozenset(group.indices))


def _suspects(evidence: Evidence) -> dict[int, Holding]:
    """By their index in the snapshot. Those that keep the most unused bytes come first."""
    holdings = evidence.snapshot.holdings
    indices = [
        index
        for index, holding in enumerate(holdings)
        if _is_suspect(holding, evidence) and index not in evidence.explained
    ]
    indices.sort(key=lambda index: -holdings[index].unviewed_bytes)
    return {index: holdings[index] for index in indices}


def _is_suspect(holding: Holding, evidence: Evidence) -> bool:
    if not holding.pinned_storages or holding.root.kind in ("output", "library") or holding.is_model:
        return False
    if holding.pinned_storages >= _FEWEST_PILED:
        return not holding.graph or holding.graph.spent
    # In the middle of a cell, the base may belong to an iterator that no scan can see.
    return not holding.graph and not evidence.is_unfinished(holding) and not holding.weight_bytes


def _changed_roots(holdings: list[Holding], evidence: Evidence) -> set[Root]:
    changed = changed_roots(evidence, {holding.root for holding in holdings})
    if evidence.previous:  # a view starts to cost when its base is let go, though it reaches no more bytes than before
        before = {holding.path: holding.unviewed_bytes for holding in evidence.previous.holdings}
        for holding in holdings:
            if holding.unviewed_bytes > _LEAST_GROWTH * before.get(holding.path, 0):
                changed.add(holding.root)
    return changed


def _groups(indices: list[int], evidence: Evidence) -> list[ViewGroup]:
    groups: dict[ast.AST | Root, ViewGroup] = {}
    for index in indices:
        holding = evidence.snapshot.holdings[index]
        stores = _stores(holding, evidence)
        if holding.root.kind == "temporary" and not any(_is_view(leaf) for store in stores for leaf in _leaves(store)):
            continue  # the views are a library's own, in the middle of its work
        turns = stores[0].place.turns if stores and stores[0].place else ()
        group = groups.setdefault(turns[-1].loop if turns else holding.root, ViewGroup())
        group.indices.append(index)
        group.holdings.append(holding)
        group.stores += stores
    return list(groups.values())


def _stores(holding: Holding, evidence: Evidence) -> list[Value]:
    """The statements that put the views there."""
    if repeated := repeated_fill(evidence, holding):
        return repeated[:1]
    for start in evidence.program.candidates(holding, evidence.snapshot.stack):
        if isinstance(start, Stored) and start.place:
            items = [store for store in item_stores(start) if any(map(_is_view, store.objects))]
            return items or [start]
    return []


def _finding(group: ViewGroup, evidence: Evidence) -> Finding:
    lead, path = group.holdings[0], common_path(group.holdings)
    store = group.stores[0] if group.stores else None
    if lead.root.kind == "temporary" and store and store.place:
        path = first_target(store.place.stmt) or path
    kept_bytes = sum(holding.owned_bytes - holding.owned_graph_bytes for holding in group.holdings)
    used_bytes, device = kept_bytes - group.unviewed_bytes, main_device(lead.owned)
    verb = "kept" if evidence.snapshot.running else "keeps"
    why = "A slice is a view: it keeps all of the tensor or array that it was taken from."
    if any("arrow" in holding.view_kinds for holding in group.holdings):
        why += _ARROW
    return Finding(
        CODE,
        "warning" if _is_surely_waste(group, used_bytes, evidence) else "note",
        f"`{path}` {verb} {format_size(kept_bytes)} {on_device(device)} alive, and uses {format_size(used_bytes)}",
        why=why,
        bytes=group.unviewed_bytes,
        device=device,
        holder=path,
        location=_where_sliced(store) if store else None,
        fixes=(_fix(group, evidence),),
        function=function_of(lead),
    )


def _is_surely_waste(group: ViewGroup, used_bytes: int, evidence: Evidence) -> bool:
    if sum(holding.pinned_storages for holding in group.holdings) >= _FEWEST_PILED:
        return True
    if not group.stores or (place := group.stores[0].place) is None:
        return False
    is_left_by_loop = place.turns and group.holdings[0].length is None
    return not is_left_by_loop and group.unviewed_bytes >= 2 * max(used_bytes, evidence.warn_above)


def _where_sliced(store: Value) -> Location | None:
    """The line that takes the view, or failing that, the one that stores it."""
    slices = [source for source in _shared_sources(store) if isinstance(source.node, ast.Subscript)]
    best = next(filter(_is_surely_an_array, slices), slices[0] if slices else store)
    return locate(best.place, best.node) if best.place else None


def _fix(group: ViewGroup, evidence: Evidence) -> Fix:
    kinds = {kind for holding in group.holdings for kind in holding.view_kinds}
    if "arrow" in kinds:
        if not _is_from_pandas(group):
            return offer("Store a copy of the part. `take()` makes one of Arrow's data, where `slice()` does not")
        kinds = {"arrow"}  # whose copy also serves for the columns of numbers
    try:
        return _store_copies(group, kinds, evidence)
    except CannotRewrite as refusal:
        calls = " or ".join(f"`{_COPY[kind]}`" for kind in sorted(kinds))
        condition = doubt("they stay the same if nothing writes to either afterwards")
        return offer(f"Store a copy of the part, with {calls}", condition, refusal=refusal)


def _is_from_pandas(group: ViewGroup) -> bool:
    if all(holding.kind in ("DataFrame", "Series") for holding in group.holdings):
        return True
    nodes = (source.node for store in group.stores for source in _shared_sources(store))
    return any(last_name(getattr(node, "value", node)) in ("head", "iloc", "loc", "tail") for node in nodes)


def _store_copies(group: ViewGroup, kinds: set[str], evidence: Evidence) -> Fix:
    draft = Draft(evidence)
    if not (targets := _targets(group, evidence)):
        raise CannotRewrite("the source does not show where the view is taken")
    has_graph = any(holding.graph for holding in group.holdings)
    calls = set()
    for node, place in targets.items():
        call = _copy_call(node, kinds, has_graph=has_graph)
        draft.at(place).call_method(node, call)
        calls.add(call)

    values = [value for node in targets for value in evidence.program.record.values[node]]
    was_written = any(holding.has_written_view for holding in group.holdings)
    conditions = [
        nothing_writes_to(evidence, _with_their_stores(values, group.stores, evidence), was_written=was_written)
    ]
    if has_graph:
        conditions.append(graph_is_unused(evidence, "the stored values", group.stores))
    call = min(calls)
    in_place = [line for holding in group.holdings for line in _copying(holding, call)] if len(calls) == 1 else []
    return draft.fix(f"Store a copy of the part, with `{call}`", *conditions, holders=group.indices, in_place=in_place)


def _copy_call(node: ast.expr, kinds: set[str], *, has_graph: bool) -> str:
    if last_name(node) == "numpy":
        return _COPY["array"]
    if len(kinds) != 1:
        raise CannotRewrite("it may be a tensor or an array")
    (kind,) = kinds
    return f".detach(){_COPY[kind]}" if has_graph and kind == "tensor" else _COPY[kind]


def _with_their_stores(values: list[Value], stores: list[Value], evidence: Evidence) -> Iterator[tuple[Value, int]]:
    """Each value with the moment at which it is stored. It may be older than that, and only later writes count."""
    moments = sorted(run.after for store in stores if store.node for run in evidence.program.record.stores[store.node])
    return ((value, next((moment for moment in moments if moment >= value.after), value.after)) for value in values)


def _copying(holding: Holding, call: str) -> list[str]:
    """Code that replaces the views by copies where they are."""
    path, is_flat = holding.path, holding.arrays == holding.length
    if holding.kind in _ARRAYS:
        return [f"{path} = {path}{call}"]
    if holding.kind == "dict" and is_flat:
        return [f"{path}.update({{key: part{call} for key, part in {path}.items()}})"]
    if holding.kind == "list" and is_flat:
        return [f"{path}[:] = [part{call} for part in {path}]"]
    return []


def _targets(group: ViewGroup, evidence: Evidence) -> dict[ast.expr, Place]:
    """What to copy: each stored expression that is one array, and else the views among its parts."""
    is_filled = all(store.place and store.place.turns for store in group.stores)
    is_flat = all(
        holding.kind in _ARRAYS or (is_filled and holding.arrays == holding.length) for holding in group.holdings
    )
    targets: dict[ast.expr, Place] = {}
    for store in group.stores:
        if store.place and (stored := _stored_array(store, evidence, is_flat=is_flat)):
            targets[stored] = store.place
        else:
            targets.update(_views_within(store))
    return targets


def _stored_array(store: Value, evidence: Evidence, *, is_flat: bool) -> ast.expr | None:
    """The stored expression, if it is one array. `is_flat` says that the scan found one array for each store."""
    if (stored := stored_expression(store)) is None:
        return None
    takes_items = isinstance(store.node, ast.AugAssign) or is_call_of(store.node, "extend")
    if isinstance(stored, ast.Call) and last_name(stored) in ("list", "tuple") and len(stored.args) == 1:
        stored, takes_items = stored.args[0], True
    values = evidence.program.record.values.get(stored, [])
    if not values or last_name(stored) in _SEQUENCES:
        return None
    if any(isinstance(source, Const) or _is_record(source) for value in values for source in value.objects):
        return None
    return stored if _is_view(values[-1]) or (is_flat and not takes_items) else None


def _views_within(store: Value) -> Iterator[tuple[ast.expr, Place]]:
    steps = (ast.Subscript, ast.Call, ast.Attribute)
    views = [leaf for leaf in _leaves(store) if _is_view(leaf) and isinstance(leaf.node, steps)]
    # `names[i]` may be a string, so among several expressions only those count that are sure to give an array.
    arrays = list(filter(_is_surely_an_array, views))
    if not arrays and len({view.node for view in views}) == 1:
        arrays = views
    for view in arrays:
        if isinstance(view.node, ast.expr) and view.place and not _is_one_item(view.node, view.place):
            yield view.node, view.place


def _is_one_item(node: ast.expr, place: Place) -> bool:
    """An item of a loop or of an unpacking has the node of its source, though that expression gives all the items."""
    iterables = [loop.iter for loop in ast.walk(place.stmt) if isinstance(loop, (ast.For, ast.comprehension))]
    return node in iterables or is_call_of(node, *_SEQUENCES)


def _is_record(value: Value) -> bool:
    """A container or an object, also of a class that the analysis cannot see into, such as a named tuple."""
    is_named_tuple = isinstance(value, Computed) and value.callee_maker == "collections.namedtuple"
    is_made = is_named_tuple or value.maker.rpartition(".")[2][:1].isupper()
    return isinstance(value, (Box, Instance)) or (
        is_made and isinstance(value.node, ast.Call) and not is_call_of(value.node, *vocabulary.SHARES)
    )


def _leaves(container: Value) -> list[Value]:
    """The values within it that are no containers themselves."""
    leaves, pending = [], [container]
    for value in pending:
        if isinstance(value, (Stored, Either, FrozenContainer)) or _is_record(value):
            pending += [part for part in (*value.inputs, *value.slots.values(), *value.items) if part not in pending]
        else:
            leaves.append(value)
        if len(pending) > _MOST_PARTS:
            break
    return leaves


def _shared_sources(store: Value) -> Iterator[Value]:
    """The values within what is stored, and those whose memory they share."""
    return (source for leaf in _leaves(store) for source in _chain(leaf))


def _chain(value: Value) -> list[Value]:
    """The value, and those whose memory it shares."""

    def shares(source: Value) -> bool:
        is_method = isinstance(source.node, (ast.Call, ast.Attribute)) and last_name(source.node) in vocabulary.SHARES
        is_step = isinstance(source.node, ast.Subscript) or is_method
        return isinstance(source, REFERENCES) or (is_step and not _is_record(source))

    return upstream([value], shares)


def _is_view(value: Value) -> bool:
    nodes = (source.node for source in _chain(value) if not isinstance(source, Stored))
    return any(isinstance(node, ast.Subscript) or is_call_of(node, *vocabulary.TAKES_PART) for node in nodes)


def _is_surely_an_array(value: Value) -> bool:
    """An index with several axes, such as `x[:, 0]`, gives an array, and so does one into a model's output."""
    chain = _chain(value)
    indices = [link.node.slice for link in chain if isinstance(link.node, ast.Subscript)]
    axes = (axis for index in indices if isinstance(index, ast.Tuple) for axis in index.elts)
    if any(isinstance(axis, ast.Slice) or ast.unparse(axis) == "..." for axis in axes):
        return True
    return any(isinstance(source, Forward) for link in chain for source in link.inputs)


RULE = Rule(CODE, check, LEAK, order=55)
