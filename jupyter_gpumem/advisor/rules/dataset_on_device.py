"""The whole data set sits on the GPU, and leaves too little room for a step.

## Why it costs memory

A step needs only one batch on the device. `.cuda()` on the whole data set keeps all the other batches there too. That
is quick while there is room to spare.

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

They do not, unless the data was drawn at random on the device. Other code that uses the tensor must move it too.

## False alarms

The rule speaks only after a cell has run out of memory, of a tensor that takes a fifth of the device and from which
that cell takes batches. It is the cause only if the step would fit without it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import (
    Stop,
    failed_operation,
    free_ram,
    missing_bytes,
    place_of,
    statement_with,
    stops,
)
from jupyter_gpumem.advisor.fixes.arguments import remove_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.retry import retry
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.rule import WASTE, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import argument, is_call_of, keyword, last_name, names_in, nodes_of
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.facts.values import Array
from jupyter_gpumem.model.report import RAM, Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "dataset-on-device"

_FEWEST_ROWS = 64
_WHY = "A step needs only one batch on the device, and this keeps all the others there too."
_EXAMPLE = "for batch in {name}.split(64):\n    batch = batch.cuda()"


@dataclass
class _Batches:
    """The places where a cell or a function takes batches from a tensor."""

    stop: Stop
    slices: list[ast.Subscript] = field(default_factory=list)
    loops: list[tuple[ast.For, ast.expr]] = field(default_factory=list)  # each with the target that gets the batch
    others: list[ast.Name] = field(default_factory=list)  # uses of the whole tensor


def check(evidence: Evidence) -> Iterator[Claim]:
    device, snapshot = evidence.failed_device, evidence.snapshot
    if device is None or device == RAM or not (limit := evidence.memory[device].limit) or not stops(evidence):
        return
    yield from _did_not_fit(evidence, device, limit)
    for at, holding in enumerate(snapshot.holdings):
        size = sum(it.bytes for it in snapshot.parts if at in it.holders and it.device == device and not it.is_graph)
        if (
            holding.root.kind != "global"
            or holding.steps
            or holding.kind != "Tensor"
            or holding.graph
            or 5 * size < limit
        ):
            continue
        name = holding.path
        store = next(reversed(evidence.program.record.notebook.history.get(name, [])), None)
        batches = [it for stop in stops(evidence) if (it := _batches(evidence, stop, name)).slices or it.loops]
        if store and store.place and batches:
            message = (
                f"`{name}` keeps the whole data set {on_device(device)}, {format_size(size)} of {format_size(limit)}"
            )
            fix = _fix(evidence, name, store.place, batches, size)
            finding = Finding(CODE, "note", message, _WHY, size, device, name, locate(store.place), fixes=(fix,))
            yield Claim(replace(finding, standing=False), frozenset([at]), is_waste=size < 0.8 * free_ram(evidence))
            return


def _did_not_fit(evidence: Evidence, device: str, limit: int) -> Iterator[Claim]:
    operation, stop = failed_operation(evidence), stops(evidence)[-1]
    data = operation.result if operation and _move_in(operation.node) is operation.node else None
    if not (data and operation and data.shape and data.shape[0] >= _FEWEST_ROWS and 4 * data.bytes > limit):
        return
    name = next(
        (name for name, value in _assignments(stop.statement) if operation.node in nodes_of(ast.expr, value)), None
    )
    if name is None or evidence.facts.phase or (stop.loop and 2 * data.bytes < limit):
        return
    batches = _batches(evidence, stop, name)
    fix = _fix(evidence, name, place_of(evidence, stop.statement), [batches] * bool(batches.slices or batches.loops), 0)
    message = (
        f"`{name}` would put the whole data set {on_device(device)}, {format_size(data.bytes)} of shape"
        f" {list(data.shape)}"
    )
    finding = Finding(
        CODE, "warning", message, _WHY, data.bytes, device, name, stop.location, fixes=(fix,), standing=False
    )
    yield Claim(finding, shortfall=missing_bytes(evidence, data.bytes))


def _assignments(statement: ast.stmt) -> list[tuple[str, ast.expr]]:
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return list(zip(map(ast.unparse, targets), values, strict=False))
        case ast.Assign([target], value):
            return [(ast.unparse(target), value)]
    return []


def _move_in(value: ast.expr) -> ast.Call | None:
    def is_move(call: ast.Call) -> bool:
        is_to = (
            is_call_of(call, "to")
            and len(call.args) == 1
            and not call.keywords
            and "float" not in last_name(call.args[0])
        )
        return is_to or is_call_of(call, "cuda") or keyword(call, "device") is not None

    return next(filter(is_move, nodes_of(ast.Call, value)), None)


def _batches(evidence: Evidence, stop: Stop, name: str) -> _Batches:
    found, taken = _Batches(stop), set[ast.AST]()
    for loop in nodes_of(ast.For, stop.body):
        for target, source in _sources(evidence, loop.target, loop.iter):
            if isinstance(source, ast.Name) and source.id == name:
                found.loops.append((loop, target))
                taken.add(source)
        slices = (it for it in nodes_of(ast.Subscript, loop.body) if ast.unparse(it.value) == name)
        found.slices += [it for it in slices if isinstance(it.ctx, ast.Load) and it not in found.slices]
    taken |= {it.value for it in found.slices}
    taken |= {it.value for it in nodes_of(ast.Attribute, stop.body) if it.attr in ("shape", "size")}
    taken |= {it for call in nodes_of(ast.Call, stop.body) if is_call_of(call, "len") for it in call.args}
    taken |= {
        it
        for _, value in (pair for it in stop.body for pair in _assignments(it) if pair[0] == name)
        for it in ast.walk(value)
    }
    reads = (it for it in nodes_of(ast.Name, stop.body) if it.id == name and isinstance(it.ctx, ast.Load))
    found.others = [it for it in reads if it not in taken]
    return found


def _sources(
    evidence: Evidence, target: ast.expr, items: ast.expr, depth: int = 0
) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each of a loop's variables, with the tensor that its batches come from."""
    if isinstance(items, ast.Name) and depth < 4:
        made = [it.node for value in evidence.program.record.values.get(items, [])[-1:] for it in value.objects]
        if made and isinstance(made[0], ast.Call) and is_call_of(made[0], "DataLoader", "TensorDataset", "tqdm"):
            items = made[0]
    if not isinstance(items, ast.Call):
        return
    parts, first = target.elts if isinstance(target, ast.Tuple) else [], argument(items, 0, "dataset")
    if is_call_of(items, "split", "chunk") and isinstance(items.func, ast.Attribute):
        yield target, first if last_name(items.func.value) == "torch" and first else items.func.value
    elif is_call_of(items, "TensorDataset"):
        yield from zip(parts, items.args, strict=False)
    elif is_call_of(items, "zip"):
        for part, inner in zip(parts, items.args, strict=False):
            yield from _sources(evidence, part, inner, depth + 1)
    elif first and (is_call_of(items, "DataLoader", "tqdm") or (is_call_of(items, "enumerate") and len(parts) == 2)):
        yield from _sources(evidence, parts[1] if is_call_of(items, "enumerate") else target, first, depth + 1)


def _fix(evidence: Evidence, name: str, made: Place, batches: list[_Batches], size: int) -> Fix:
    title = f"Keep `{name}` in RAM, and move each batch to the device"
    condition = doubt(f"the same numbers reach the model, but other code that uses `{name}` must move it too")
    try:
        draft = Draft(evidence)
        if not batches or any(it.others for it in batches):
            raise CannotRewrite(
                "the code uses the whole tensor too" if batches else "this cell takes no batches from it"
            )
        move = _keep_in_ram(draft, name, made)
        for it in batches:
            _move_batches(draft, it, it.stop.frame.code, move)
        is_earlier = size > 0 and made.top.code.execution_count != stops(evidence)[0].frame.code.execution_count
        return retry(draft, title, condition, first=[f"{name} = {name}.cpu()"] * is_earlier, changed=[name])
    except CannotRewrite as refusal:
        return offer(title, condition, refusal=refusal, example=_EXAMPLE.format(name=name))


def _keep_in_ram(draft: Draft, name: str, made: Place) -> str:
    """Gives the call that moved it."""
    value = dict(_assignments(made.stmt)).get(name)
    if value is None or (move := _move_in(value)) is None:
        raise CannotRewrite("the source does not show where it is moved to the device")
    rewrite = draft.at(made)
    if not is_call_of(move, "cuda", "to") and (device := keyword(move, "device")):
        remove_keyword(rewrite, move, "device")
        return f".to({rewrite.text(device)})"
    moved = getattr(move.func, "value", move)
    call = rewrite.text(move)[len(rewrite.text(moved)) :]
    if not call.startswith("."):
        raise CannotRewrite("the move is not a plain call")
    rewrite.replace(rewrite.end(moved), rewrite.end(move), ".cpu()" * (name in names_in(moved)))
    return call


def _move_batches(draft: Draft, batches: _Batches, code: Code, move: str) -> None:
    for node in batches.slices:
        statement = statement_with(code, node)
        rewrite = draft.at(place_of(draft.evidence, statement))
        index = batches.stop.variables.get(ast.unparse(node.slice))
        if isinstance(index, Array) and index.device != RAM:
            rewrite.call_method(node.slice, ".cpu()")
        if not any(
            is_call_of(it, "cuda", "to") and getattr(it.func, "value", None) is node
            for it in nodes_of(ast.Call, statement)
        ):
            rewrite.call_method(node, move)
    for loop, target in batches.loops:
        rewrite = draft.at(place_of(draft.evidence, loop))
        batch = rewrite.text(target)
        moves = (it for it in nodes_of(ast.Call, loop.body[:2]) if is_call_of(it, "cuda", "to"))
        if not any(ast.unparse(it.func).startswith(f"{batch}.") for it in moves):
            rewrite.insert_before(loop.body[0], f"{batch} = {batch}{move}")


RULE = Rule(CODE, check, WASTE, order=76, while_running=False)
