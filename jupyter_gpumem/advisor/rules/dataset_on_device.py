"""The whole data set sits on the GPU, and leaves too little room for a step.

## Why it costs memory

A step needs only one batch on the device. `.cuda()` on the whole data set keeps all the other batches there too. That
is quick while there is room to spare. Moving the items one by one comes to the same, whether into a list, a cache or
the attributes of objects.

## Example

```python
images = images.cuda()
for x, y in zip(images.split(64), labels.split(64)):
    ...
```

## Fix

Keep the data in RAM, and move each batch:

```python
for x, y in zip(images.split(64), labels.split(64)):
    x = x.cuda()
```

## When results change

They do if the data was drawn at random on the device, or if the loop changes its batches in place, which then no longer
changes the data. Other code that uses the tensor must move it too. The fix names any such line.

## False alarms

The rule speaks only after a cell has run out of memory, of data that takes a fifth of the device and from which
that cell takes batches, or which was moved item by item. It is the cause only if the step would fit without it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from jupyter_gpumem.advisor.analyses.account import free_ram, missing_bytes
from jupyter_gpumem.advisor.analyses.batch_loops import Batches, assignments, batches_of, move_in, sources_of
from jupyter_gpumem.advisor.analyses.batch_sizes import leading_to
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import Stop, failed_operation, place_of, stops
from jupyter_gpumem.advisor.analyses.growth import is_moved_data, moves_of, repeated_fill
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.move_batches import keep_in_ram, move_batches
from jupyter_gpumem.advisor.fixes.retry import attempt, retry
from jupyter_gpumem.advisor.flow.program import is_running, locate
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.phrases import function_of
from jupyter_gpumem.advisor.proof.conditions import doubt, suggest
from jupyter_gpumem.advisor.proof.placement import same_from_ram
from jupyter_gpumem.advisor.rule import WASTE, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import nodes_of
from jupyter_gpumem.advisor.unfinished_list import unfinished_list
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.report import RAM, Finding, Fix, Location
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "dataset-on-device"

_FEWEST_ROWS = 64
_WHY = "A step needs only one batch on the device, and this keeps all the others there too."
_TITLE = "Keep the data in RAM, and move each batch to the device when a step uses it"
_BY_ITEM = suggest(_TITLE, doubt("they stay the same if all code that uses the data moves it first"))
_EXAMPLE = "for batch in {name}.split(64):\n    batch = batch.cuda()"


def check(evidence: Evidence) -> Iterator[Claim]:
    device, snapshot = evidence.failed_device, evidence.snapshot
    if device is None or device == RAM or not (limit := evidence.memory[device].limit) or not stops(evidence):
        return
    if (lost := unfinished_list(evidence)) and lost.items == "moved data":
        yield Claim(replace(lost.finding(CODE, _WHY, _BY_ITEM), location=stops(evidence)[-1].location))
    yield from _did_not_fit(evidence, device, limit)
    data = [part for part in snapshot.parts if part.device == device and not part.is_graph]
    holdings = [entry for entry in enumerate(snapshot.holdings) if entry[1].root.kind == "global" or entry[1].pile]
    # The tensor itself comes before the data sets and loaders that lead to it.
    for at, holding in sorted(holdings, key=lambda entry: (entry[1].kind != "Tensor", len(entry[1].steps))):
        size = sum(part.bytes for part in data if at in part.holders)
        if 5 * size < limit or holding.graph or holding.weight_bytes:
            continue
        if found := _batched(evidence, holding, size) or _moved_by_item(evidence, holding):
            location, fix = found
            message = (
                f"`{holding.path}` keeps the whole data set {on_device(device)}, {format_size(size)} of"
                f" {format_size(limit)}"
            )
            finding = Finding(CODE, "note", message, _WHY, size, device, holding.path, location, fixes=(fix,))
            finding = replace(finding, standing=False, function=function_of(holding))
            yield Claim(finding, frozenset([at]), is_waste=bool(holding.pile) or size < 0.8 * free_ram(evidence))
            return


def _moved_by_item(evidence: Evidence, holding: Holding) -> tuple[Location | None, Fix] | None:
    if not is_moved_data(evidence, holding):
        return None
    places = [move.place for move in moves_of(repeated_fill(evidence, holding)) if move.place]
    place = max(places, key=lambda place: is_running(place, evidence.snapshot.stack), default=None)
    return locate(place) if place else evidence.failed_line, _BY_ITEM


def _batched(evidence: Evidence, holding: Holding, size: int) -> tuple[Location, Fix] | None:
    """The line that made it and the fix, if the failed code takes its batches from it."""
    name = holding.root.name
    store = next(reversed(evidence.program.record.notebook.history.get(name, [])), None)
    if holding.root.kind != "global" or store is None or (made := store.place) is None:
        return None
    if holding.kind == "Tensor" and not holding.steps:
        batches = [uses for stop in stops(evidence) if (uses := batches_of(evidence, stop, name)).slices or uses.loops]
        return (locate(made), _fix(evidence, name, made, batches, size)) if batches else None
    for stop in stops(evidence):
        if (loop := stop.loop) is None or store not in {value.origin or value for value in leading_to(evidence, [loop.iter])}:
            continue
        own = set(nodes_of(ast.expr, made.stmt))
        moved = [
            source for source in sources_of(evidence, loop.target, loop.iter) if source[1] in own and move_in(source[1])
        ]
        if moved or holding.kind == "Tensor":  # the second is an attribute of the user's own data set
            edit = partial(_without_moves, made=made, stop=stop, moved=moved)
            same = same_from_ram(evidence, name, made, [stop])
            example = _EXAMPLE.format(name=name).replace(".split(64)", "")
            return locate(made), attempt(evidence, _TITLE, same, edit, example)
    return None


def _without_moves(draft: Draft, made: Place, stop: Stop, moved: list[tuple[ast.expr, ast.expr]]) -> None:
    if not moved or stop.loop is None:
        raise CannotRewrite("it is moved inside the data set's class")
    for target, source in moved:
        move_batches(draft, Batches(stop, loops=[(stop.loop, target)]), keep_in_ram(draft, made, source, ""))


def _did_not_fit(evidence: Evidence, device: str, limit: int) -> Iterator[Claim]:
    operation, stop = failed_operation(evidence), stops(evidence)[-1]
    data = operation.result if operation and move_in(operation.node) is operation.node else None
    if not (data and operation and data.shape and data.shape[0] >= _FEWEST_ROWS and 4 * data.bytes > limit):
        return
    name = next(
        (name for name, value in assignments(stop.statement) if operation.node in nodes_of(ast.expr, value)), None
    )
    if name is None or evidence.facts.phase or (stop.loop and 2 * data.bytes < limit):
        return
    batches = batches_of(evidence, stop, name)
    fix = _fix(evidence, name, place_of(evidence, stop.statement), [batches] * bool(batches.slices or batches.loops), 0)
    message = (
        f"`{name}` would put the whole data set {on_device(device)}, {format_size(data.bytes)} of shape"
        f" {list(data.shape)}"
    )
    finding = Finding(
        CODE, "warning", message, _WHY, data.bytes, device, name, stop.location, fixes=(fix,), standing=False
    )
    yield Claim(finding, shortfall=missing_bytes(evidence, data.bytes))


def _fix(evidence: Evidence, name: str, made: Place, batches: list[Batches], size: int) -> Fix:
    title = f"Keep `{name}` in RAM, and move each batch to the device"
    condition = same_from_ram(evidence, name, made, [batch.stop for batch in batches])
    try:
        draft = Draft(evidence)
        if not batches or any(batch.others for batch in batches):
            raise CannotRewrite(
                "the code uses the whole tensor too" if batches else "this cell takes no batches from it"
            )
        move = keep_in_ram(draft, made, dict(assignments(made.stmt)).get(name), name)
        for batch in batches:
            move_batches(draft, batch, move)
        is_earlier = size > 0 and made.top.code.execution_count != stops(evidence)[0].frame.code.execution_count
        return retry(draft, title, condition, first=[f"{name} = {name}.cpu()"] * is_earlier, changed=[name])
    except CannotRewrite as refusal:
        return suggest(title, condition, refusal=refusal, example=_EXAMPLE.format(name=name))


RULE = Rule(CODE, check, WASTE, order=76, while_running=False)
