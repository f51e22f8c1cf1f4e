"""Why a step is large, in words."""

from __future__ import annotations

import math
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import (
    Step,
)
from jupyter_gpumem.model.evidence import Forward, Snapshot, total
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.sizing import steps


def verdict(evidence: Evidence, device: str) -> str:
    """It claims that nothing leaks only if the scan has accounted for the memory."""
    snapshot, level = evidence.snapshot, evidence.snapshot.levels.get(device, 0)
    rest = level - total(snapshot.parts).get(device, 0) if device != RAM else snapshot.unexplained_growth.get(RAM, 0)
    if snapshot.truncated:
        return "No leak was found in what could be scanned:"
    if rest >= max(evidence.warn_above, 0 if device == RAM else level // 4):
        return f"No leak was found, though no variable explains {format_size(rest)}:"
    return "Nothing leaks:"


def reasons(evidence: Evidence, step: Step) -> Iterator[str]:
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
        if model.can_fuse_attention and 4 * table * model.transformer.layers > step.whole:
            yield (
                f"Eager attention builds {format_size(table)} of scores in each layer, which `sdpa` attention does not."
            )
    if is_padded(step) and step.lengths and step.axis is not None:
        yield (
            f"This batch is padded to its longest sample, of length {shape[1 - step.axis]:,}, while half of the"
            f" samples have at most {step.lengths.median:,}."
        )
    yield from filter(None, [padding(evidence.snapshot.forward).strip()])


def is_padded(step: Step) -> bool:
    length = step.shape[1 - step.axis] if step.axis is not None and len(step.shape) > 1 else 0
    return step.lengths is not None and 2 * step.lengths.median < length <= 2 * step.lengths.longest


def padding(forward: Forward | None) -> str:
    share = forward.padding_share if forward else None
    return (
        f" {share:.0%} of that input is padding: pad to the longest text of each batch."
        if share and share > 0.5
        else ""
    )


def is_tensorflow(snapshot: Snapshot) -> bool:
    return any(it.has_tape for it in snapshot.holdings) or bool(snapshot.forward and snapshot.forward.is_keras)
