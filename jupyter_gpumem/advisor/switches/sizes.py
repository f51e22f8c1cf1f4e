"""What the rows of all libraries share: a batch that goes down, and a model that gets smaller."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.model_size import ModelSize, model_size
from jupyter_gpumem.advisor.analyses.step import MeasuredStep, failed_step
from jupyter_gpumem.advisor.switches.row import BATCH, AppliedSwitch, Lowering
from jupyter_gpumem.model.facts.tasks import Pipeline, is_batched_by_library, task_of
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.sizing.weights import Standing

USABLE_RAM_SHARE = 0.8  # of what is free; a kernel that fills the RAM is killed
SLIGHT_SHARE = 0.05  # of the device; a switch that saves less is not worth a try
_LARGE_SHARE = 0.2


def own_step(evidence: Evidence) -> MeasuredStep | None:
    """None where a library's call forms the batches, which only that library's rows can change."""
    return None if is_batched_by_library(evidence.facts.tasks) else failed_step(evidence)


def own_model(evidence: Evidence) -> ModelSize | None:
    """None for a part of a diffusers pipeline, which is loaded with the other parts."""
    return None if task_of(evidence.facts.tasks, Pipeline) else model_size(evidence)


def batch_lowering(step: MeasuredStep, to: Callable[[int], AppliedSwitch], name: str = BATCH) -> Lowering:
    return Lowering(name=name, failed=step.batch, most=step.most, guess=step.guess, to=to)


def batch_beside(step: MeasuredStep) -> int:
    """The guess for the batch, with a switch that makes each sample cheaper by an amount that only a try can show."""
    return step.batch if step.most > 1 else 1


def smaller_model(size: ModelSize, standing: Standing, change: AppliedSwitch) -> AppliedSwitch | None:
    """`standing` is what the model takes with the change. None if that saves little, or is still too much."""
    saved, slight = size.standing.peak_bytes - standing.peak_bytes, SLIGHT_SHARE * size.limit
    # Where the model fits and the batch can go far down, a smaller batch is the simpler way.
    batch_is_enough = size.step is not None and size.step.most > 1 and size.standing.peak_bytes + slight < size.room
    if saved < (_LARGE_SHARE * size.limit if batch_is_enough else slight):
        return None
    if standing.bytes + max(standing.update, slight) > size.room:
        return None
    title = f"save about {format_size(saved)}: {change.title}"
    step, room = size.step, size.room - standing.bytes
    if step is None:
        return replace(change, title=title)
    # Where the model itself fits, a smaller one has to make room for what a sample lacks.
    is_too_little = size.standing.peak_bytes < size.room and step.whole / step.batch > room
    return replace(change, title=title, batch=0 if is_too_little else step.guess_for(room))


def half_type(evidence: Evidence) -> str:
    """A T4 or a V100 does not compute in bfloat16, and most CPUs are slow in float16."""
    return "bfloat16" if evidence.facts.has_bfloat16 or evidence.failed_device == RAM else "float16"
