"""Gives a step a smaller batch: at the place that sets it, or by feeding the model its input in parts."""

from __future__ import annotations

import ast
import math
from contextlib import suppress
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.failure import calling_stop, place_of
from jupyter_gpumem.advisor.analyses.step import Step, model_call
from jupyter_gpumem.advisor.fixes.accumulate import accumulate
from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries.lightning import set_trainer_arguments
from jupyter_gpumem.advisor.fixes.libraries.transformers import set_training_arguments, switch_on_checkpointing
from jupyter_gpumem.advisor.phrases import rows_of
from jupyter_gpumem.advisor.proof.conditions import Condition, change, doubt
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import PATHS, nodes_of
from jupyter_gpumem.sizing.cards import USABLE_SHARE
from jupyter_gpumem.sizing.steps import logit_bytes


def make_room(draft: Draft, step: Step, room: int) -> tuple[str, Condition]:
    """The least change with which the step fits into `room`: a smaller batch, and checkpointing if need be.

    Gives what it did, to follow "Fix:", and its condition. The text is empty if the step fits as it is.
    """
    done, condition = [], doubt("they stay the same, up to rounding")
    if step.whole > USABLE_SHARE * room and step.batch_for(room) is None:
        if step.checkpointed is None or step.checkpointed / step.batch > USABLE_SHARE * room:
            raise CannotRewrite("even a batch of one would not fit")
        switch_on_checkpointing(draft, has_trainer=bool(step.trainer and step.trainer.library == "transformers"))
        step, done = replace(step, whole=step.checkpointed), ["switch activation checkpointing on, which is slower"]
    if step.whole > USABLE_SHARE * room and (batch := step.batch_for(room)):
        if step.trains:
            title, condition = shrink_training_batch(draft, step, batch)
        else:
            (set_batch_size if step.setting else feed_in_parts)(draft, step, batch)
            title, condition = f"feed the model {rows_of(batch)} at a time", in_parts("for a model in `eval()` mode")
        done.append(title)
    return ", and ".join(done), condition


def in_parts(mode: str) -> Condition:
    return doubt(f"they stay the same {mode}, up to rounding")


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
    """For a model that is called once, on all the data, and of whose output the code takes one tensor."""
    evidence, model = draft.evidence, step.model
    call, stop = model_call(evidence), calling_stop(evidence)
    node = call.node if call else None
    if not (call and stop and model and isinstance(node, ast.Call) and node in nodes_of(ast.Call, stop.statement)):
        raise CannotRewrite("the source does not show where the batch size is set")
    taken = _one_tensor_of(node, stop.statement)
    is_unpacked = any(isinstance(it, ast.Tuple) for it in getattr(stop.statement, "targets", []))
    if step.axis != 0 or is_unpacked or (taken is node and (model.transformer or model.kind in ("LSTM", "GRU", "RNN"))):
        raise CannotRewrite("the model gives more than one tensor")
    if model.transformer and 4 * logit_bytes(model, math.prod(step.shape)) > step.room:
        raise CannotRewrite("the outputs of all parts together would not fit either")
    place = place_of(evidence, stop.statement)
    draft.need(place, "torch")
    rewrite = draft.at(place)
    rows = [at for at, it in call.operands if it.shape[:1] == (step.batch,)]
    spread = [it.value for it in node.keywords if it.arg is None]
    if len(rows) == 1 and not spread:
        part = rewrite.fresh_name("part")
        loop = f"for {part} in {rewrite.operand(rows[0])}.split({batch})"
        replace_node(rewrite, rows[0], part)
    elif (rows or spread) and all(isinstance(it, PATHS) for it in (*rows, *spread)):
        start = rewrite.fresh_name("start")
        cut = f"[{start} : {start} + {batch}]"
        length = f"len({rewrite.text(rows[0])})" if rows else f"len(next(iter({rewrite.text(spread[0])}.values())))"
        loop = f"for {start} in range(0, {length}, {batch})"
        for it in rows:
            rewrite.insert(rewrite.end(it), cut)
        for it in spread:
            rewrite.surround(it, f"{{key: value{cut} for key, value in ", ".items()}")
    else:
        raise CannotRewrite("the source does not show the model's inputs")
    rewrite.surround(taken, "torch.cat([", f" {loop}])")


def _one_tensor_of(call: ast.expr, statement: ast.stmt) -> ast.expr:
    """Such as `model(x).last_hidden_state[:, 0]`: the call, with the fields and whole columns that are taken of it."""
    methods = {it.func for it in nodes_of(ast.Call, statement)}
    for node in nodes_of(ast.expr, statement):
        match node:
            case ast.Attribute(owner, name) if (
                owner is call and node not in methods and name not in ("loss", "shape", "T")
            ):
                return _one_tensor_of(node, statement)
            case ast.Subscript(owner, ast.Tuple([ast.Slice(None, None, None), *_])) if owner is call:
                return _one_tensor_of(node, statement)
    return call
