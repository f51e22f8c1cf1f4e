"""Follows the memory of a variable after the variable is gone, by the addresses that one scan and the next saw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.holdings import DeletedVariable, Holding, Part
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
    follower = _Follower(before, now, mentioned)
    remembered = [
        variable for variable in map(follower.follow, deleted.values()) if variable.is_deleted or variable.kept
    ]
    return replace(now, deleted=tuple(remembered[-_MOST_REMEMBERED:]))


def has_deleted_a_variable(before: Snapshot, namespace: Mapping[str, object], mentioned: Collection[str]) -> bool:
    return bool(_newly_deleted(before, namespace, mentioned))


class _Follower:
    """Tells which blocks of a deleted variable have lasted from one snapshot to the next."""

    def __init__(self, before: Snapshot, now: Snapshot, mentioned: Collection[str]) -> None:
        self._before, self._now, self._mentioned = before, now, mentioned
        self._old_parts, self._new_parts = _parts_by_address(before), _parts_by_address(now)
        self._untouched_graphs = {
            _key(holding) for holding in before.holdings if holding.graph and holding.root.name not in mentioned
        }
        self._continuity: dict[tuple[int, int], bool] = {}  # by the ids of the old part and the new one

    def follow(self, variable: DeletedVariable) -> DeletedVariable:
        own = {index for index, holding in enumerate(self._now.holdings) if holding.root == Root(variable.name)}
        alive = {}
        for address, size in (*variable.kept.items(), *variable.likely.items()):
            part = self._new_parts.get(address)
            if part is not None and part.blocks[address] == size and own.isdisjoint(part.holders):
                alive[address] = size
        kept, likely = {}, {}
        for address, size in alive.items():
            if address in variable.kept and self._is_continuous(address):
                kept[address] = size
            else:
                likely[address] = size
        return replace(variable, kept=kept, likely=likely)

    def _is_continuous(self, address: int) -> bool:
        """Whether a holder has had the block throughout, so that its address cannot have been given out again."""
        old, new = self._old_parts.get(address), self._new_parts[address]
        if old is None:
            return False
        pair = (id(old), id(new))
        if pair not in self._continuity:
            self._continuity[pair] = self._have_lasting_holder(old, new)
        return self._continuity[pair]

    def _have_lasting_holder(self, old: Part, new: Part) -> bool:
        old_holders = [self._before.holdings[index] for index in old.holders]
        new_holders = [self._now.holdings[index] for index in new.holders]
        # A graph is not listed for the weights that a model has, but it cannot have come by them since.
        witnesses = {_key(holder) for holder in old_holders} | self._untouched_graphs
        if any(holder.is_model and _key(holder) not in witnesses for holder in new_holders):
            return False
        for holder in new_holders:
            may_be_refilled = holder.length is not None and holder.root.name in self._mentioned
            if (_key(holder) in witnesses and not may_be_refilled) or _is_longer_registry(holder, old_holders):
                return True
        return False


def _parts_by_address(snapshot: Snapshot) -> dict[int, Part]:
    return {address: part for part in snapshot.parts for address in part.blocks}


def _newly_deleted(
    before: Snapshot, namespace: Mapping[str, object], mentioned: Collection[str]
) -> list[DeletedVariable]:
    variables = {
        holding.root.name: holding for holding in before.holdings if holding.root.kind == "global" and not holding.steps
    }

    def is_gone(name: str) -> bool:
        if name not in namespace:
            return True
        if name in variables:
            return variables[name].identity != id(namespace[name])
        # An object that holds everything in its attributes has no holding of its own, and so no known identity.
        return name in mentioned

    deleted = []
    for name, parts in _parts_of_variables(before, is_gone).items():
        size = sum(part.bytes for part in parts)
        if size >= MIB:
            variable = DeletedVariable(
                name,
                is_deleted=name not in namespace,
                was_model=name in variables and variables[name].is_model,
                bytes=size,
                kept={address: block_bytes for part in parts for address, block_bytes in part.blocks.items()},
                likely={},
            )
            deleted.append(variable)
    return deleted


def _parts_of_variables(snapshot: Snapshot, is_wanted: Callable[[str], bool]) -> dict[str, list[Part]]:
    """What each of the notebook's wanted variables reaches, by its name."""
    names = {
        index: holding.root.name
        for index, holding in enumerate(snapshot.holdings)
        if holding.root.kind == "global" and is_wanted(holding.root.name)
    }
    if not names:
        return {}
    parts: defaultdict[str, list[Part]] = defaultdict(list)
    for part in snapshot.parts:
        for name in {names[index] for index in part.holders if index in names}:
            parts[name].append(part)
    return parts


def _key(holding: Holding) -> object:
    return holding.root, holding.steps, holding.identity, holding.length


def _is_longer_registry(holding: Holding, earlier: Iterable[Holding]) -> bool:
    """A collection of optimizers that has gained one, and so is taken to have kept the others."""
    same = (other for other in earlier if (other.path, other.identity) == (holding.path, holding.identity))
    return holding.has_lone_optimizer and any(0 < (other.length or 0) < (holding.length or 0) for other in same)
