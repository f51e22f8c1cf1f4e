"""Recent cells have not read these large variables.

## Why it costs memory

A notebook keeps every variable until you delete it: the raw data beside the cleaned, a backup, a model that you gave
up on. Names that share memory give it back only together, as a view and its base do, or a model and its optimizer.

## Example

```python
images = load_images()
X = np.stack(images).astype("float32")
flat = X.reshape(len(X), -1)
train = flat[rows]   # all later cells use only this
```

## Fix

`%gpumem unused` lists the groups, and ends with the `del` line for all of them. Take out the names that you still need.
The same list follows an out-of-memory error if such variables fill the memory. No other cell shows it.

## When results change

A later cell that needs one of the names fails, and you must run the cell that made it again. Save a trained model
first.

## False alarms

It cannot know the cells that you have yet to run, so a test set that waits for its turn is listed. It does not see a
read through a computed name, or by a thread that an older cell started.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.reads import Use, uses
from jupyter_gpumem.advisor.fixes.steps import FREE, failed_cell, what_is_repeated
from jupyter_gpumem.advisor.phrases import listed
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.model.evidence import Snapshot, main_device, total
from jupyter_gpumem.model.holdings import Part
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import MIB, format_seconds, format_size, on_device

CODE = "unused-variable"

_USUAL_CELLS = 5
_MOST_LISTED = 6  # groups, in a post-mortem
_PLAIN_DATA = ("DataFrame", "Series", "Tensor", "ndarray")
_DOUBT = doubt("a later cell may still need what is deleted")


@dataclass
class Group:
    names: list[str]  # the largest first
    parts: list[Part]

    @property
    def bytes(self) -> int:
        return sum(it.bytes for it in self.parts)


def check(evidence: Evidence) -> Iterator[Claim]:
    device = evidence.failed_device
    limit = (device and evidence.memory[device].limit) or 0
    held = sum(it.owned.get(device or "", 0) for it in evidence.snapshot.holdings if it.root.kind == "global")
    if evidence.recent_cells is None and not 4 * held >= limit > 0:
        return
    plain = {it.path for it in evidence.snapshot.holdings if it.kind in _PLAIN_DATA and not it.steps}
    history = uses(evidence.cells, plain)
    usual = min(_USUAL_CELLS, max(1, len(history) // 2))
    if evidence.recent_cells is not None:
        recent = evidence.recent_cells or usual
        for group in _groups(evidence, history[-recent:], None):
            yield Claim(_note(group, evidence, history, recent))
    else:
        for recent in dict.fromkeys((usual, 1)):
            groups = _groups(evidence, history[-recent:], device)
            if 4 * sum(it.bytes for it in groups) >= limit:
                # What the cell before still read is blamed only if nothing else is.
                yield Claim(_after_failure(groups, evidence, history, recent), is_waste=recent > 1)
                return


def _groups(evidence: Evidence, recent: Sequence[Use], failed_device: str | None) -> list[Group]:
    """After a failure, the steps empty IPython's caches too, and what another finding explains is left to that."""
    snapshot, holdings = evidence.snapshot, evidence.snapshot.holdings
    in_use = {name for it in recent for name in (*it.read, *it.bound)}
    groups: dict[str, Group] = {}
    for part in snapshot.parts:
        keepers = [holdings[at] for at in snapshot.keepers(part) if not (failed_device and holdings[at].root.is_pin)]
        is_others = failed_device and (part.device != failed_device or not evidence.explained.isdisjoint(part.holders))
        if not keepers or is_others or any(it.root.kind != "global" or it.root.name in in_use for it in keepers):
            continue
        if part.bytes < MIB // 4 and len({it.root for it in keepers}) > 1:  # too little to tie two names together
            continue
        first, *rest = (groups.setdefault(it.root.name, Group([it.root.name], [])) for it in keepers)
        for other in {id(it): it for it in rest if it is not first}.values():
            first.names += other.names
            first.parts += other.parts
            groups.update(dict.fromkeys(other.names, first))
        first.parts.append(part)
    large = [it for it in {id(it): it for it in groups.values()}.values() if 4 * it.bytes >= evidence.warn_above]
    for group in large:
        group.names.sort(key=lambda name: _standing(name, snapshot))
    return sorted(large, key=lambda it: -it.bytes)


def _standing(name: str, snapshot: Snapshot) -> tuple[bool, int]:
    own = [it for it in snapshot.holdings if it.root.name == name]
    return not any(it.is_model and not it.steps for it in own), -sum(it.owned_bytes for it in own)


def _note(group: Group, evidence: Evidence, history: Sequence[Use], recent: int) -> Finding:
    amounts = total(group.parts)
    sizes = listed(
        [f"{format_size(size)} {on_device(it)}" for it, size in amounts.items() if 100 * size >= group.bytes]
    )
    verb = "holds" if len(group.names) == 1 else "together hold"
    least = "at least " * evidence.snapshot.truncated
    return Finding(
        CODE,
        "note",
        f"{_names(group.names)} {verb} {least}{sizes}, which {_have_not(recent)} read",
        _story(group, evidence, history),
        group.bytes,
        main_device(amounts),
        group.names[0],
        fixes=(replace(offer("Delete what you no longer need", _DOUBT), release=tuple(group.names)),),
        standing=False,
        other_holders=tuple(group.names[1:]),
    )


def _after_failure(groups: list[Group], evidence: Evidence, history: Sequence[Use], recent: int) -> Finding:
    size, device = sum(it.bytes for it in groups), groups[0].parts[0].device
    names, failed = [name for it in groups for name in it.names], failed_cell(evidence)
    lines = [f"{_names(it.names)}: {format_size(it.bytes)}. {_story(it, evidence, history)}" for it in groups]
    fix: Fix = replace(
        offer("Delete those that you no longer need", _DOUBT, run=FREE),
        release=tuple(names),
        rerun=(failed.execution_count,) if failed and failed.execution_count else (),
        remark=what_is_repeated(evidence, failed) if failed else "",
    )
    more = [f"`%gpumem unused {recent}` lists the other {len(lines) - _MOST_LISTED}."] * (len(lines) > _MOST_LISTED)
    message = f"Variables that {_have_not(recent)} read hold {format_size(size)} {on_device(device)}"
    why = "\n".join([*lines[:_MOST_LISTED], *more])
    return Finding(CODE, "note", message, why, size, device, names[0], fixes=(fix,), standing=False)


def _story(group: Group, evidence: Evidence, history: Sequence[Use]) -> str:
    """Where it came from, what it would cost to get it back, and whether it is a copy."""
    names, snapshot = set(group.names), evidence.snapshot
    made = sorted({it for name in names for it in [_count(use) for use in history if name in use.bound][-1:]})
    last = next((_count(it) for it in reversed(history) if it.read & names), None)
    sentences = []
    if made:
        times = [evidence.seconds[it] for it in made if it in evidence.seconds]
        took = f", which took {format_seconds(max(0.1, sum(times)))}" if len(times) == len(made) else ""
        sentences.append(f"Made in cell {listed([f'[{it}]' for it in made])}{took}.")
    sentences.append(f"Last read in cell [{last}]." if last and last not in made else "No other cell has read it.")
    own = [it for it in snapshot.holdings if it.root.name in names]
    has_state = any(it.kind in snapshot.optimizers and it.owned_bytes >= it.weight_bytes // 2 > 0 for it in own)
    was_trained = any(it.read & names and _count(it) in evidence.trained_cells for it in history)
    models = [it for it in own if it.is_model and (it.gradient_mark or has_state or was_trained)]
    if models:
        sentences.append(f"`{min(models, key=lambda it: len(it.steps)).path}` has been trained, so save it first.")
    for at, name in enumerate(group.names):
        if equal := sorted(snapshot.copies.get(name, frozenset()) - {*group.names[at:]}):
            sentences.append(f"`{name}` is an exact copy of {_names(equal)}.")
    return " ".join(sentences)


def _count(use: Use) -> int:
    return use.cell.execution_count or 0


def _names(names: Sequence[str]) -> str:
    return listed([f"`{it}`" for it in names])


def _have_not(recent: int) -> str:
    return "the last cell has not" if recent == 1 else f"the last {recent} cells have not"


RULE = Rule(CODE, check, Cause("variables", is_last_resort=True), order=100, while_running=False)
