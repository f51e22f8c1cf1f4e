"""What a smaller batch does to the results."""

from __future__ import annotations

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import MeasuredStep
from jupyter_gpumem.advisor.proof.conditions import Condition, change
from jupyter_gpumem.advisor.proof.parts import rows_may_stay_apart, same_in_smaller_batches
from jupyter_gpumem.model.facts.jobs import Generation


def with_smaller_batch(evidence: Evidence, step: MeasuredStep, batch: int) -> list[Condition]:
    """The conditions for a smaller batch whose gradients are not accumulated."""
    job = evidence.facts.job
    if step.trains:
        return [trains_differently(step.batch, batch)]
    if isinstance(job, Generation) and job.is_sampling:
        return [change("sampling draws other answers, as with another seed")]
    if step.setting is None:
        return [rows_may_stay_apart(step.model)]
    return same_in_smaller_batches(evidence, step.setting, step.model, batch)


def trains_differently(old: int, new: int) -> Condition:
    return change(
        f"each optimizer step learns from {new:,} samples in place of {old:,}, so training takes another path"
    )
