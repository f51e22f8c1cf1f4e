"""A variable was deleted or replaced, but something else still holds its memory.

## Why it costs memory

`del` removes a name, not an object. An optimizer refers to all the weights of its model, and a scheduler to its
optimizer. A loader refers to its data set. The memory comes back only when the last of them lets go, and neither
`gc.collect()` nor `empty_cache()` can hasten that.

A checkpoint is a milder form: `load_state_dict` copies it into the model, and the loaded copy then stays beside it.
On a GPU that is [reloaded-model](reloaded-model.md).

## Example

```python
del model, optimizer    # the scheduler still has both
```

## Fix

```python
del model, optimizer, scheduler
```

`%gpumem why model` lists every path that still leads there. After `model = Net()`, make a new optimizer too: the old
one goes on updating the old weights.

For a checkpoint, add `del checkpoint` after its last use.

## When results change

The data or the weights are gone, and code that still needs the deleted holder fails with a `NameError`. A checkpoint
gets its `del` line only where no code reads it afterwards.

## False alarms

You may have handed the object on intentionally, to a data set for example. So this is a note, unless the memory is the
weights of a model that no longer exists. Deleting a second name, as in `alias = df; del alias`, gives no finding.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import changed_roots, sharers
from jupyter_gpumem.advisor.checkpoints import loaded_checkpoints
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.phrases import quoted
from jupyter_gpumem.advisor.proof.conditions import change, offer
from jupyter_gpumem.advisor.rule import WASTE, Claim, Rule, recalled
from jupyter_gpumem.advisor.rules.stale_reference.drops import Stale, holdings_of, is_made_by_a_library, stale_memory
from jupyter_gpumem.advisor.source.identifiers import identifiers
from jupyter_gpumem.model.evidence import Snapshot, main_device, total
from jupyter_gpumem.model.holdings import DeletedVariable, Holding
from jupyter_gpumem.model.paths import Root, path_text
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "stale-reference"

_MOST_NAMED = 4
_LEAST_SHARE = 1 / 16  # of what the largest holder reaches; a smaller holder is not named


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    large = {root for root, size in evidence.reach.items() if size >= evidence.warn_above and not root.is_pin}
    if not large:
        return
    changed = large & (changed_roots(evidence, large) | _left_behind(evidence))
    written = identifiers(evidence.cell.source)
    is_mentioned = any(finding.rule == CODE and _is_mentioned(finding, written) for finding in evidence.earlier)
    if "load_state_dict" in written or is_mentioned or snapshot.failure:
        changed = large
    claims = [] if snapshot.running else [_claim(stale, evidence) for stale in stale_memory(evidence, changed)]
    claims += loaded_checkpoints(evidence, changed, CODE)
    claims += recalled(evidence, CODE, (holding for holding in snapshot.holdings if holding.root in large - changed))
    taken: set[int] = set()
    for claim in claims:
        if claim.holders.isdisjoint(taken):
            taken |= claim.holders
            yield claim


def _left_behind(evidence: Evidence) -> set[Root]:
    """The holders of memory that has lost a name since the last scan. They are no larger for that."""
    snapshot, previous = evidence.snapshot, evidence.previous
    known = {_deletion_key(variable) for variable in previous.deleted} if previous else set()
    newly_deleted = (variable for variable in snapshot.deleted if _deletion_key(variable) not in known)
    addresses = {address for variable in newly_deleted for address in variable.kept}
    if not addresses:
        return set()
    parts = (part for part in snapshot.parts if not addresses.isdisjoint(part.blocks))
    return {snapshot.holdings[index].root for index in sharers(parts)}


def _deletion_key(variable: DeletedVariable) -> tuple[str, bool, int]:
    return variable.name, variable.is_deleted, len(variable.kept)


def _is_mentioned(finding: Finding, written: frozenset[str]) -> bool:
    """Whether the cell may have changed one of the names that the finding speaks of."""
    names = (finding.holder, finding.function, *finding.other_holders, *finding.deleted)
    return any(re.split(r"[.\[]", name)[0] in written for name in names if name)


def _claim(stale: Stale, evidence: Evidence) -> Claim:
    amounts = total(stale.parts)
    size, device = sum(amounts.values()), main_device(amounts)
    paths = _paths_to_drop(stale, evidence)
    holdings = holdings_of(stale.parts, evidence.snapshot)
    is_orphan = stale.had_model and not any(map(_may_be_kept_on_purpose, holdings))
    why = "An object lives until its last reference goes, and this is one that remains."
    if is_orphan and not stale.is_deleted:
        why = "It still refers to the old model's weights. An optimizer that does so does not train the new model."
    place = stale.drops[0].place
    finding = Finding(
        CODE,
        "warning" if is_orphan else "note",
        _message(stale, paths, size, device),
        why=why,
        bytes=size,
        device=device,
        holder=paths[0],
        location=locate(place) if place else None,
        fixes=(_fix(stale, paths, holdings),),
        other_holders=tuple(paths[1:_MOST_NAMED]),
        deleted=tuple(drop.name for drop in stale.drops),
    )
    return Claim(finding, sharers(stale.parts))


def _may_be_kept_on_purpose(holding: Holding) -> bool:
    """A model, a list of models or a `state_dict()` may be. An optimizer or a loss alone is not."""
    return holding.is_model or (holding.length is not None and not (holding.graph or holding.has_lone_optimizer))


def _message(stale: Stale, paths: list[str], size: int, device: str) -> str:
    names = quoted([drop.name for drop in stale.drops[:_MOST_NAMED]])
    were, their = ("were", "their") if len(stale.drops) > 1 else ("was", "its")
    fate = "deleted" if stale.is_deleted else "replaced"
    holds = "holds" if len(paths) == 1 else "hold"
    amount = f"{format_size(size)} of {their} memory {on_device(device)}"
    return f"{names} {were} {fate}, but {quoted(paths, most=_MOST_NAMED)} still {holds} {amount}"


def _fix(stale: Stale, paths: list[str], holdings: list[Holding]) -> Fix:
    caches = [holding.path for holding in holdings if holding.kind == "_lru_cache_wrapper" and holding.path in paths]
    commands = [f"{cache}.cache_clear()" for cache in caches]
    if deleted := ", ".join(path for path in paths if path not in caches):
        commands.append(f"del {deleted}")
    lost = "the last copy of those weights" if stale.had_model else "that data"
    any_holder = quoted(paths, "or", most=_MOST_NAMED)
    return offer(
        f"Drop {quoted(paths, most=_MOST_NAMED)} too",
        change(f"{lost} is lost, and code that uses {any_holder} needs it made again"),
        run="\n".join([*commands, FREE]),
    )


def _paths_to_drop(stale: Stale, evidence: Evidence) -> list[str]:
    """Largest first. The inside of a library's object is not ours to edit, so its variable goes as a whole."""
    snapshot = evidence.snapshot
    own_classes = {"dict", "SimpleNamespace", "type", *(cls.node.name for cls in evidence.program.record.classes)}
    kinds = {holding.root: holding.kind for holding in snapshot.holdings if not holding.steps}
    holdings = _largest_holders(stale, snapshot)
    whole_variables = set()
    for holding in holdings:
        is_of_own_class = kinds.get(holding.root, "dict") in own_classes
        if not holding.steps or not is_of_own_class or is_made_by_a_library(holding, evidence.program):
            whole_variables.add(holding.root)
    paths = (path_text(holding.root, () if holding.root in whole_variables else holding.steps) for holding in holdings)
    return list(dict.fromkeys(paths))


def _largest_holders(stale: Stale, snapshot: Snapshot) -> list[Holding]:
    reached_bytes = Counter[int]()
    for part in stale.parts:
        for index in part.holders:
            if not snapshot.holdings[index].root.is_pin:
                reached_bytes[index] += part.bytes
    least_bytes = _LEAST_SHARE * max(reached_bytes.values())
    largest_first = sorted(reached_bytes, key=lambda index: (-reached_bytes[index], index))
    return [snapshot.holdings[index] for index in largest_first if reached_bytes[index] >= least_bytes]


RULE = Rule(CODE, check, WASTE, order=60)
