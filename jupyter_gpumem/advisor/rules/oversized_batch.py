"""Nothing leaks: one step is too large.

## Why it costs memory

A training step keeps the intermediate results of every layer for every sample, until `backward()` has used them. That
grows with the batch size and the sequence length, and is often many times the size of the weights. A language model
also holds a score for each word of its vocabulary at each position. Inference keeps only a layer or two at a time, but
a whole data set in one call is enough.

## Example

```python
for tokens in DataLoader(data, batch_size=16):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
```

## Fix

Use the suggested batch size. To train as with the larger one, add up the gradients of several batches before each step:

```python
for i, tokens in enumerate(DataLoader(data, batch_size=2), 1):
    (model(tokens, labels=tokens).loss / 8).backward()
    if i % 8 == 0:
        optimizer.step()
        optimizer.zero_grad()
```

The suggestion comes from what was seen. A step that failed halfway is scaled up by the layers that it had not reached,
and gradients and optimizer state that did not exist yet are added. It holds for inputs of the length that failed, and
errs on the small side. `jupyter_gpumem.largest_batch()` gives a closer figure.

## When results change

A smaller batch changes training, unless you accumulate gradients. Even then, BatchNorm sees smaller batches.

## False alarms

It is a warning only after a cell has run out of memory. A large step that fitted is a note, and needs no action.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.rule import Claim, Rule
from jupyter_gpumem.model.evidence import Forward, Snapshot, total
from jupyter_gpumem.model.report import RAM, Breakdown, Finding, Fix, Usage
from jupyter_gpumem.model.sizes import format_size, median, on_device

CODE = "oversized-batch"

_USABLE_SHARE = 0.9  # of the room; the allocator's rounding and fragmentation take the rest
_COMFORTABLE_SHARE = 0.7  # of the limit, for a step that did fit
_LARGE_BATCH = 16
_FLOAT_BYTES = 4
_STATE_COPIES = {"adam": 2, "lamb": 2, "adadelta": 2, "adafactor": 0, "sgd": 0}  # by a part of the optimizer's name


@dataclass(frozen=True)
class _Step:
    device: str
    shape: tuple[int, ...]
    seen_bytes: int  # that grow with the batch
    trains: bool
    parts: Breakdown
    is_tensorflow: bool


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot, failure = evidence.snapshot, evidence.snapshot.failure
    forward = snapshot.forward
    device = evidence.failed_device if failure else forward.device if forward else None
    shape = forward.input_shape if forward else snapshot.first_input
    usage = evidence.memory.get(device or "")
    if device is None or usage is None or usage.after is None or not shape:
        return
    step = _step(snapshot, device, shape)
    if failure and not evidence.failure_is_explained:
        yield from _after_failure(evidence, step, usage)
    elif snapshot.running and forward and not evidence.findings:
        yield from _at_peak(evidence, step, usage, forward)


def _step(snapshot: Snapshot, device: str, shape: tuple[int, ...]) -> _Step:
    parts = snapshot.breakdown.get(device, Breakdown())
    trains = snapshot.layers_done > 0 or snapshot.first_input is not None
    in_flight = (it for it in snapshot.holdings if it.root.kind in ("temporary", "traceback"))
    unnamed_bytes = sum(
        it.owned.get(device, 0) for it in in_flight if not it.is_model and it.kind not in snapshot.optimizers
    )
    is_tensorflow = any(it.has_tape for it in snapshot.holdings) or bool(snapshot.forward and snapshot.forward.is_keras)
    return _Step(device, shape, max(parts.activations or 0, unnamed_bytes), trains, parts, is_tensorflow)


def _after_failure(evidence: Evidence, step: _Step, usage: Usage) -> Iterator[Claim]:
    snapshot, failure = evidence.snapshot, evidence.snapshot.failure
    assert failure is not None and usage.after is not None
    requested = failure.requested_bytes or 0
    held = usage.after - step.seen_bytes
    reached = max(step.seen_bytes, (failure.allocated_bytes or 0) - held) + requested
    if not snapshot.forward and (not step.trains or step.seen_bytes * 10 < usage.after):
        return
    fixed = held + _still_to_come(snapshot, step)
    room = (usage.limit or 0) - fixed
    batch = _batch_for(step, room * _USABLE_SHARE, _whole_step(snapshot, step, reached, requested))
    where = f"{list(step.shape)} does not fit {on_device(step.device)}"
    if usage.limit and room <= 0:
        message = f"The model does not fit {on_device(step.device)} for training, whatever the batch size"
        why = f"Weights, gradients, optimizer state and other variables alone need about {format_size(fixed)}."
    else:
        message = f"One {'step' if step.trains else 'forward pass'} on input of shape {where}"
        why = (
            f"{_verdict(evidence, step.device)} the step had come to {format_size(reached)} when it failed, beside "
            f"{format_size(held)} of weights, optimizer state and other variables."
        )
    finding = Finding(
        CODE,
        "warning",
        message + (f"; a batch of about {batch} should" if batch else ""),
        why + _padding(snapshot.forward),
        reached,
        step.device,
        location=evidence.failed_line,
        suggested_batch=batch,
        fixes=(*_unless_training(step, snapshot), *_fixes(step, batch, FREE)),
        standing=False,
    )
    yield Claim(finding)


def _at_peak(evidence: Evidence, step: _Step, usage: Usage, forward: Forward) -> Iterator[Claim]:
    assert usage.after is not None
    seen, limit = step.seen_bytes, usage.limit or math.inf
    is_tight = usage.after > 0.85 * limit and seen > usage.after / 4
    is_large = step.shape[0] >= _LARGE_BATCH and seen >= max(2 * evidence.warn_above, 4 * forward.weight_bytes)
    if step.shape[0] < 2 or not (is_tight or is_large) or 2 * _piled_bytes(evidence.snapshot, step.device) > seen:
        return
    whole = _whole_step(evidence.snapshot, step, seen, 0)
    batch = _batch_for(step, limit * _COMFORTABLE_SHARE - (usage.after - seen) if is_tight else whole / 4, whole)
    why = f"{_verdict(evidence, step.device)} this memory grows with the batch size, and comes back after the step."
    finding = Finding(
        CODE,
        "note",
        f"One {'step' if step.trains else 'pass'} of `{forward.model}` on input of shape {list(step.shape)}"
        f" took at least {format_size(seen)} {on_device(step.device)}",
        why + _padding(forward),
        seen,
        step.device,
        location=evidence.failed_line,
        suggested_batch=batch,
        fixes=tuple(_fixes(step, batch, None)),
        model=forward.model,
    )
    yield Claim(finding)


def _verdict(evidence: Evidence, device: str) -> str:
    """It claims that nothing leaks only if the scan has accounted for the memory."""
    snapshot, level = evidence.snapshot, evidence.snapshot.levels.get(device, 0)
    rest = level - total(snapshot.parts).get(device, 0) if device != RAM else snapshot.unexplained_growth.get(RAM, 0)
    if snapshot.truncated:
        return "No leak was found in what could be scanned:"
    if rest >= max(evidence.warn_above, 0 if device == RAM else level // 4):
        return f"No leak was found, though no variable explains {format_size(rest)}:"
    return "Nothing leaks:"


def _piled_bytes(snapshot: Snapshot, device: str) -> int:
    """Of the graphs that hold many passes. Those are not the cost of one batch."""
    piles = [at for at, it in enumerate(snapshot.holdings) if it.graph and it.graph.is_pile]
    return snapshot.graph_amounts(piles).get(device, 0)


def _whole_step(snapshot: Snapshot, step: _Step, reached: int, requested: int) -> float:
    """What the step would have needed, had it run to its end."""
    forward = snapshot.forward
    widths = forward.widths if forward else ()
    rows = math.prod(step.shape if forward and forward.takes_ids else step.shape[:-1])
    widest = max(
        requested, snapshot.largest_saved_bytes, rows * max(widths, default=0) * _FLOAT_BYTES * (0 not in widths)
    )
    if not step.trains:
        # A functional Keras model keeps every layer's output until its call returns.
        outputs = rows * sum(widths) * _FLOAT_BYTES if forward and forward.is_keras else 0
        return max(1.5 * reached, 3 * widest + outputs)
    done, ahead = widths[: snapshot.layers_done + 1], widths[snapshot.layers_done + 1 :]
    if 0 in widths:  # convolutions, whose output size we cannot tell from their weights
        rest = reached * len(ahead) / len(done)
    else:
        # A vocabulary's layer keeps its scores and their softmax. Any other is taken to cost as those before it did.
        wide = 8 * median(widths) if widths else 0
        rest = sum(2 * rows * it * _FLOAT_BYTES if it > wide else reached * it / sum(done) for it in ahead)
    return reached + rest + 2 * widest  # backward has two gradients in flight


def _still_to_come(snapshot: Snapshot, step: _Step) -> int:
    """Gradients and optimizer state that did not exist when the step failed."""
    if not step.trains:
        return 0
    trainable = min(step.parts.parameters, snapshot.optimized_bytes) or (
        snapshot.forward.trainable_bytes if snapshot.forward else 0
    )
    names = [name.lower() for name in snapshot.optimizers]
    copies = max((next((n for part, n in _STATE_COPIES.items() if part in name), 1) for name in names), default=0)
    return max(0, trainable - (step.parts.gradients or 0)) + (0 if step.parts.optimizer else copies * trainable)


def _batch_for(step: _Step, room: float, whole: float) -> int | None:
    batch = min(step.shape[0] - 1, math.floor(step.shape[0] * room / whole))
    if batch < 1:
        return None
    return batch if batch < 8 else 1 << (batch.bit_length() - 1)


def _padding(forward: Forward | None) -> str:
    share = forward.padding_share if forward else None
    return (
        f" {share:.0%} of that input is padding: pad to the longest text of each batch."
        if share and share > 0.5
        else ""
    )


def _unless_training(step: _Step, snapshot: Snapshot) -> Iterator[Fix]:
    if step.trains and snapshot.forward and snapshot.forward.training is False and not snapshot.optimizers:
        title = "If you are not training, call the model inside `with torch.no_grad():`, which takes far less"
        yield offer(title, doubt("they stay the same, as long as no backward is to follow"), run=FREE)


def _fixes(step: _Step, batch: int | None, run: str | None) -> Iterator[Fix]:
    lead = "" if run else "If memory gets tight, "
    if batch and step.trains:
        steps = math.ceil(step.shape[0] / batch)
        title = f"use a batch of {batch}, and add up the gradients of {steps} batches before each optimizer step"
        reason = f"training stays the same if each loss is divided by {steps} and the model has no BatchNorm"
        yield offer(_sentence(lead + title), doubt(reason), run=run)
    elif batch:
        title = f"feed the model {batch} rows at a time, and join the results"
        mode = "with `training=False`" if step.is_tensorflow else "for a model in `eval()` mode"
        yield offer(_sentence(lead + title), doubt(f"they stay the same {mode}"), run=run)
    if run and step.trains and step.is_tensorflow:
        yield offer("Use shorter inputs, or Keras's `mixed_float16` policy", change("the numbers differ"), run=run)
    elif run and step.trains:
        title = (
            "Use shorter inputs, mixed precision or activation checkpointing; `jupyter_gpumem.estimate()` compares them"
        )
        yield offer(title, doubt("only checkpointing leaves the numbers as they are"), run=run)
    elif run and not batch:
        yield offer("Use shorter inputs, or a smaller or half-precision model", change("the outputs differ"), run=run)


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


RULE = Rule(CODE, check, order=80)
