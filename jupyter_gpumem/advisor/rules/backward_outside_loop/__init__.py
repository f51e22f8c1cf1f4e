"""Many forward passes wait for one backward pass, so all their activations are alive at once.

## Why it costs memory

Splitting a document or a batch into chunks saves nothing if `backward()` comes only after the last chunk. Each chunk's
intermediate results must wait for it. Nothing is left afterwards, so this shows only as a peak.

## Example

```python
total = 0
for chunk in chunks:
    total += loss_of(model(chunk))
total.backward()
```

## Fix

If the loss is a sum or a mean of the chunks' terms, gradients add up too, so each term can have its own backward:

```python
for chunk in chunks:
    part = loss_of(model(chunk))
    part.backward()
    total += part.detach()
```

For any other loss, such as `criterion(sum of scores, label)`, checkpoint each chunk. Its forward pass then runs again
during backward, one chunk at a time:

```python
    total += checkpoint(model, chunk, use_reentrant=False)
```

In TensorFlow the same fault is a `GradientTape` around the loop. The fixes are a tape for each step, whose gradients
are added up, and `tf.recompute_grad`. Unlike `checkpoint`, that draws dropout anew.

## When results change

Backward in the loop trains a different model when the loss is not a sum. It is then listed second, and marked so.
Checkpointing replays dropout exactly, but it updates BatchNorm's running statistics twice. For a model that changes
buffers, or code with other side effects, the fix makes no promise.

## False alarms

A loss that compares a few passes, as a triplet loss does, needs them all, so fewer than four are not reported,
and four are a note unless their loss is a sum. Passes
that hand state to each other, as a decoder's steps do, count as one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.graph_cases import Case
from jupyter_gpumem.advisor.fixes.backward_in_loop import move_backward_into_loop
from jupyter_gpumem.advisor.fixes.checkpoint import checkpoint_each_item
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Backward, Turn
from jupyter_gpumem.advisor.phrases import graph_finding
from jupyter_gpumem.advisor.rule import Claim, Rule
from jupyter_gpumem.advisor.rules.backward_outside_loop.tapes import tapes_around_loops
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.report import RAM, Fix, Severity

CODE = "backward-outside-loop"

_FEWEST_PASSES = 4
_LEAST_REPEATED_SHARE = 0.6  # less means a head that runs on several outputs of one large pass


def check(evidence: Evidence) -> Iterator[Claim]:
    yield from tapes_around_loops(evidence, CODE, _FEWEST_PASSES)
    for case in evidence.graph_cases:
        lead, facts = case.lead, case.lead.facts
        if lead.verdict != "needed" or not lead.keeps or lead.turn is None or lead.backward is None or not lead.trace:
            continue
        if (facts.passes or 0) < _FEWEST_PASSES or facts.chained or facts.spent:
            continue
        if facts.repeated_share < _LEAST_REPEATED_SHARE or any(it.detail == "checkpoint" for it in lead.trace.values):
            continue
        fixes = tuple(_fixes(case, lead.turn, lead.backward, evidence))
        # A loss that is no sum of a few passes compares them, as one over several crops of an image does.
        is_comparison = facts.passes == _FEWEST_PASSES and fixes[-1].keeps_results is False
        severity: Severity = "note" if is_comparison and not evidence.snapshot.failure else "warning"
        why = "`backward()` comes only after all these passes, so the intermediate results of each must wait for it."
        if lead.turn.place.turns:
            why += " Nothing grows from one step to the next: the one with the most passes sets the peak."
        finding = graph_finding(
            CODE, severity, case, evidence.snapshot, why, fixes, f", from {facts.passes} forward passes"
        )
        yield Claim(finding, case.holders)


def _fixes(case: Case, turn: Turn, backward: Backward, evidence: Evidence) -> Iterator[Fix]:
    lead, is_sum = case.lead, False
    with suppress(CannotRewrite):
        if not lead.facts.shared_start and len(lead.keeps) == 1:
            draft = Draft(evidence.program, evidence.snapshot)
            move_backward_into_loop(draft, lead.keeps[0], backward, lead.facts.scalar)
            reason = "the loss is a sum of the terms, so their gradients add up to the same"
            yield draft.fix("Call `backward()` on each term, inside the loop", True, reason, case.holders)
            is_sum = True
    title = "Checkpoint each forward pass, so that it is computed again during backward"
    try:
        draft = Draft(evidence.program, evidence.snapshot)
        if checkpoint_each_item(draft, lead, turn, on_device=main_device(case.amounts) != RAM):
            yield draft.fix(title, True, "the gradients are the same, for one more forward pass", case.holders)
        else:
            reason = "the forward pass changes state, as BatchNorm does in training, and would do so twice"
            yield draft.fix(title, None, reason, case.holders)
    except CannotRewrite:
        if not is_sum:
            yield Fix(f"{title}: `checkpoint(model, item, use_reentrant=False)`, from `torch.utils.checkpoint`")
    if not is_sum:
        reason = "unless the loss is a plain sum of the items' losses, this trains a different model"
        yield Fix("Or give each item its own loss and `backward()`, inside the loop", False, reason)


RULE = Rule(CODE, check)
