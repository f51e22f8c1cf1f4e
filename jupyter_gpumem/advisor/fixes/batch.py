"""Gives a step a smaller batch: at the place that sets it, or by feeding the model its input in parts."""

from __future__ import annotations

import ast
import math
from contextlib import suppress

from jupyter_gpumem.advisor.analyses.failure import calling_stop, place_of, statement_with
from jupyter_gpumem.advisor.analyses.step import Step, model_call
from jupyter_gpumem.advisor.fixes.accumulate import accumulate
from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries.lightning import set_trainer_arguments
from jupyter_gpumem.advisor.fixes.libraries.transformers import set_training_arguments
from jupyter_gpumem.advisor.proof.conditions import Condition, change, doubt
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import nodes_of


def accumulating(step: Step, batch: int) -> tuple[str, Condition]:
    """The advice in the words of the user's library, and what it does to the results."""
    times = math.ceil(step.batch / batch)
    total = times * (step.trainer.accumulation if step.trainer else 1)
    titles = {
        "transformers": f"use `per_device_train_batch_size={batch}` with `gradient_accumulation_steps={total}`",
        "lightning": f"use a batch of {batch}, with `accumulate_grad_batches={total}`",
    }
    plain = f"use a batch of {batch}, and add up the gradients of {times} batches before each optimizer step"
    if step.model and step.model.has_batch_norm:
        condition = change(f"BatchNorm takes its statistics from {batch} samples, not from {step.batch}")
    elif batch * times != step.batch:
        condition = change(f"each optimizer step learns from {batch * times} samples, not from {step.batch}")
    else:
        condition = doubt(
            f"each optimizer step still learns from {step.batch * total // times} samples, so training stays the same"
            " unless the loss compares the samples of a batch, or other code counts batches"
        )
    return titles.get(step.trainer.library if step.trainer else "", plain), condition


def shrink_training_batch(draft: Draft, step: Step, batch: int) -> tuple[str, Condition]:
    """Gives what it did, to follow "Fix:", and its condition."""
    times, trainer = math.ceil(step.batch / batch), step.trainer
    if trainer and trainer.library == "transformers":
        size = batch * (trainer.batch or step.batch) // step.batch or 1  # with several GPUs, a batch is one for each
        set_training_arguments(
            draft, per_device_train_batch_size=size, gradient_accumulation_steps=times * trainer.accumulation
        )
        return accumulating(step, batch)
    set_batch_size(draft, step, batch)
    if trainer:
        set_trainer_arguments(draft, accumulate_grad_batches=times * trainer.accumulation)
        return accumulating(step, batch)
    with suppress(CannotRewrite):
        assert step.setting is not None
        accumulate(Draft(draft.evidence), step.setting, times)  # a trial, so that a refusal leaves no half of an edit
        accumulate(draft, step.setting, times)
        return accumulating(step, batch)
    reason = f"each optimizer step learns from {batch} samples, unless you add up the gradients of {times} batches"
    return f"use a batch of {batch}", change(reason)


def set_batch_size(draft: Draft, step: Step, batch: int) -> None:
    if step.setting is None:
        raise CannotRewrite("the source does not show where the batch size is set")
    replace_node(draft.at(step.setting.place), step.setting.node, str(batch))


def feed_in_parts(draft: Draft, step: Step, batch: int) -> None:
    """For a model that is called once, on all the data, and that gives one tensor."""
    evidence, model = draft.evidence, step.model
    call, stop = model_call(evidence), calling_stop(evidence)
    node = call.node if call else None
    if not (call and stop and isinstance(node, ast.Call) and node in nodes_of(ast.Call, stop.statement)):
        raise CannotRewrite("the source does not show where the batch size is set")
    targets = getattr(stop.statement, "targets", [])
    gives_several = any(isinstance(it, ast.Tuple) for it in targets) or (
        model and (model.transformer or model.kind in ("LSTM", "GRU", "RNN"))
    )
    if len(node.args) != 1 or node.keywords or step.axis != 0 or gives_several:
        raise CannotRewrite("the model takes or gives more than one tensor")
    place = place_of(evidence, statement_with(call.code, node))
    draft.need(place, "torch")
    rewrite = draft.at(place)
    part = rewrite.fresh_name("part")
    parts = f"{rewrite.operand(node.args[0])}.split({batch})"
    replace_node(rewrite, node, f"torch.cat([{rewrite.text(node.func)}({part}) for {part} in {parts}])")
