"""Advice in words, for what no switch does."""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import MeasuredStep
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.rules.oversized_batch.reasons import is_padded
from jupyter_gpumem.model.facts.tasks import is_batched_by_library
from jupyter_gpumem.model.report import Fix


def other_ways(evidence: Evidence, step: MeasuredStep) -> Iterator[Fix]:
    model, snapshot = step.model, evidence.snapshot
    if is_batched_by_library(evidence.facts.tasks):
        return
    if step.trains and model and model.is_training is False and not snapshot.optimizers:
        title = "If you are not training, call the model inside `with torch.no_grad():`, which takes far less"
        yield offer(title, doubt("they stay the same, as long as no backward is to follow"), run=FREE)
    if is_padded(step):
        title = "Cut the few longest samples short, or put samples of similar length into the same batch"
        yield offer(title, change("the model sees less of those samples, or sees them in another order"), run=FREE)
    is_keras = any(holding.has_tape for holding in snapshot.holdings) or (model and model.library == "keras")
    if step.trains and is_keras:
        yield offer("Use shorter inputs, or Keras's `mixed_float16` policy", change("the numbers differ"), run=FREE)
    elif step.trains and _may_be_one_graph(step):
        title = "Train on a sample of the graph at a time, or use narrower layers"
        yield offer(title, change("training takes another path"), run=FREE)
    elif not step.most and not step.has_needless_graph:
        yield offer("Use smaller inputs, or a smaller model", change("the outputs differ"), run=FREE)


def _may_be_one_graph(step: MeasuredStep) -> bool:
    """The input has no row for each sample, and the model is neither convolutional nor a transformer."""
    model = step.model
    return step.axis is None and step.batch == 1 and not (model and (model.convolves or model.transformer))
