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
A variable that a cell has displayed is in IPython's output cache too, so `%gpumem free` then follows that line.
The same list follows an out-of-memory error if such variables fill the memory. No other cell shows it.

## When results change

A later cell that needs one of the names fails, and you must run the cells that made and filled it again. Save a trained
model first.

## False alarms

It cannot know the cells that you have yet to run, so a test set that waits for its turn is listed. It does not see a
read through a computed name, or by a thread that an older cell started.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.reads import CellUse, uses
from jupyter_gpumem.advisor.analyses.training import trained_model
from jupyter_gpumem.advisor.fixes.steps import FREE, failed_cell, what_is_repeated
from jupyter_gpumem.advisor.phrases import listed, quoted
from jupyter_gpumem.advisor.proof.commands import CACHE_NAME
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.advisor.rules.unused_variable.story import story
from jupyter_gpumem.model.evidence import Snapshot, main_device, total
from jupyter_gpumem.model.holdings import Holding, Part, some_models
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.model.report import RAM, Finding, Fix
from jupyter_gpumem.model.sizes import MIB, format_size, on_device

CODE = "unused-variable"

_USUAL_CELLS = 5
_MOST_LISTED = 6  # groups, in a post-mortem
_MOST_NAMED = 4
_PLAIN_DATA = ("DataFrame", "Series", "Tensor", "ndarray")
_FILLING_SHARE = 1 / 4  # of the device that ran out; unused variables that hold less are not blamed
_SMALLEST_GROUP = 1 / 4  # of the size that earns other findings
_NOTICEABLE_SHARE = 1 / 100  # of a group's bytes
_LEAST_SHARED_BYTES = MIB // 4  # less is too little to tie two names together


@dataclass(eq=False)
class UnusedGroup:
    names: list[str]  # the largest first
    parts: list[Part]

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)


def check(evidence: Evidence) -> Iterator[Claim]:
    if evidence.recent_cells is None:
        yield from _blame_for_failure(evidence)
        return
    history = _history(evidence)
    recent = evidence.recent_cells or _usual_cells(history)
    groups = _groups(evidence, history[-recent:], failed_device=None)
    all_listed = {name for group in groups for name in group.names}
    for group in groups:
        why = story(group.names, all_listed, evidence, history)
        yield Claim(_note(group, why, evidence, history, recent))


def _blame_for_failure(evidence: Evidence) -> Iterator[Claim]:
    device = evidence.failed_device
    if not device:
        return
    least_bytes = _FILLING_SHARE * (evidence.memory[device].limit or 0)
    variables = (holding for holding in evidence.snapshot.holdings if holding.root.kind == "global")
    if least_bytes <= 0 or sum(holding.owned.get(device, 0) for holding in variables) < least_bytes:
        return
    history = _history(evidence)
    for recent in dict.fromkeys((_usual_cells(history), 1)):
        groups = _groups(evidence, history[-recent:], device)
        if sum(group.bytes for group in groups) >= least_bytes:
            # What the cell before still read is blamed only if nothing else is.
            yield Claim(_after_failure(groups, evidence, history, recent), is_waste=recent > 1)
            return


def _history(evidence: Evidence) -> Sequence[CellUse]:
    holdings = evidence.snapshot.holdings
    plain_data = {holding.path for holding in holdings if holding.kind in _PLAIN_DATA and not holding.steps}
    return uses(evidence.cells, plain_data)


def _usual_cells(history: Sequence[CellUse]) -> int:
    return min(_USUAL_CELLS, max(1, len(history) // 2))


def _groups(evidence: Evidence, recent: Sequence[CellUse], failed_device: str | None) -> list[UnusedGroup]:
    """The unused variables, in groups that share memory. Largest first."""
    snapshot = evidence.snapshot
    groups: dict[str, UnusedGroup] = {}
    for part, names in _unused_parts(evidence, recent, failed_device):
        _merge(groups, names).parts.append(part)
    large = [
        group
        for group in dict.fromkeys(groups.values())
        if group.bytes >= _SMALLEST_GROUP * evidence.warn_above or (not failed_device and _is_unsized(group, snapshot))
    ]
    for group in large:
        group.names.sort(key=lambda name: _rank(name, snapshot))
    return sorted(large, key=lambda group: -group.bytes)


def _unused_parts(
    evidence: Evidence, recent: Sequence[CellUse], failed_device: str | None
) -> Iterator[tuple[Part, list[str]]]:
    """Each part that only unused variables keep, with their names."""
    snapshot = evidence.snapshot
    in_use = {name for use in recent for name in use.needed}
    reads_cache = _reads_output_cache(recent)
    for part in snapshot.parts:
        # After a failure, what another finding explains is left to that finding.
        if failed_device and (part.device != failed_device or not evidence.explained.isdisjoint(part.holders)):
            continue
        keepers = [snapshot.holdings[index].root for index in snapshot.keepers(part)]
        if reads_cache and any(root.kind == "output" for root in keepers):
            continue
        roots = [root for root in keepers if not root.is_pin]  # the fix empties IPython's caches too
        if not _are_unused(roots, in_use):
            continue
        if part.bytes >= _LEAST_SHARED_BYTES or len(set(roots)) == 1:
            yield part, [root.name for root in roots]


def _reads_output_cache(recent: Sequence[CellUse]) -> bool:
    return any(CACHE_NAME.fullmatch(name) for use in recent for name in use.read - use.made.keys())


def _are_unused(roots: list[Root], in_use: set[str]) -> bool:
    return bool(roots) and all(root.kind == "global" and root.name not in in_use for root in roots)


def _merge(groups: dict[str, UnusedGroup], names: list[str]) -> UnusedGroup:
    """Puts the names, and all that are in a group with one of them, into the group of the first."""
    first, *others = dict.fromkeys(groups.setdefault(name, UnusedGroup([name], [])) for name in names)
    for other in others:
        first.names += other.names
        first.parts += other.parts
        groups.update(dict.fromkeys(other.names, first))
    return first


def _rank(name: str, snapshot: Snapshot) -> tuple[bool, int]:
    """Models come first, and then the largest."""
    own = [holding for holding in snapshot.holdings if holding.root.name == name]
    is_model = any(holding.is_model and not holding.steps for holding in own)
    return not is_model, -sum(holding.owned_bytes for holding in own)


def _holdings(names: Sequence[str], snapshot: Snapshot) -> list[Holding]:
    return [holding for holding in snapshot.holdings if holding.root.kind == "global" and holding.root.name in names]


def _is_unsized(group: UnusedGroup, snapshot: Snapshot) -> bool:
    return any(holding.has_native_memory for holding in _holdings(group.names, snapshot))


def _pins(group: UnusedGroup, snapshot: Snapshot) -> list[Holding]:
    """The places in which IPython keeps a noticeable part of the group, or one of its very objects."""
    parts = (part for part in group.parts if part.bytes >= _NOTICEABLE_SHARE * group.bytes)
    sharing = {index for part in parts for index in snapshot.keepers(part)}
    objects = {holding.identity for holding in _holdings(group.names, snapshot)}
    return [
        holding
        for index, holding in enumerate(snapshot.holdings)
        if holding.root.is_pin and (index in sharing or holding.identity in objects)
    ]


def _what_ipython_keeps(group: UnusedGroup, snapshot: Snapshot, place: str) -> str:
    """A displayed `df.head()` keeps the columns of `df`, and not those of the frames that were made from it."""
    pinned_bytes = 0
    for part in group.parts:
        if any(snapshot.holdings[index].root.is_pin for index in snapshot.keepers(part)):
            pinned_bytes += part.bytes
    if pinned_bytes and group.bytes - pinned_bytes >= MIB:
        return f"IPython also keeps {format_size(pinned_bytes)} of it {place}, which `del` alone does not free."
    return f"IPython also keeps it {place}, so `del` alone frees nothing."


def _note(group: UnusedGroup, why: str, evidence: Evidence, history: Sequence[CellUse], recent: int) -> Finding:
    snapshot, amounts = evidence.snapshot, total(group.parts)
    noticeable = {device: size for device, size in amounts.items() if size >= _NOTICEABLE_SHARE * group.bytes}
    sizes = listed([f"{format_size(size)} {on_device(device)}" for device, size in noticeable.items()])
    is_unknown = _is_unsized(group, snapshot) and group.bytes < _SMALLEST_GROUP * evidence.warn_above
    if is_unknown:
        sizes = "a model of unknown size"
    elif snapshot.truncated or _is_unsized(group, snapshot):
        sizes = f"at least {sizes}"
    if pins := _pins(group, snapshot):
        place = f"as `{pins[0].root.name}`" if pins[0].root.kind == "output" else "in the last error's traceback"
        why += f" {_what_ipython_keeps(group, snapshot, place)}"
    verb = "holds" if len(group.names) == 1 else "together hold"
    return Finding(
        CODE,
        "note",
        f"{quoted(group.names)} {verb} {sizes}, which {_have_not(recent)} read",
        why=why,
        bytes=None if is_unknown else group.bytes,
        device=RAM if is_unknown else main_device(amounts),
        holder=group.names[0],
        fixes=(_deletion("Delete what you no longer need", [group], evidence, history),),
        standing=False,
        other_holders=tuple(group.names[1:]),
    )


def _deletion(title: str, groups: list[UnusedGroup], evidence: Evidence, history: Sequence[CellUse]) -> Fix:
    """Without `--all`, `%gpumem free` would keep a deleted model, since it would then have the only copy."""
    snapshot = evidence.snapshot
    names = [name for group in groups for name in group.names]
    pins = [pin for group in groups for pin in _pins(group, snapshot)]
    run = FREE if pins else None
    remark = ""
    is_model_pinned = any(pin.has_model for pin in pins)
    if is_model_pinned and snapshot.sole_models:
        remark = (
            f"A deleted model's memory comes back only with `{FREE} --all`,"
            f" which also drops the only copy of {some_models(snapshot.sole_models)}."
        )
    elif is_model_pinned:
        run = f"{FREE} --all"
    shown = [f"`{name}`" for name in names[:_MOST_NAMED]]
    if len(names) > _MOST_NAMED:
        shown.append("the others")
    if trained := trained_model(names, evidence, history):
        condition = change(f"the training of `{trained}` is lost, unless you have saved it")
    else:
        condition = doubt(f"it depends on whether the cells that you have yet to run read {listed(shown, 'or')}")
    return replace(offer(title, condition, run=run), release=tuple(names), remark=remark)


def _after_failure(groups: list[UnusedGroup], evidence: Evidence, history: Sequence[CellUse], recent: int) -> Finding:
    size, device = sum(group.bytes for group in groups), groups[0].parts[0].device
    names, failed = [name for group in groups for name in group.names], failed_cell(evidence)
    lines = [
        f"{quoted(group.names)}: {format_size(group.bytes)}. {story(group.names, names, evidence, history)}"
        for group in groups[:_MOST_LISTED]
    ]
    if len(groups) > _MOST_LISTED:
        lines.append(f"`%gpumem unused {recent}` lists the other {len(groups) - _MOST_LISTED}.")
    fix = _deletion("Delete those that you no longer need", groups, evidence, history)
    fix = replace(fix, run=fix.run or FREE)
    if failed and failed.execution_count:
        remark = f"{fix.remark} {what_is_repeated(evidence, failed)}".strip()
        fix = replace(fix, rerun=(failed.execution_count,), remark=remark)
    message = f"Variables that {_have_not(recent)} read hold {format_size(size)} {on_device(device)}"
    why = "\n".join(lines)
    return Finding(
        CODE, "note", message, why=why, bytes=size, device=device, holder=names[0], fixes=(fix,), standing=False
    )


def _have_not(recent: int) -> str:
    return "the last cell has not" if recent == 1 else f"the last {recent} cells have not"


RULE = Rule(CODE, check, Cause("variables", is_last_resort=True), order=100, while_running=False)
