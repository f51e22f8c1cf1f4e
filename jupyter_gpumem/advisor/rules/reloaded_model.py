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
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.account import missing_bytes
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import place_of, stops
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
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import assigned_in, called_names, is_call_of, names_in, nodes_of
from jupyter_gpumem.model.evidence import Snapshot, main_device
from jupyter_gpumem.model.facts.jobs import Loading
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.model.report import RAM, Finding, Fix, Severity
from jupyter_gpumem.model.sizes import format_size, on_device
from jupyter_gpumem.sizing.weights import bytes_to_load

CODE = "reloaded-model"

_TWO_AT_ONCE = "A name lets go of the old model only after the new one is complete, so for a moment there are two."


def check(evidence: Evidence) -> Iterator[Claim]:
    if evidence.facts.phase == "loading":
        yield from _beside_the_old(evidence)
    elif evidence.snapshot.failure:
        yield from _checkpoint_did_not_fit(evidence)
    elif evidence.facts.notebook and evidence.previous:
        yield from _replaced(evidence, evidence.previous)
    yield from _checkpoints(evidence)


def _checkpoints(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    there = {
        holding.root
        for holding in snapshot.holdings
        if holding.owned and main_device(holding.owned) != RAM and not holding.root.is_pin
    }
    large = {root for root in there if evidence.reach[root] >= evidence.warn_above}
    is_news = snapshot.failure or "load_state_dict" in identifiers(evidence.cell.source)
    changed = large if is_news else changed_roots(evidence, large)
    yield from loaded_checkpoints(evidence, changed, CODE)
    yield from recalled(evidence, CODE, (holding for holding in snapshot.holdings if holding.root in large - changed))


def _checkpoint_did_not_fit(evidence: Evidence) -> Iterator[Claim]:
    stop, device, failure = next(reversed(stops(evidence)), None), evidence.failed_device, evidence.snapshot.failure
    if not (stop and failure and device and device != RAM and "persistent_load" in evidence.facts.functions):
        return
    call = next((node for node in nodes_of(ast.Call, stop.statement) if is_call_of(node, "load")), None)
    if call is None or len(call.args) > 1 or "load_state_dict" not in called_names(stop.body):
        return
    fix = _load_into_ram(evidence, stop.statement, call)
    message = f"The checkpoint does not fit {on_device(device)} beside the model that it is for"
    why = "`torch.load` puts it on the device that it was saved from, so the weights would be there twice."
    finding = Finding(CODE, "warning", message, why, None, device, location=stop.location, fixes=(fix,), standing=False)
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
    snapshot, device, job = evidence.snapshot, evidence.failed_device or "", evidence.facts.job
    owners = [
        holding
        for holding in snapshot.holdings
        if holding.weight_bytes and holding.root.kind in ("global", "traceback")
    ]
    for stop in stops(evidence):
        targets = assigned_in(stop.statement) - names_in(getattr(stop.statement, "value", []))
        is_global = stop.frame.function == "<module>" or not targets.isdisjoint(_declared_global(stop.body))
        function = None if is_global else stop.frame.function
        twins = (owner for owner in owners if isinstance(job, Loading) and _is_twin(owner, job))
        unused = [
            twin.root for twin in twins if twin.root.kind == "global" and twin.root.name not in names_in(stop.body)
        ]
        replaced = [owner.root for owner in owners if owner.root.name in targets and owner.root.function == function]
        for old in [*replaced, *(unused if function is None else ())][:1]:
            holders = _holders(snapshot, old, device, names_in(getattr(stop.statement, "value", [])))
            size = snapshot.exclusive_amounts(holders).get(device, 0)
            roots = list(dict.fromkeys([old, *(snapshot.holdings[at].root for at in sorted(holders))]))
            names = [root.name for root in roots if root.function == function and root.kind == old.kind]
            # A list of models, or a variable that this code cannot reach, has it on purpose.
            is_kept = any(_is_collection(snapshot.holdings[at]) for at in holders)
            if (
                size < evidence.warn_above
                or is_kept
                or any(not root.is_pin and root.name not in names for root in roots)
            ):
                continue
            fix = _release_first(evidence, stop.statement, names, old.kind == "global", is_replaced=bool(replaced))
            holding = f"{quoted(names)} still hold{'s' * (len(names) == 1)}"
            message = (
                f"{holding} the old model, {format_size(size)} {on_device(device)},"
                " and the new one does not fit beside it"
            )
            why = (
                _TWO_AT_ONCE
                if replaced
                else "This cell loads a model of the same class and size, and does not use the old one."
            )
            why += " What was made from the old model keeps it too." * (len(names) > 1)
            finding = Finding(CODE, "warning", message, why, size, device, names[0], stop.location, fixes=(fix,))
            yield Claim(
                replace(finding, severity="note", standing=False, other_holders=tuple(names[1:])), is_waste=True
            )
            return


def _declared_global(body: list[ast.stmt]) -> set[str]:
    return {name for statement in nodes_of(ast.Global, body) for name in statement.names}


def _is_twin(holding: Holding, job: Loading) -> bool:
    return (
        holding.kind == job.kind
        and not holding.steps
        and math.isclose(holding.weight_bytes, bytes_to_load(job), rel_tol=0.05)
    )


def _holders(snapshot: Snapshot, old: Root, device: str, needed: set[str]) -> frozenset[int]:
    """Every holding of each variable that has a noticeable part of the model, and that is not `needed` by the code."""
    own = {at for at, holding in enumerate(snapshot.holdings) if holding.root == old}
    reach = Counter[Root]()
    for part in (part for part in snapshot.parts if part.device == device and not own.isdisjoint(part.holders)):
        reach.update(dict.fromkeys({snapshot.holdings[at].root for at in part.holders}, part.bytes))
    roots = {
        root
        for root, size in reach.items()
        if root == old or root.is_pin or (16 * size >= reach[old] and root.name not in needed)
    }
    return frozenset(at for at, holding in enumerate(snapshot.holdings) if holding.root in roots)


def _is_collection(holding: Holding) -> bool:
    return (
        holding.kind in ("list", "dict") and not holding.steps and not holding.root.is_pin and holding.weight_bytes > 0
    )


def _release_first(
    evidence: Evidence, statement: ast.stmt, names: list[str], is_global: bool, is_replaced: bool
) -> Fix:
    title = "Let go of the old model before you load the new one"
    free, remark = freeing_models(evidence, names)
    run = f"del {', '.join(names)}\n{free}" if is_global else None
    if not is_replaced:
        return replace(offer(f"{title}, if you no longer need it", _loss(names), run=run), remark=remark)
    try:
        return _let_go(evidence, place_of(evidence, statement), title, names, release=names if is_global else [])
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


def _replaced(evidence: Evidence, previous: Snapshot) -> Iterator[Claim]:
    """The peak shows both copies, and the end of the cell only one."""
    before = {
        holding.path: holding
        for holding in previous.holdings
        if holding.is_model and not holding.steps and holding.root.kind == "global"
    }
    for new in (
        holding
        for holding in evidence.snapshot.holdings
        if holding.is_model and holding.path in before and holding.owned
    ):
        old, device = before[new.path], main_device(new.owned)
        usage, size = evidence.memory[device], min(new.weight_bytes, old.weight_bytes)
        fell = (usage.peak or 0) - (usage.after or 0)
        if old.identity == new.identity or size < evidence.warn_above or min(fell, usage.rise or 0) < 0.8 * size:
            continue
        stores = evidence.program.record.notebook.history.get(new.path, [])
        place = next(
            (store.place for store in stores if store.place and store.place.top.code is evidence.cells[-1]), None
        )
        if (
            place is None
            or new.path in evidence.program.record.reads.get(place.top.code, {})
            or not nodes_of(ast.Call, place.stmt)
        ):
            continue
        title = "Let go of the old model first"
        try:
            fix = _let_go(evidence, place, title, [new.path], release=[])
        except CannotRewrite as refusal:
            fix = offer(title, _loss([new.path]), refusal=refusal)
        message = f"`{new.path}` was loaded while the old model still took {format_size(size)} {on_device(device)}"
        severity: Severity = "warning" if 2 * (usage.peak or 0) > (usage.limit or 0) > 0 else "note"
        yield Claim(
            Finding(
                CODE,
                severity,
                message,
                _TWO_AT_ONCE,
                size,
                device,
                new.path,
                locate(place),
                fixes=(fix,),
                standing=False,
            )
        )


RULE = Rule(CODE, check, WASTE, order=58, while_running=False)
