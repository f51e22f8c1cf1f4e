"""Nothing leaks: one step is too large.

## Why it costs memory

A training step keeps the intermediate results of every layer for every sample, until `backward()` has used them. That
grows with the batch size and the sequence length, and is often many times the size of the weights. Inference keeps only
a layer or two at a time, but a whole data set in one call is enough. Three things make a step larger than it looks:

- A language model holds a score for each word of its vocabulary at each position, several times over.
- Attention that is written by hand builds a table of every position against every other.
- A batch is padded to its longest sample, so one long text makes all of its batch long.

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

With transformers' `Trainer` the edit sets `per_device_train_batch_size` and `gradient_accumulation_steps`, and with
Lightning's, `accumulate_grad_batches`. Attention by hand becomes `scaled_dot_product_attention`.

The suggestion comes from what was seen. A step that failed halfway is scaled up by the layers that it had not reached,
or for a transformer worked out from its config. Gradients and optimizer state that did not exist yet are added. It
holds for inputs of the length that failed, or for the longest sample if the data set is a list, and errs on the small
side. `jupyter_gpumem.largest_batch()` gives a closer figure.

## When results change

A smaller batch changes training, unless you accumulate gradients. Even then, BatchNorm sees smaller batches, and a
schedule that counts batches needs a new total. Fused attention rounds differently.

## False alarms

It is a warning only after a cell has run out of memory. A large step that fitted is a note, and needs no action.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import request, stops
from jupyter_gpumem.advisor.analyses.step import (
    Step,
    earlier_traceback_bytes,
    failed_step,
    growing_bytes,
    projected_bytes,
)
from jupyter_gpumem.advisor.fixes.attention import Attention, find_attention, fuse_attention
from jupyter_gpumem.advisor.fixes.batch import accumulating, feed_in_parts, set_batch_size, shrink_training_batch
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.retry import attempt, retry
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.phrases import listed, sentence
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.rule import STEP, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.model.evidence import Forward, Snapshot, total
from jupyter_gpumem.model.facts.values import Shape
from jupyter_gpumem.model.report import RAM, Finding, Fix, Usage
from jupyter_gpumem.model.sizes import format_size, on_device
from jupyter_gpumem.sizing import steps

CODE = "oversized-batch"

_COMFORTABLE_SHARE = 0.7  # of the limit, for a step that did fit
_LARGE_BATCH = 16
_SHORTEST_TABLE = 256  # positions; a smaller square is more likely an image's


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot, forward = evidence.snapshot, evidence.snapshot.forward
    if (step := failed_step(evidence)) and step.shape:
        shortfall = step.shortfall + earlier_traceback_bytes(evidence)
        yield Claim(_after_failure(evidence, step), shortfall=shortfall)
    elif snapshot.running and forward and not evidence.findings and (usage := evidence.memory.get(forward.device)):
        yield from _at_peak(evidence, usage, forward)


def _after_failure(evidence: Evidence, step: Step) -> Finding:
    table, attention = _attention(evidence)
    batch = step.batch_for(step.room)
    subject = f"One {'step' if step.trains else 'forward pass'} on input of shape {list(step.shape)}"
    message = f"{subject} does not fit {on_device(step.device)}" + f"; a batch of about {batch} should" * bool(batch)
    why = (
        f"{_verdict(evidence, step.device)} the step had come to {format_size(step.reached)} when it failed, beside "
        f"{format_size(step.held)} of weights, optimizer state and other variables."
    )
    fixes = [
        *_unless_training(step, evidence.snapshot),
        *_smaller(evidence, step, batch),
        *_other_ways(evidence, step, batch),
    ]
    location = evidence.failed_line
    if table and attention:
        fused = _fused(evidence, table, *attention)
        why += (
            f" Attention that is written by hand builds a table of shape {list(table)}, of every position"
            " against every other."
        )
        if evidence.facts.outermost is None and step.setting is None:  # the input is not known, but for this table
            message, batch, fixes = (
                f"Attention over {table[-1]:,} positions does not fit {on_device(step.device)}",
                None,
                [],
            )
        fixes.insert(0 if fused.edits or not any(it.edits for it in fixes) else 1, fused)
    reasons = " ".join([why, *_reasons(evidence, step)])
    return Finding(
        CODE,
        "warning",
        message,
        reasons,
        step.reached,
        step.device,
        location=location,
        suggested_batch=batch,
        fixes=tuple(fixes),
        standing=False,
    )


def _reasons(evidence: Evidence, step: Step) -> Iterator[str]:
    """Why the step is larger than its batch suggests."""
    model, shape = step.model, step.shape
    if model and model.transformer and len(shape) == 2:
        logits, table = steps.logit_bytes(model, math.prod(shape)), steps.attention_bytes(model, *shape)
        if 10 * logits > step.whole:
            yield (
                f"The logits alone take {format_size(logits)}, a score for each of the vocabulary's"
                f" {model.transformer.vocabulary:,} words at each position"
                + ", and the loss needs several copies." * step.trains
                + "." * (not step.trains)
            )
        if 4 * table * model.transformer.layers > step.whole:
            yield (
                f"Eager attention builds {format_size(table)} of scores in each layer, which `sdpa` attention does not."
            )
    if _is_padded(step) and step.lengths and step.axis is not None:
        yield (
            f"This batch is padded to its longest sample, of length {shape[1 - step.axis]:,}, while half of the"
            f" samples have at most {step.lengths.median:,}."
        )
    yield from filter(None, [_padding(evidence.snapshot.forward).strip()])


def _is_padded(step: Step) -> bool:
    length = step.shape[1 - step.axis] if step.axis is not None and len(step.shape) > 1 else 0
    return step.lengths is not None and 2 * step.lengths.median < length <= 2 * step.lengths.longest


def _attention(evidence: Evidence) -> tuple[Shape | None, tuple[Attention | None, list[ast.stmt]] | None]:
    """The table of scores that fills the device, and the user's code that builds it."""
    asked, snapshot = request(evidence), evidence.snapshot
    saved = snapshot.activations.get(evidence.failed_device or "", ())
    most = [
        it.shape for it in saved if "softmax" in it.operation.lower() and 4 * it.bytes > sum(x.bytes for x in saved)
    ]
    shapes = [asked.shape] if asked else []
    table = next((it for it in (*shapes, *most) if len(it) > 1 and it[-1] == it[-2] >= _SHORTEST_TABLE), None)
    if table is None:
        return None, None
    running = [it.body for it in reversed(stops(evidence))]
    defined = [it.node.body for it in reversed(evidence.program.record.functions) if isinstance(it.node.body, list)]
    found = next(((it, body) for body in running + defined * bool(most) if (it := find_attention(body))), None)
    by_hand = (it for it in running[:1] if "softmax" in ast.unparse(ast.Module(it, [])) and len(table) > 2)
    return table, found or next(((None, it) for it in by_hand), None)


def _fused(evidence: Evidence, table: Shape, attention: Attention | None, body: list[ast.stmt]) -> Fix:
    title = "Use `scaled_dot_product_attention`, which never builds that table"
    condition = doubt("it computes the same, but rounds differently and draws other numbers for dropout")
    if attention is None:
        return offer(
            title, condition, refusal=CannotRewrite("it has more steps than a scale, a mask, a softmax and dropout")
        )
    return attempt(evidence, title, condition, lambda draft: fuse_attention(draft, attention, body, len(table)))


def _smaller(evidence: Evidence, step: Step, batch: int | None) -> Iterator[Fix]:
    if batch is None:
        return
    mode = "with `training=False`" if _is_tensorflow(evidence.snapshot) else "for a model in `eval()` mode"
    title, condition = accumulating(step, batch)
    if not step.trains:
        title, condition = f"feed the model {batch} rows at a time", doubt(f"they stay the same {mode}, up to rounding")
    try:
        draft = Draft(evidence)
        if step.trains:
            title, condition = shrink_training_batch(draft, step, batch)
        else:
            (set_batch_size if step.setting else feed_in_parts)(draft, step, batch)
        yield retry(draft, sentence(title), condition)
    except CannotRewrite as refusal:
        yield offer(sentence(title), condition, run=FREE, refusal=refusal)


def _other_ways(evidence: Evidence, step: Step, batch: int | None) -> Iterator[Fix]:
    if _is_padded(step):
        title = "Cut the few longest samples short, or put samples of similar length into the same batch"
        yield offer(
            title, change("the model sees less of those samples, or sees the samples in another order"), run=FREE
        )
    if step.trains and _is_tensorflow(evidence.snapshot):
        yield offer("Use shorter inputs, or Keras's `mixed_float16` policy", change("the numbers differ"), run=FREE)
    elif step.trains and step.axis is None:
        title = "Train on a sample of the graph at a time, or use activation checkpointing or narrower layers"
        yield offer(title, doubt("only checkpointing leaves the numbers as they are"), run=FREE)
    elif step.trains:
        is_mixed = bool(step.trainer and step.trainer.is_mixed) or bool(step.model and "16" in step.model.dtype)
        is_checkpointed = bool(step.model and step.model.is_checkpointed)
        ways = [
            "shorter inputs",
            *["mixed precision"] * (not is_mixed),
            *["activation checkpointing"] * (not is_checkpointed),
        ]
        condition = (
            change("the numbers differ")
            if is_checkpointed
            else doubt("only checkpointing leaves the numbers as they are")
        )
        yield offer(f"Use {listed(ways, 'or')}; `jupyter_gpumem.estimate()` shows what that saves", condition, run=FREE)
    elif not batch:
        yield offer("Use shorter inputs, or a smaller or half-precision model", change("the outputs differ"), run=FREE)


def _unless_training(step: Step, snapshot: Snapshot) -> Iterator[Fix]:
    if step.trains and snapshot.forward and snapshot.forward.training is False and not snapshot.optimizers:
        title = "If you are not training, call the model inside `with torch.no_grad():`, which takes far less"
        yield offer(title, doubt("they stay the same, as long as no backward is to follow"), run=FREE)


def _at_peak(evidence: Evidence, usage: Usage, forward: Forward) -> Iterator[Claim]:
    snapshot, shape, device = evidence.snapshot, forward.input_shape, forward.device
    seen, limit, in_use = growing_bytes(snapshot, device), usage.limit or math.inf, usage.after or 0
    trains, rows = (
        snapshot.layers_done > 0 or snapshot.first_input is not None,
        shape[forward.batch_axis] if shape else 0,
    )
    is_tight = in_use > 0.85 * limit and seen > in_use / 4
    is_large = rows >= _LARGE_BATCH and seen >= max(2 * evidence.warn_above, 4 * forward.weight_bytes)
    if rows < 2 or not (is_tight or is_large) or 2 * _piled_bytes(snapshot, device) > seen:
        return
    whole = projected_bytes(snapshot, shape, trains, seen, 0)
    batch = steps.batch_that_fits(rows, limit * _COMFORTABLE_SHARE - (in_use - seen) if is_tight else whole / 4, whole)
    why = f"{_verdict(evidence, device)} this memory grows with the batch size, and comes back after the step."
    finding = Finding(
        CODE,
        "note",
        f"One {'step' if trains else 'pass'} of `{forward.model}` on input of shape {list(shape)}"
        f" took at least {format_size(seen)} {on_device(device)}",
        why + _padding(forward),
        seen,
        device,
        location=evidence.failed_line,
        suggested_batch=batch,
        fixes=(_if_tight(snapshot, rows, batch, trains),) if batch else (),
        model=forward.model,
    )
    yield Claim(finding)


def _if_tight(snapshot: Snapshot, rows: int, batch: int, trains: bool) -> Fix:
    if trains:
        times = math.ceil(rows / batch)
        title = f"use a batch of {batch}, and add up the gradients of {times} batches before each optimizer step"
        reason = f"training stays the same if each loss is divided by {times} and the model has no BatchNorm"
    else:
        title = f"feed the model {batch} rows at a time, and join the results"
        reason = "they stay the same " + (
            "with `training=False`" if _is_tensorflow(snapshot) else "for a model in `eval()` mode"
        )
    return offer(f"If memory gets tight, {title}", doubt(reason))


def _is_tensorflow(snapshot: Snapshot) -> bool:
    return any(it.has_tape for it in snapshot.holdings) or bool(snapshot.forward and snapshot.forward.is_keras)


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


def _padding(forward: Forward | None) -> str:
    share = forward.padding_share if forward else None
    return (
        f" {share:.0%} of that input is padding: pad to the longest text of each batch."
        if share and share > 0.5
        else ""
    )


RULE = Rule(CODE, check, STEP, order=90)
