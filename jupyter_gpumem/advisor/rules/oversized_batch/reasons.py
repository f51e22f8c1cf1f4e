"""Why a step is large, in words."""

from __future__ import annotations

import math
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import MeasuredStep
from jupyter_gpumem.model.facts.jobs import Call
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.sizing import steps


def reasons(evidence: Evidence, step: MeasuredStep) -> Iterator[str]:
    """Why the step is larger than its batch suggests."""
    model, shape = step.model, step.shape
    if model and model.transformer and len(shape) == 2:
        logits, table = steps.logit_bytes(model, math.prod(shape)), steps.attention_bytes(model, *shape)
        if logits > step.reached / 10:
            copies = ", and the loss needs several copies" if step.trains else ""
            yield (
                f"The logits alone take {format_size(logits)}, a score for each of the vocabulary's"
                f" {model.transformer.vocabulary:,} words at each position{copies}."
            )
        if model.can_fuse_attention and table * model.transformer.depth > step.reached / 4:
            yield (
                f"Eager attention builds {format_size(table)} of scores in each layer, which `sdpa` attention does not."
            )
    if is_padded(step) and step.lengths and step.axis is not None:
        yield (
            f"This batch is padded to its longest sample, of length {shape[1 - step.axis]:,}, while half of the"
            f" samples have at most {step.lengths.median:,}."
        )
    if remark := padding(evidence.facts.outermost):
        yield remark


def is_padded(step: MeasuredStep) -> bool:
    length = step.shape[1 - step.axis] if step.axis is not None and len(step.shape) > 1 else 0
    return step.lengths is not None and 2 * step.lengths.median < length <= 2 * step.lengths.longest


def padding(call: Call | None) -> str | None:
    """A sentence, if most of the call's input is padding."""
    share = call.padding_share if call else None
    if share and share > 0.5:
        return f"{share:.0%} of that input is padding: pad to the longest text of each batch."
    return None
