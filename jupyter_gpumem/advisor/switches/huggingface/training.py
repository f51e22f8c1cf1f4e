"""The switches of transformers' `Trainer`, which those of TRL inherit, and of its models in any loop."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from jupyter_gpumem.advisor.analyses.account import free_ram
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries import transformers as edits
from jupyter_gpumem.advisor.proof.accumulation import trains_the_same
from jupyter_gpumem.advisor.proof.conditions import doubt
from jupyter_gpumem.advisor.proof.parts import layers_run_twice_alike
from jupyter_gpumem.advisor.proof.switches import nothing_else_reads_logits, only_moves
from jupyter_gpumem.advisor.switches.row import VALIDATION_BATCH, AppliedSwitch, LiveCode, Lowering, Switch
from jupyter_gpumem.advisor.switches.sizes import batch_beside, batch_lowering, half_type, own_step
from jupyter_gpumem.model.facts.jobs import Evaluation
from jupyter_gpumem.model.report import RAM

_EVALUATION_BATCH = "per_device_eval_batch_size"
# accelerate wraps a model in autocast only the first time that it gets it, and has no public call to start over.
_PREPARE_ANEW = "{}._is_accelerate_prepared = False"
_UNWRAP = "__import__('accelerate').utils.extract_model_from_parallel({}, keep_fp32_wrapper=False)"
_COPIES_IN_RAM = 2.5  # of the gathered logits, while their batches are joined


def _accumulation(evidence: Evidence) -> Lowering | None:
    step = own_step(evidence)
    if step is None or (trainer := step.trainer) is None or trainer.library != "transformers":
        return None

    def to(batch: int) -> AppliedSwitch:
        times = math.ceil(step.batch / batch)
        values = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": times * trainer.accumulation}
        title = "use " + " with ".join(f"`{name}={value}`" for name, value in values.items())

        def edit(draft: Draft) -> None:
            is_shared = trainer.sizes.get(_EVALUATION_BATCH) == trainer.batch
            also = {_EVALUATION_BATCH: batch} if is_shared and edits.is_given(evidence, _EVALUATION_BATCH) else {}
            edits.set_batch_arguments(draft, **values, **also)

        conditions = trains_the_same(evidence, step, trainer, batch, times)
        return AppliedSwitch(title=title, edit=edit, conditions=conditions, example="")

    return batch_lowering(step, to)


def _evaluation_batch(evidence: Evidence) -> Lowering | None:
    step, trainer = own_step(evidence), evidence.facts.trainer
    if step is None or trainer is None or not trainer.is_evaluating:
        return None

    def to(batch: int) -> AppliedSwitch:
        return AppliedSwitch(
            title=f"use `{_EVALUATION_BATCH}={batch}`",
            edit=partial(edits.set_batch_arguments, per_device_eval_batch_size=batch),
            conditions=[doubt("the training stays the same, but `eval_loss` may weigh the samples differently")],
            example="",
        )

    return replace(batch_lowering(step, to), called=VALIDATION_BATCH)


def _checkpointing(evidence: Evidence) -> AppliedSwitch | None:
    step = own_step(evidence)
    if step is None or not step.trains or (model := step.model) is None or model.library != "torch":
        return None
    if model.is_checkpointed or evidence.facts.is_checkpointed:
        return None
    title = "switch activation checkpointing on, which is slower"
    if not model.can_checkpoint:
        example = "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)   # for each block"
        return AppliedSwitch(title=title, conditions=[layers_run_twice_alike(model)], example=example)
    return AppliedSwitch(
        title=title,
        edit=lambda draft: LiveCode(undo=edits.switch_on_checkpointing(draft, model)),
        conditions=[layers_run_twice_alike(model)],
        example=f"model.{evidence.facts.checkpointing_keyword}_enable()",
        batch=batch_beside(step),
    )


def _mixed_precision(evidence: Evidence) -> AppliedSwitch | None:
    step = own_step(evidence)
    if step is None or not step.trains or step.half_type or step.device == RAM:
        return None
    if step.model is None or step.model.library != "torch" or step.model.dtype != "float32":
        return None
    dtype = half_type(evidence)
    if evidence.facts.trainer is None:
        example = f'with torch.autocast("cuda", dtype=torch.{dtype}):'
        return None if step.trainer else AppliedSwitch(title="train in mixed precision", example=example)
    name = edits.precision_keyword(dtype)

    def edit(draft: Draft) -> LiveCode:
        edits.set_training_arguments(draft, **{name: True})
        models = edits.trained_model(evidence)
        return LiveCode(first=[*map(_PREPARE_ANEW.format, models)], undo=[*map(_UNWRAP.format, models)])

    return AppliedSwitch(
        title=f"train in mixed precision, with `{name}=True`",
        edit=edit,
        example="",
        batch=batch_beside(step),
    )


def _reduced_logits(evidence: Evidence) -> AppliedSwitch:
    return AppliedSwitch(
        title="keep only what the metrics need of each batch, with `preprocess_logits_for_metrics`",
        edit=edits.reduce_logits,
        conditions=[nothing_else_reads_logits(evidence)],
    )


def _logits_in_ram(evidence: Evidence) -> AppliedSwitch | None:
    """Only where they are known to fit: a kernel that fills its RAM is killed."""
    job = evidence.facts.job
    if not isinstance(job, Evaluation) or not job.rows or evidence.failed_device == RAM:
        return None
    if _COPIES_IN_RAM * job.gathered.bytes * job.rows / job.gathered.shape[0] >= free_ram(evidence):
        return None
    return AppliedSwitch(
        title="move each batch's logits to RAM, with `eval_accumulation_steps=1`",
        edit=partial(edits.set_training_arguments, eval_accumulation_steps=1),
        conditions=[only_moves("the logits")],
        example="",
    )


SWITCHES = (
    Switch(
        name="reduced-logits",
        library="transformers",
        written="Trainer(..., preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))",
        saves="the logits that an evaluation gathers",
        cost="The metrics stay the same, and `predict()` gives ids in place of logits.",
        keeps_results=None,
        order=10,
        helps=("logits",),
        offer=_reduced_logits,
    ),
    Switch(
        name="accumulation",
        library="transformers",
        written="per_device_train_batch_size=2, gradient_accumulation_steps=4",
        saves="activations, in step with the batch",
        cost="Accumulation gives the same gradients, but batch norm and in-batch negatives see only one part.",
        keeps_results=None,
        order=20,
        helps=("batch",),
        offer=_accumulation,
    ),
    Switch(
        name="evaluation-batch",
        library="transformers",
        written="per_device_eval_batch_size=2",
        saves="an evaluation's activations, in step with its batch",
        cost="The training stays the same, and the evaluation takes longer.",
        keeps_results=None,
        order=20,
        helps=("batch", "cache"),
        offer=_evaluation_batch,
    ),
    Switch(
        name="checkpointing",
        library="transformers",
        written="gradient_checkpointing=True",
        saves="the activations inside all layers but one",
        cost="Checkpointing gives the same results, and runs the forward pass twice.",
        keeps_results=None,
        order=36,
        helps=("batch",),
        offer=_checkpointing,
    ),
    Switch(
        name="logits-in-ram",
        library="transformers",
        written="eval_accumulation_steps=1",
        saves="the logits that an evaluation gathers",
        cost="The results stay the same, and the logits take RAM.",
        keeps_results=True,
        order=40,
        helps=("logits",),
        offer=_logits_in_ram,
    ),
    Switch(
        name="mixed-precision",
        library="transformers",
        written="fp16=True",
        saves="up to half of the activations",
        cost="Mixed precision changes the results slightly.",
        keeps_results=False,
        order=50,
        helps=("batch",),
        offer=_mixed_precision,
    ),
)
