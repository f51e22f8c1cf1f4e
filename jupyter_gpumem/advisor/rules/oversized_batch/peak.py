"""The note on a large step that did fit."""

from __future__ import annotations

import math
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.account import scanned_parts
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import extrapolated
from jupyter_gpumem.advisor.fixes.batch import trains_differently
from jupyter_gpumem.advisor.proof.conditions import offer
from jupyter_gpumem.advisor.proof.parts import rows_may_stay_apart
from jupyter_gpumem.advisor.rule import Claim
from jupyter_gpumem.advisor.rules.oversized_batch.reasons import padding
from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.facts.jobs import Call
from jupyter_gpumem.model.report import Finding, Fix, Usage
from jupyter_gpumem.model.sizes import format_size, on_device
from jupyter_gpumem.sizing import steps

_TIGHT_SHARE = 0.85  # of the limit
_COMFORTABLE_SHARE = 0.7  # of the limit
_LARGE_BATCH = 16


def at_peak(evidence: Evidence, usage: Usage, call: Call, code: str) -> Iterator[Claim]:
    snapshot, model = evidence.snapshot, call.model
    shape, device, rows = call.inputs[0].shape, model.device, _rows(call)
    step_bytes = scanned_parts(evidence, device)["step"]
    limit, in_use = usage.limit or math.inf, usage.after or 0
    trains = snapshot.layers_done > 0 or snapshot.first_input is not None
    is_tight = in_use > _TIGHT_SHARE * limit and step_bytes > in_use / 4
    is_large = rows >= _LARGE_BATCH and step_bytes >= max(2 * evidence.warn_above, 4 * model.bytes)
    if rows < 2 or not (is_tight or is_large) or _piled_bytes(snapshot, device) > step_bytes / 2:
        return
    final_bytes = extrapolated(snapshot, model, step_bytes, requested=0, trains=trains)
    room = limit * _COMFORTABLE_SHARE - (in_use - step_bytes) if is_tight else final_bytes / 4
    batch = min(rows // 2, steps.batch_that_fits(rows, room, final_bytes))
    why = "This memory grows with the batch size, and comes back after the step."
    if remark := padding(call):
        why += f" {remark}"
    finding = Finding(
        code,
        "note",
        f"One {'step' if trains else 'pass'} of `{model.kind}` on input of shape {list(shape)}"
        f" took at least {format_size(step_bytes)} {on_device(device)}",
        why=why,
        bytes=step_bytes,
        device=device,
        location=evidence.failed_line,
        suggested_batch=batch,
        fixes=(_if_tight(rows, batch, trains=trains),),
        model=model.kind,
    )
    yield Claim(finding)


def _rows(call: Call) -> int:
    shape = call.inputs[0].shape
    if call.listed:
        return call.listed
    if call.model.is_time_first and len(shape) > 2:
        return shape[1]
    return shape[0] if shape else 0


def _if_tight(rows: int, batch: int, *, trains: bool) -> Fix:
    if trains:
        return offer(f"If memory gets tight, use a batch of {batch}", trains_differently(rows, batch))
    title = f"If memory gets tight, feed the model {batch} rows at a time, and join the results"
    return offer(title, rows_may_stay_apart(None))


def _piled_bytes(snapshot: Snapshot, device: str) -> int:
    """Of the graphs that hold many passes. Those are not the cost of one batch."""
    piles = [index for index, holding in enumerate(snapshot.holdings) if holding.graph and holding.graph.is_pile]
    return snapshot.graph_amounts(piles).get(device, 0)
