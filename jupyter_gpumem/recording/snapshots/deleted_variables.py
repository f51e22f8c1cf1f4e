"""Follows the memory of a variable after the variable is gone, by the addresses that one scan and the next saw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.holdings import Blocks, DeletedVariable, Holding, Part
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.model.sizes import MIB

_MOST_REMEMBERED = 32


def with_deleted_variables(
    now: Snapshot, before: Snapshot | None, namespace: Mapping[str, object], mentioned: Collection[str]
) -> Snapshot:
    """`mentioned` are the words of the cell that ran in between."""
    if before is None:
        return now
    deleted = {
        variable.name: variable
        for variable in before.deleted
        if not (variable.is_deleted and variable.name in namespace)
    }
    deleted.update({variable.name: variable for variable in _newly_deleted(before, namespace, mentioned)})
    if not deleted:
        return now
    old_parts, new_parts = ({at: part for part in snapshot.parts for at in part.blocks} for snapshot in (before, now))
    graphs = {_key(holding) for holding in before.holdings if holding.graph and holding.root.name not in mentioned}
    continuity: dict[tuple[int, int], bool] = {}

    def is_continuous(old: Part | None, new: Part) -> bool:
        """Whether a holder has had the block throughout, so that its address cannot have been given out again."""
        if old is not None and (id(old), id(new)) not in continuity:
            witnesses = {_key(before.holdings[at]) for at in old.holders}
            holders = [now.holdings[at] for at in new.holders]
            # A graph is not listed for the weights that a model has, but it cannot have come by them since.
            witnesses |= graphs
            continuity[id(old), id(new)] = any(
                (_key(holder) in witnesses and (holder.length is None or holder.root.name not in mentioned))
                or _is_longer_registry(holder, (before.holdings[at] for at in old.holders))
                for holder in holders
            ) and all(_key(holder) in witnesses for holder in holders if holder.is_model)
        return old is not None and continuity[id(old), id(new)]

    def followed(variable: DeletedVariable) -> DeletedVariable:
        own = {at for at, holding in enumerate(now.holdings) if holding.root == Root(variable.name)}
        alive: Blocks = {
            at: size
            for at, size in (*variable.kept.items(), *variable.likely.items())
            if at in new_parts and new_parts[at].blocks[at] == size and own.isdisjoint(new_parts[at].holders)
        }
        kept = {
            at: alive[at] for at in alive if at in variable.kept and is_continuous(old_parts.get(at), new_parts[at])
        }
        return replace(variable, kept=kept, likely={at: size for at, size in alive.items() if at not in kept})

    found = [variable for variable in map(followed, deleted.values()) if variable.is_deleted or variable.kept]
    return replace(now, deleted=tuple(found[-_MOST_REMEMBERED:]))


def _newly_deleted(
    before: Snapshot, namespace: Mapping[str, object], mentioned: Collection[str]
) -> list[DeletedVariable]:
    variables = {
        holding.root.name: holding for holding in before.holdings if holding.root.kind == "global" and not holding.steps
    }

    def is_gone(name: str) -> bool:
        # An object that holds everything in its attributes has no holding of its own, and so no known identity.
        return name not in namespace or (
            variables[name].identity != id(namespace[name]) if name in variables else name in mentioned
        )

    names = {at: holding.root.name for at, holding in enumerate(before.holdings) if holding.root.kind == "global"}
    gone = {at: name for at, name in names.items() if is_gone(name)}
    parts: defaultdict[str, list[Part]] = defaultdict(list)
    for part in before.parts if gone else ():
        for name in {gone[at] for at in part.holders if at in gone}:
            parts[name].append(part)
    return [
        DeletedVariable(
            name,
            name not in namespace,
            name in variables and variables[name].is_model,
            size,
            {at: block for part in reached for at, block in part.blocks.items()},
            {},
        )
        for name, reached in parts.items()
        if (size := sum(part.bytes for part in reached)) >= MIB
    ]


def _key(holding: Holding) -> object:
    return holding.root, holding.steps, holding.identity, holding.length


def _is_longer_registry(holding: Holding, earlier: Iterable[Holding]) -> bool:
    """A collection of optimizers that has gained one, and so is taken to have kept the others."""
    same = (other for other in earlier if (other.path, other.identity) == (holding.path, holding.identity))
    return holding.has_lone_optimizer and any(0 < (other.length or 0) < (holding.length or 0) for other in same)
