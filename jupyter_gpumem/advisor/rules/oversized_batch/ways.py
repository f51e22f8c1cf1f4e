"""The fixes for a step that did not fit, best first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import calling_stop
from jupyter_gpumem.advisor.analyses.step import (
    Step,
)
from jupyter_gpumem.advisor.fixes.batch import (
    accumulating,
    in_parts,
    make_room,
)
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries.transformers import use_fused_attention
from jupyter_gpumem.advisor.fixes.no_grad import wrap_statement
from jupyter_gpumem.advisor.fixes.retry import attempt, retry
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.phrases import listed, rows_of, sentence
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.rules.oversized_batch.reasons import is_padded, is_tensorflow
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.report import Fix
from jupyter_gpumem.sizing import steps
from jupyter_gpumem.sizing.cards import USABLE_SHARE


def ways_out(evidence: Evidence, step: Step, batch: int | None) -> list[Fix]:
    fixes = [*_fused(evidence, step), *_smaller(evidence, step, batch), *_unless_training(step, evidence.snapshot)]
    return [*sorted(fixes, key=lambda it: not it.edits), *_other_ways(evidence, step, batch)]


def _fused(evidence: Evidence, step: Step) -> Iterator[Fix]:
    model = step.model
    table = steps.attention_bytes(model, *step.shape) if model and len(step.shape) == 2 else 0
    if model and model.transformer and table:
        lean = replace(model, transformer=replace(model.transformer, is_eager=False))
        if steps.transformer_step(lean, step.shape[0], step.shape[1], step.trains) <= USABLE_SHARE * step.room:
            title = 'Load the model with `attn_implementation="sdpa"`'
            yield attempt(evidence, title, doubt("it computes the same, but rounds differently"), use_fused_attention)


def _smaller(evidence: Evidence, step: Step, batch: int | None) -> Iterator[Fix]:
    lead = "call the model under `torch.no_grad()`" * step.has_needless_graph
    try:
        draft = Draft(evidence)
        # The step did fail, so a smaller batch is due even where the estimate has room for this one.
        room = step.room if lead else min(step.room, int(step.whole / USABLE_SHARE) - 1)
        title, condition = make_room(draft, step, room)
        if lead and (stop := calling_stop(evidence)):
            wrap_statement(draft, stop.statement)
            condition = doubt("they stay the same up to rounding, as long as no later cell takes gradients through it")
        yield retry(draft, sentence(", and ".join(filter(None, [lead, title]))), condition)
    except CannotRewrite as refusal:
        mode = "with `training=False`" if is_tensorflow(evidence.snapshot) else "for a model in `eval()` mode"
        title, condition = f"feed the model {rows_of(batch)} at a time" if batch else "", in_parts(mode)
        if batch and step.trains:
            title, condition = accumulating(step, batch)
        if title := ", and ".join(filter(None, [lead, title])):
            yield offer(sentence(title), condition, run=FREE, refusal=refusal)


def _unless_training(step: Step, snapshot: Snapshot) -> Iterator[Fix]:
    if step.trains and snapshot.forward and snapshot.forward.training is False and not snapshot.optimizers:
        title = "If you are not training, call the model inside `with torch.no_grad():`, which takes far less"
        yield offer(title, doubt("they stay the same, as long as no backward is to follow"), run=FREE)


def _other_ways(evidence: Evidence, step: Step, batch: int | None) -> Iterator[Fix]:
    if is_padded(step):
        title = "Cut the few longest samples short, or put samples of similar length into the same batch"
        yield offer(
            title, change("the model sees less of those samples, or sees the samples in another order"), run=FREE
        )
    if step.trains and is_tensorflow(evidence.snapshot):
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
    elif not batch and not step.has_needless_graph:
        yield offer("Use shorter inputs, or a smaller or half-precision model", change("the outputs differ"), run=FREE)
