"""Finds the memory that outlives a deleted or replaced variable.

Two scans around the deletion prove it by addresses. Without the first, as after a late load, the source must show it.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import sharers
from jupyter_gpumem.advisor.flow.fills import item_stores
from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.flow.values import Place, Value, freeze, upstream
from jupyter_gpumem.advisor.source.identifiers import cells_with, identifiers
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import is_call_of
from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.holdings import Holding, Part
from jupyter_gpumem.model.paths import Root

_KEEP_THEIR_ARGUMENTS = ("DataLoader", "Subset", "TensorDataset", "from_numpy", "groupby", "partial")
_MOST_HOLDERS = 16
_MOST_DROPS = 64


@dataclass(frozen=True, eq=False)
class Drop:
    name: str
    is_deleted: bool  # or set to None
    was_model: bool
    place: Place | None
    old: Value | None


@dataclass(eq=False)
class Stale:
    """The variables whose memory the same holders keep."""

    drops: list[Drop]
    parts: list[Part]


def stale_memory(evidence: Evidence, roots: Collection[Root]) -> list[Stale]:
    """Of what the variables `roots` hold."""
    snapshot = evidence.snapshot
    groups: list[Stale] = []
    proven = list(_by_address(evidence, roots))
    for drop, parts in (
        *proven,
        *(shown for shown in _by_source(evidence, roots) if shown[0].name not in {x.name for x, _ in proven}),
    ):
        owners = {
            at
            for at in sharers(parts)
            if _had_it_first(snapshot.holdings[at], drop, evidence.program)
            or _lent_it(snapshot.holdings[at], drop, evidence.program)
        }
        parts = [part for part in parts if part.holders.isdisjoint(evidence.explained | owners)]
        if not parts:
            continue
        group = next((group for group in groups if not sharers(group.parts).isdisjoint(sharers(parts))), None)
        if group is None:
            groups.append(group := Stale([], []))
        group.drops += [drop] * all(known.name != drop.name for known in group.drops)
        group.parts += [part for part in parts if all(known is not part for known in group.parts)]
    return [group for group in groups if sum(part.bytes for part in group.parts) >= evidence.warn_above]


def is_made_by_a_library(holding: Holding, program: Program) -> bool:
    """Of its variable, as in `trainer = Trainer(model)`."""
    return any(target.op == "data" for start in _starts(holding, program) for target in start.objects)


def _had_it_first(holding: Holding, drop: Drop, program: Program) -> bool:
    """A variable that is older than the dropped object and was given nothing since. That one only shared its data."""
    made = [target.place.moment for target in drop.old.objects if target.place] if drop.old else []
    starts = [start for start in _starts(holding, program) if start.place and made and start.place.moment < min(made)]
    is_unchanged = not any(
        target.items or target.slots or target.op in ("function", "class")
        for start in starts
        for target in start.objects
    )
    return bool(starts) and is_unchanged and not holding.weight_bytes


def _lent_it(holding: Holding, drop: Drop, program: Program) -> bool:
    """Whether the dropped name was a second one for what the holder had: `alias = df`, or `x = data["x"]`."""
    if drop.old is None or drop.old.place is None:
        return False
    objects, named_at = set(drop.old.objects), drop.old.place.moment
    for start in _starts(holding, program):
        for store in (start, *_stores_within(start)):
            if store.place and store.place.moment < named_at and not objects.isdisjoint(store.objects):
                return True
    return False


def _stores_within(value: Value) -> list[Value]:
    attributes = [attribute for target in value.objects for attribute in target.slots.values()]
    return [*attributes, *item_stores(value)]


def _by_address(evidence: Evidence, roots: Collection[Root]) -> Iterator[tuple[Drop, list[Part]]]:
    snapshot = evidence.snapshot
    if sum(sum(variable.kept.values()) for variable in snapshot.deleted) < evidence.warn_above:
        return
    for variable in snapshot.deleted:
        kept = ((part, sum(size for at, size in part.blocks.items() if at in variable.kept)) for part in snapshot.parts)
        parts = [part if 10 * size > 9 * part.bytes else replace(part, bytes=size) for part, size in kept if size]
        holdings = [sharer for at in sharers(parts) if not (sharer := snapshot.holdings[at]).root.is_pin]
        if not any(holding.root in roots for holding in holdings):
            continue
        program = evidence.program
        drops = [drop for drop in _drops(program) if drop.name == variable.name]
        # A name that was only a view or an alias of the holder's own data leaves nothing stale behind.
        origins = {value.origin or value for drop in drops[:1] if drop.old for value in _behind(drop.old)}
        if any(start in origins for holding in holdings for start in _starts(holding, program)):
            continue
        handed_on = (drop for drop in drops if any(_is_made_from(holding, drop, program) for holding in holdings))
        drop = next((latest for latest in drops[:1] if latest.is_deleted or variable.was_model), None) or next(
            handed_on, None
        )
        if drop is not None:
            yield replace(drop, was_model=drop.was_model or variable.was_model), parts


def _by_source(evidence: Evidence, roots: Collection[Root]) -> Iterator[tuple[Drop, list[Part]]]:
    snapshot = evidence.snapshot
    may_drop = _may_have_deleted(evidence)
    own = [
        (at, holding)
        for at, holding in enumerate(snapshot.holdings)
        if holding.root in roots and holding.root.kind == "global"
    ]
    for at, holding in sorted(own, key=lambda entry: -entry[1].weight_bytes - entry[1].owned_bytes)[:_MOST_HOLDERS]:
        parts = [part for part in snapshot.parts if at in part.holders and not part.is_graph]
        if holding.weight_bytes and holding.length is None:
            parts = [
                part for part in parts if not any(_is_variable(snapshot.holdings[other]) for other in part.holders)
            ]
            has_model = _has_model(parts, snapshot)
            has_weights = sum(part.bytes for part in parts) >= holding.weight_bytes
            weights_are_free = has_weights and not _weights_have_owner(at, snapshot)
            if weights_are_free and (may_drop or not has_model or _sets_a_variable_to_none(evidence)):
                for drop in _drops(evidence.program)[:_MOST_DROPS]:
                    if drop.was_model and _is_made_from(holding, drop, evidence.program):
                        yield drop, _without(drop.name, parts, snapshot)
        elif may_drop:
            # What a loop deletes after storing it is a container's growth, and not a leftover.
            drops = (
                drop for drop in _drops(evidence.program) if drop.is_deleted and drop.place and not drop.place.turns
            )
            deleted = {target: drop for drop in drops if drop.old for target in drop.old.objects}
            for start in evidence.program.candidates(holding)[:1]:
                for drop in dict.fromkeys(_contained(start, deleted) or ()):
                    yield drop, _without(drop.name, parts, snapshot)


def _may_have_deleted(evidence: Evidence) -> bool:
    if evidence.previous is None or evidence.is_asked:
        return bool(cells_with(evidence.cells, "del"))
    has_left_memory = any(variable.is_deleted and variable.likely for variable in evidence.snapshot.deleted)
    return has_left_memory or "del" in identifiers(evidence.cell.source)


def _sets_a_variable_to_none(evidence: Evidence) -> bool:
    trees = (parsed.tree for cell in evidence.cells if "None" in cell.text and (parsed := parse(cell.text)))
    values = (statement.value for tree in trees for statement in tree.body if isinstance(statement, ast.Assign))
    return any(isinstance(value, ast.Constant) and value.value is None for value in values)


def _is_variable(holding: Holding) -> bool:
    """A model or a single weight under a name of its own."""
    return (
        not holding.steps
        and not holding.root.is_pin
        and (holding.is_model or (holding.arrays == 1 and not holding.graph))
    )


def _weights_have_owner(at: int, snapshot: Snapshot) -> bool:
    shared = sum(
        part.bytes
        for part in snapshot.parts
        if at in part.holders and any(_is_variable(snapshot.holdings[x]) for x in part.holders)
    )
    return 2 * shared > snapshot.holdings[at].weight_bytes


def _has_model(parts: list[Part], snapshot: Snapshot) -> bool:
    return any(
        holding.is_model and not holding.root.is_pin for holding in map(snapshot.holdings.__getitem__, sharers(parts))
    )


def _without(name: str, parts: list[Part], snapshot: Snapshot) -> list[Part]:
    return [part for part in parts if all(snapshot.holdings[at].root != Root(name) for at in part.holders)]


def _drops(program: Program) -> list[Drop]:
    """Each time that a variable of the notebook lost its object, latest first."""
    record = program.record

    def drop(name: str, is_deleted: bool, place: Place, old: Value) -> Drop:
        was_model = any(target.is_model for target in old.objects)
        return Drop(name, is_deleted, was_model, place, old)

    found = [drop(name, True, place, old) for name, place, old in record.deletions]
    for name, stores in record.notebook.history.items():
        for old, new in zip(stores[-9:], stores[-9:][1:], strict=False):
            if new.place and old.objects != new.objects and old.objects[0].op not in ("const", "import", "function"):
                is_none = all(target.op == "const" and target.detail is None for target in new.objects)
                found += [drop(name, is_none, new.place, old)] * all(known.old is not old for known in found)

    def moment(drop: Drop) -> tuple[int, int]:
        return (drop.place.top.code.execution_count or 0, drop.place.stmt.lineno) if drop.place else (0, 0)

    return sorted(found, key=moment)[::-1]


def _starts(holding: Holding, program: Program) -> list[Value]:
    return program.candidates(replace(holding, steps=()))[:1]


def _behind(value: Value) -> list[Value]:
    attributes = [
        attribute for target in value.objects if target.op == "instance" for attribute in target.slots.values()
    ]
    return upstream(map(freeze, [value, *attributes, *item_stores(value)]), lambda _: True)


def _is_made_from(holding: Holding, drop: Drop, program: Program) -> bool:
    return any((value.origin or value) is drop.old for start in _starts(holding, program) for value in _behind(start))


def _contained(value: Value, deleted: dict[Value, Drop], depth: int = 0) -> list[Drop] | None:
    """The deleted variables that are all that `value` refers to. None if it has other data too."""
    found: list[Drop] = []
    for target in (value.origin or value).objects:
        target = target.inputs[0] if target.op == "contents" else target
        if target in deleted:
            found.append(deleted[target])
        elif target.op != "const":
            is_wrapper = is_call_of(target.node, *_KEEP_THEIR_ARGUMENTS)
            inner = target.inputs if is_wrapper else [*target.slots.values(), *target.items]
            if depth > 3 or not (is_wrapper or target.op in ("box", "instance")):
                return None
            for drops in (_contained(member, deleted, depth + 1) for member in inner):
                if drops is None:
                    return None
                found += drops
    return found
