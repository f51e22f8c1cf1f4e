"""A model is loaded while the one that it replaces, or its checkpoint, is still on the device.

## Why it costs memory

In `model = load()` the name lets go of the old model only after the new one is complete, so for a moment there are two.
That is why a loading cell works once and fails when it is run again. A trainer, an optimizer or a pipeline that was
made from the old model keeps it even after that.

`torch.load` puts a checkpoint on the device that it was saved from. `load_state_dict` copies it into the model, and the
checkpoint stays beside it.

## Example

```python
model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda")   # run for the second time
```

## Fix

Let go of the old model, and of all that holds it, before you load the new one:

```python
model = trainer = None
gc.collect()
model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda")
```

Load a checkpoint with `map_location="cpu"`, and delete it after its last use.

## When results change

No number changes, and there is no edit where later code still reads the old model. But that model is gone, with any
training that you have not saved, and a trainer or an optimizer that was made from it must be made again.

## False alarms

If the new model would not fit alone either, the finding is [oversized-model](oversized-model.md). A cell in which two
copies did fit gets a note, or a warning if they took more than half of the memory.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.account import missing_bytes
from jupyter_gpumem.advisor.analyses.evidence import Evidence, bytes_by_root
from jupyter_gpumem.advisor.analyses.failure import Stop, place_of, stops
from jupyter_gpumem.advisor.analyses.growth import changed_roots
from jupyter_gpumem.advisor.checkpoints import loaded_checkpoints
from jupyter_gpumem.advisor.fixes.arguments import set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.retry import freeing_models, retry
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.phrases import quoted
from jupyter_gpumem.advisor.proof.commands import has_no_finalizer
from jupyter_gpumem.advisor.proof.conditions import Condition, change, offer
from jupyter_gpumem.advisor.proof.releases import old_model_is_not_needed, only_weights_are_read
from jupyter_gpumem.advisor.rule import WASTE, Claim, Rule, recalled
from jupyter_gpumem.advisor.source.identifiers import identifiers
from jupyter_gpumem.advisor.source.names import declared_global
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import assigned_in, called_names, is_call_of, names_in, nodes_of
from jupyter_gpumem.model.evidence import Snapshot, main_device
from jupyter_gpumem.model.facts.jobs import Loading
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.model.report import RAM, Finding, Fix, Usage
from jupyter_gpumem.model.sizes import format_size, on_device
from jupyter_gpumem.sizing.weights import bytes_to_load

CODE = "reloaded-model"

_TWIN_TOLERANCE = 0.05  # by which the sizes of two copies of one model may differ
_NOTICEABLE_SHARE = 1 / 16  # of the old model; a variable that keeps less of it can stay
_LEAST_PEAK_SHARE = 0.8  # of the model, by which the peak must lie above both the start and the end of the cell
_TWO_AT_ONCE = "A name lets go of the old model only after the new one is complete, so for a moment there are two."


@dataclass(frozen=True, kw_only=True)
class OldModel:
    """A model that is in the way of the one that failed to load."""

    names: list[str]  # of the variables that keep it, its own first
    bytes: int
    is_global: bool
    is_replaced: bool  # the statement binds its name; otherwise it is an unused model of the same class and size


def check(evidence: Evidence) -> Iterator[Claim]:
    if evidence.facts.phase == "loading":
        yield from _beside_the_old(evidence)
    elif evidence.snapshot.failure:
        yield from _checkpoint_did_not_fit(evidence)
    elif evidence.facts.notebook and evidence.previous:
        yield from _after_peak(evidence, evidence.previous)
    yield from _checkpoints(evidence)


def _checkpoints(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    on_devices = {
        holding.root
        for holding in snapshot.holdings
        if holding.owned and main_device(holding.owned) != RAM and not holding.root.is_pin
    }
    large = {root for root in on_devices if evidence.reach[root] >= evidence.warn_above}
    is_news = snapshot.failure or "load_state_dict" in identifiers(evidence.cell.source)
    changed = large if is_news else changed_roots(evidence, large)
    yield from loaded_checkpoints(evidence, changed, CODE)
    unchanged = large - changed
    yield from recalled(evidence, CODE, (holding for holding in snapshot.holdings if holding.root in unchanged))


def _checkpoint_did_not_fit(evidence: Evidence) -> Iterator[Claim]:
    device, failure = evidence.failed_device, evidence.snapshot.failure
    if not stops(evidence) or failure is None or device is None or device == RAM:
        return
    if "persistent_load" not in evidence.facts.functions:  # where `torch.load` makes each tensor
        return
    stop = stops(evidence)[-1]
    call = next((node for node in nodes_of(ast.Call, stop.statement) if is_call_of(node, "load")), None)
    if call is None or len(call.args) > 1 or "load_state_dict" not in called_names(stop.body):
        return
    finding = Finding(
        CODE,
        "warning",
        f"The checkpoint does not fit {on_device(device)} beside the model that it is for",
        why="`torch.load` puts it on the device that it was saved from, so the weights would be there twice.",
        device=device,
        location=stop.location,
        fixes=(_load_into_ram(evidence, stop.statement, call),),
        standing=False,
    )
    yield Claim(finding, shortfall=missing_bytes(evidence, failure.requested_bytes or 0))


def _load_into_ram(evidence: Evidence, statement: ast.stmt, call: ast.Call) -> Fix:
    title = 'Load the checkpoint into RAM, with `map_location="cpu"`'
    try:
        place, draft = place_of(evidence, statement), Draft(evidence)
        condition = only_weights_are_read(evidence, place, call)
        set_keyword(draft.at(place), call, "map_location", '"cpu"')
        return retry(draft, title, condition)
    except CannotRewrite as refusal:
        return offer(title, refusal=refusal)


def _beside_the_old(evidence: Evidence) -> Iterator[Claim]:
    device = evidence.failed_device or ""
    for stop in stops(evidence):
        if old := _old_model(evidence, stop, device):
            yield Claim(_old_model_finding(evidence, stop, old, device), is_waste=True)
            return


def _old_model(evidence: Evidence, stop: Stop, device: str) -> OldModel | None:
    """None unless the code at that stop can let go of it, and that frees enough."""
    snapshot = evidence.snapshot
    read_names = names_in(getattr(stop.statement, "value", []))
    targets = assigned_in(stop.statement) - read_names
    binds_globals = stop.frame.function == "<module>" or not targets.isdisjoint(declared_global(stop.body))
    function = None if binds_globals else stop.frame.function
    replaced = _replaced_variable(snapshot, targets, function)
    root = replaced or (_unused_twin(evidence, stop) if binds_globals else None)
    if root is None:
        return None
    holders = _holders(snapshot, root, device, read_names)
    size = snapshot.exclusive_amounts(holders).get(device, 0)
    if size < evidence.warn_above:
        return None
    names = _names_to_release(root, [snapshot.holdings[index] for index in sorted(holders)], function)
    if names is None:
        return None
    return OldModel(names=names, bytes=size, is_global=root.kind == "global", is_replaced=replaced is not None)


def _replaced_variable(snapshot: Snapshot, targets: set[str], function: str | None) -> Root | None:
    """The first of the statement's targets that has weights now."""
    for holding in snapshot.holdings:
        root = holding.root
        is_target = root.kind in ("global", "traceback") and root.name in targets and root.function == function
        if is_target and holding.weight_bytes:
            return root
    return None


def _unused_twin(evidence: Evidence, stop: Stop) -> Root | None:
    """A global model of the same class and size as the new one, which the loading code does not mention."""
    if not isinstance(job := evidence.facts.job, Loading):
        return None
    for holding in evidence.snapshot.holdings:
        if holding.root.kind == "global" and _is_twin(holding, job) and holding.root.name not in names_in(stop.body):
            return holding.root
    return None


def _is_twin(holding: Holding, job: Loading) -> bool:
    if not holding.weight_bytes or holding.kind != job.kind or holding.steps:
        return False
    return math.isclose(holding.weight_bytes, bytes_to_load(job), rel_tol=_TWIN_TOLERANCE)


def _holders(snapshot: Snapshot, old: Root, device: str, needed: set[str]) -> frozenset[int]:
    """Every holding of each variable that has a noticeable part of the model, and that is not `needed` by the code."""
    own = {index for index, holding in enumerate(snapshot.holdings) if holding.root == old}
    parts = (part for part in snapshot.parts if part.device == device and not own.isdisjoint(part.holders))
    reached_bytes = bytes_by_root(snapshot, parts)
    least_bytes = _NOTICEABLE_SHARE * reached_bytes[old]
    roots = {
        root
        for root, size in reached_bytes.items()
        if root == old or root.is_pin or (size >= least_bytes and root.name not in needed)
    }
    return frozenset(index for index, holding in enumerate(snapshot.holdings) if holding.root in roots)


def _names_to_release(old: Root, holders: list[Holding], function: str | None) -> list[str] | None:
    """None if the model is kept on purpose: by a list of models, or by a variable that this code cannot reach."""
    if any(map(_is_collection, holders)):
        return None
    roots = dict.fromkeys([old, *(holder.root for holder in holders)])
    names = [root.name for root in roots if root.function == function and root.kind == old.kind]
    return names if all(root.is_pin or root.name in names for root in roots) else None


def _is_collection(holding: Holding) -> bool:
    is_variable = not holding.steps and not holding.root.is_pin
    return is_variable and holding.kind in ("list", "dict") and holding.weight_bytes > 0


def _old_model_finding(evidence: Evidence, stop: Stop, old: OldModel, device: str) -> Finding:
    verb = "holds" if len(old.names) == 1 else "hold"
    if old.is_replaced:
        why = _TWO_AT_ONCE
    else:
        why = "This cell loads a model of the same class and size, and does not use the old one."
    if len(old.names) > 1:
        why += " What was made from the old model keeps it too."
    return Finding(
        CODE,
        "note",
        f"{quoted(old.names)} still {verb} the old model, {format_size(old.bytes)} {on_device(device)},"
        " and the new one does not fit beside it",
        why=why,
        bytes=old.bytes,
        device=device,
        holder=old.names[0],
        location=stop.location,
        fixes=(_release_first(evidence, stop.statement, old),),
        standing=False,
        other_holders=tuple(old.names[1:]),
    )


def _release_first(evidence: Evidence, statement: ast.stmt, old: OldModel) -> Fix:
    title, names = "Let go of the old model before you load the new one", old.names
    free, remark = freeing_models(evidence, names)
    if not old.is_replaced:
        run = f"del {', '.join(names)}\n{free}" if old.is_global else None
        return replace(offer(f"{title}, if you no longer need it", _loss(names), run=run), remark=remark)
    try:
        return _let_go(evidence, place_of(evidence, statement), title, names, release=names if old.is_global else [])
    except CannotRewrite as refusal:
        return offer(title, _loss(names), refusal=refusal)


def _loss(names: list[str]) -> Condition:
    lost = "the old model is lost, with any training that you have not saved"
    return change(f"{lost}, and so is all else in {quoted(names)}")


def _let_go(evidence: Evidence, place: Place, title: str, names: list[str], release: list[str]) -> Fix:
    scope = place.scope
    if len({scope.home_of(name) for name in names}) > 1:
        raise CannotRewrite("the function does not declare all of these names `global`")
    condition, draft = old_model_is_not_needed(evidence, place, names), Draft(evidence)
    draft.need(place, "gc")
    draft.at(place).insert_before(place.stmt, f"{' = '.join(names)} = None", "gc.collect()")
    return retry(draft, title, condition, has_no_finalizer(evidence), release=release)


def _after_peak(evidence: Evidence, previous: Snapshot) -> Iterator[Claim]:
    """Both copies have fitted. The peak shows the two, and the end of the cell only one."""
    for old, new in _rebound_models(previous, evidence.snapshot):
        size, usage = min(new.weight_bytes, old.weight_bytes), evidence.memory[main_device(new.owned)]
        if size < evidence.warn_above or not _peak_has_both(usage, size):
            continue
        if place := _loading_statement(evidence, new.path):
            yield Claim(_peak_finding(evidence, new, size, usage, place))


def _rebound_models(before: Snapshot, now: Snapshot) -> Iterator[tuple[Holding, Holding]]:
    """The old and the new holding of each global variable that has another model than before the cell."""
    old_models = {
        holding.path: holding
        for holding in before.holdings
        if holding.is_model and not holding.steps and holding.root.kind == "global"
    }
    for new in now.holdings:
        if new.is_model and new.owned and (old := old_models.get(new.path)) and old.identity != new.identity:
            yield old, new


def _peak_has_both(usage: Usage, model_bytes: int) -> bool:
    fall = (usage.peak or 0) - (usage.after or 0)
    return min(fall, usage.rise or 0) >= _LEAST_PEAK_SHARE * model_bytes


def _loading_statement(evidence: Evidence, name: str) -> Place | None:
    """This cell's first assignment to the name, if that makes a call and the cell does not read the old model."""
    record = evidence.program.record
    places = (store.place for store in record.notebook.history.get(name, []) if store.place)
    place = next((place for place in places if place.top.code is evidence.cells[-1]), None)
    if place is None or name in record.reads.get(place.top.code, {}) or not nodes_of(ast.Call, place.stmt):
        return None
    return place


def _peak_finding(evidence: Evidence, new: Holding, size: int, usage: Usage, place: Place) -> Finding:
    title, device = "Let go of the old model first", main_device(new.owned)
    try:
        fix = _let_go(evidence, place, title, [new.path], release=[])
    except CannotRewrite as refusal:
        fix = offer(title, _loss([new.path]), refusal=refusal)
    took_most_memory = usage.limit and (usage.peak or 0) > usage.limit / 2
    return Finding(
        CODE,
        "warning" if took_most_memory else "note",
        f"`{new.path}` was loaded while the old model still took {format_size(size)} {on_device(device)}",
        why=_TWO_AT_ONCE,
        bytes=size,
        device=device,
        holder=new.path,
        location=locate(place),
        fixes=(fix,),
        standing=False,
    )


RULE = Rule(CODE, check, WASTE, order=58, while_running=False)
