"""A variable was deleted or replaced, but something else still holds its memory.

## Why it costs memory

`del` removes a name, not an object. An optimizer refers to all the weights of its model, and a scheduler to its
optimizer. A loader refers to its data set. The memory comes back only when the last of them lets go, and neither
`gc.collect()` nor `empty_cache()` can hasten that.

A checkpoint is a milder form: `load_state_dict` copies it into the model, and the loaded copy then stays beside it.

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

Code that still needs the deleted holder fails with a `NameError`. No number changes.

## False alarms

You may have handed the object on intentionally, to a data set for example. So this is a note, unless the memory is the
weights of a model that no longer exists.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import changed_roots, is_written, sharers
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.flow.values import Place, Value, freeze, upstream
from jupyter_gpumem.advisor.phrases import function_of, listed, named
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.rule import Claim, Rule, recalled
from jupyter_gpumem.advisor.rules.stale_reference.drops import Stale, stale_memory
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import is_call_of
from jupyter_gpumem.model.evidence import main_device, total
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import Root, path_text
from jupyter_gpumem.model.report import Finding
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "stale-reference"

_MOST_NAMED = 4
_LOADS = ("load", "load_file", "load_state_dict_from_url", "load_url", "loads")
_MAPPINGS = ("dict", "OrderedDict")


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    large = {it for it, size in evidence.reach.items() if size >= evidence.warn_above and not it.is_pin}
    if not large:
        return
    changed = large & (changed_roots(evidence, large) | _left_behind(evidence))
    source = evidence.cell.source or ""
    if "load_state_dict" in source or any(it.rule == CODE and _is_mentioned(it, source) for it in evidence.earlier):
        changed = large
    claims = [] if snapshot.running else [_claim(it, evidence) for it in stale_memory(evidence, changed)]
    claims += _checkpoints(evidence, changed)
    claims += recalled(evidence, CODE, (it for it in snapshot.holdings if it.root in large - changed))
    taken: set[int] = set()
    for claim in claims:
        if claim.holders.isdisjoint(taken):
            taken |= claim.holders
            yield claim


def _left_behind(evidence: Evidence) -> set[Root]:
    """The holders of memory that has lost a name since the last scan. They are no larger for that."""
    snapshot, previous = evidence.snapshot, evidence.previous
    known = {(it.name, it.is_deleted, len(it.kept)) for it in previous.deleted} if previous else set()
    fresh = {at for it in snapshot.deleted if (it.name, it.is_deleted, len(it.kept)) not in known for at in it.kept}
    parts = (it for it in snapshot.parts if fresh and not fresh.isdisjoint(it.blocks))
    return {snapshot.holdings[at].root for at in sharers(parts)}


def _is_mentioned(finding: Finding, source: str) -> bool:
    """Whether the cell may have changed one of the names that the finding speaks of."""
    names = (finding.holder, finding.function, *finding.other_holders, *finding.deleted)
    return any(re.split(r"[.\[]", name)[0] in source for name in names if name)


def _claim(stale: Stale, evidence: Evidence) -> Claim:
    snapshot, amounts = evidence.snapshot, total(stale.parts)
    size, device = sum(amounts.values()), main_device(amounts)
    paths = _paths_to_drop(stale, evidence)
    names = listed([f"`{it.name}`" for it in stale.drops[:_MOST_NAMED]])
    fate = "deleted" if all(it.is_deleted for it in stale.drops) else "replaced"
    holders = [f"`{it}`" for it in paths[:_MOST_NAMED]] + [f"{len(paths) - _MOST_NAMED} more"] * (
        len(paths) > _MOST_NAMED
    )
    were, their = ("were", "their") if len(stale.drops) > 1 else ("was", "its")
    holds = "holds" if len(paths) == 1 else "hold"
    holdings = [it for at in sharers(stale.parts) if not (it := snapshot.holdings[at]).root.is_pin]
    # A model, a list of models or a `state_dict()` may have been kept on purpose. An optimizer or a loss alone was not.
    is_kept = any(it.is_model or (it.length is not None and not (it.graph or it.has_lone_optimizer)) for it in holdings)
    is_orphan = any(it.was_model for it in stale.drops) and not is_kept
    why = "An object lives until its last reference goes, and this is one that remains."
    if is_orphan and fate == "replaced":
        why = "It still refers to the old model's weights. An optimizer that does so does not train the new model."
    place, amount = stale.drops[0].place, f"{format_size(size)} of {their} memory {on_device(device)}"
    caches = [it.path for it in holdings if it.kind == "_lru_cache_wrapper" and it.path in paths]
    deleted = ", ".join(it for it in paths if it not in caches)
    commands = [*(f"{it}.cache_clear()" for it in caches), *[f"del {deleted}"] * bool(deleted), FREE]
    lost = "the last copy of those weights" if any(it.was_model for it in stale.drops) else "that data"
    finding = Finding(
        CODE,
        "warning" if is_orphan else "note",
        f"{names} {were} {fate}, but {listed(holders)} still {holds} {amount}",
        why,
        size,
        device,
        paths[0],
        locate(place) if place else None,
        fixes=(
            offer(
                f"Drop {listed(holders)} too",
                doubt(f"no number changes, but {lost} is lost, so make anew what later cells still use"),
                run="\n".join(commands),
            ),
        ),
        other_holders=tuple(paths[1:_MOST_NAMED]),
        deleted=tuple(it.name for it in stale.drops),
    )
    return Claim(finding, sharers(stale.parts))


def _paths_to_drop(stale: Stale, evidence: Evidence) -> list[str]:
    """Largest first. The inside of a library's object is not ours to edit, so that goes as a whole."""
    holdings = evidence.snapshot.holdings
    own_classes = {"dict", "SimpleNamespace", "type", *(it.node.name for it in evidence.program.record.classes)}
    kinds = {it.root: it.kind for it in holdings if not it.steps}
    reach: dict[int, int] = {}
    for part in stale.parts:
        reach.update({at: reach.get(at, 0) + part.bytes for at in part.holders if not holdings[at].root.is_pin})
    most = max(reach.values())
    found = [holdings[at] for at in sorted(reach, key=lambda at: (-reach[at], at)) if 16 * reach[at] >= most]
    whole = {
        it.root
        for it in found
        if not it.steps or kinds.get(it.root, "dict") not in own_classes or stale.is_wrapped(it.root)
    }
    return list(dict.fromkeys(path_text(it.root, () if it.root in whole else it.steps) for it in found))


def _checkpoints(evidence: Evidence, roots: set[Root]) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    for root in roots if roots and is_written(evidence, "load_state_dict") else ():
        own = {at: it for at, it in enumerate(snapshot.holdings) if it.root == root}
        if not any(it.kind in _MAPPINGS and it.arrays > 1 for it in own.values()) or any(
            it.is_model for it in own.values()
        ):
            continue
        # Its parts may have names of their own: `weights = checkpoint["model"]`.
        parts = [
            it
            for it in snapshot.parts
            if not it.holders.isdisjoint(own) and all(_is_plain(snapshot.holdings[at]) for at in it.holders)
        ]
        amounts = total(parts)
        if sum(amounts.values()) >= evidence.warn_above and not own.keys() & evidence.explained:
            others = (
                snapshot.holdings[at] for part in parts if 16 * part.bytes >= evidence.warn_above for at in part.holders
            )
            group = {
                it.root: it
                for it in sorted(others, key=lambda it: (-it.arrays, len(it.steps)))[::-1]
                if not it.root.is_pin
            }
            holders = list(group.values())[::-1]
            holders.sort(key=lambda it: -it.arrays)
            if holders and (found := _loaded(holders[0], evidence)):
                yield Claim(_checkpoint_finding(holders, amounts, *found, evidence), sharers(parts))


def _is_plain(holding: Holding) -> bool:
    return not holding.is_model and (not holding.weight_bytes or holding.kind in _MAPPINGS)


def _loaded(holding: Holding, evidence: Evidence) -> tuple[Value, Place] | None:
    """The store that gave the checkpoint its name, and the statement that has copied it into a model."""
    program, stack = evidence.program, evidence.snapshot.stack
    for start in program.candidates(replace(holding, steps=()), stack)[:1]:
        if not any(is_call_of(it.node, *_LOADS) for it in upstream([start], lambda _: True)[:6]):
            continue
        for call in reversed(program.record.calls):
            given = upstream(map(freeze, call.arguments), lambda _: True) if call.name == ".load_state_dict" else []
            here = [
                it
                for it in stack
                if it.code.text == call.place.code.text and it.function == (holding.root.function or "<module>")
            ]
            is_ahead = evidence.is_unfinished(holding) and any(
                it.line <= (call.place.stmt.end_lineno or 0) for it in here
            )
            if not set(start.objects).isdisjoint(given) and not is_ahead:
                return start, call.place
    return None


def _checkpoint_finding(
    holders: list[Holding], amounts: dict[str, int], start: Value, copied: Place, evidence: Evidence
) -> Finding:
    size, device, lead = sum(amounts.values()), main_device(amounts), replace(holders[0], steps=())
    names = [it.root.name for it in holders if (it.root.kind, it.root.function) == (lead.root.kind, lead.root.function)]
    title, reason = (
        "Delete the checkpoint after its last use",
        "the model has its own copy, but a later cell may read it",
    )
    command = f"del {', '.join(names)}"
    fix = (
        offer(title, doubt(reason), run=command)
        if lead.root.kind == "global"
        else offer(f"{title}: `{command}`", doubt(reason))
    )
    with suppress(CannotRewrite):
        if start.place and (last := _last_use(names, start.place, evidence)):
            draft = Draft(evidence)
            draft.at(start.place).insert_after(last, command)
            fix = replace(draft.fix(title, doubt(reason)), run=fix.run, rerun=(), remark="")
    return Finding(
        CODE,
        "note",
        f"{named(lead)} still holds the loaded checkpoint, {format_size(size)} {on_device(device)}",
        "`load_state_dict` has copied it into the model, so the weights are in memory twice.",
        size,
        device,
        lead.path,
        locate(start.place or copied),
        fixes=(fix,),
        function=function_of(lead),
    )


def _last_use(names: list[str], made: Place, evidence: Evidence) -> ast.stmt | None:
    """The statement after which nothing reads the names, if all that do stand in the block that binds them."""

    def mentions(node: ast.AST) -> list[ast.Name]:
        return [it for it in ast.walk(node) if isinstance(it, ast.Name) and it.id in names]

    users = [it for it in made.block if mentions(it)]
    inside = {it for statement in users for it in mentions(statement)}
    bound = {
        it.id
        for statement in users
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        for it in mentions(target)
    }
    values, function = evidence.program.record.values, made.scope.function
    stores = {it for name in names for it in made.scope.history.get(name, ())}
    reads = {
        node
        for node, its in values.items()
        if isinstance(node, ast.Name) and node.id in names and not stores.isdisjoint(its)
    }
    is_simple = users and not isinstance(users[-1], (ast.Return, ast.FunctionDef, ast.ClassDef)) and bound == set(names)
    return (
        users[-1]
        if is_simple and reads <= inside and (function is None or set(mentions(function.node)) <= inside)
        else None
    )


RULE = Rule(CODE, check, order=60)
