"""The switches of Lightning's `Trainer`."""

from __future__ import annotations

import math

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import failed_step
from jupyter_gpumem.advisor.fixes.arguments import set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries.lightning import trainer_call
from jupyter_gpumem.advisor.fixes.settings import set_argument, set_batch_size
from jupyter_gpumem.advisor.proof.accumulation import stretches_a_schedule, trains_the_same
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, Lowering, Switch
from jupyter_gpumem.advisor.switches.sizes import batch_beside, batch_lowering, half_type


def _accumulation(evidence: Evidence) -> Lowering | None:
    step = failed_step(evidence)
    if step is None or (trainer := step.trainer) is None or trainer.library != "lightning" or trainer.is_manual:
        return None
    if stretches_a_schedule(evidence, step):  # a plain smaller batch keeps the two in step
        return None

    def to(batch: int) -> AppliedSwitch:
        times = math.ceil(step.batch / batch)

        def edit(draft: Draft) -> None:
            set_batch_size(draft, step, batch)
            call, steps = trainer_call(evidence), times * trainer.accumulation
            set_argument(draft, call.node, call.place, "accumulate_grad_batches", steps, old=trainer.accumulation)

        return AppliedSwitch(
            title=f"use a batch of {batch}, with `accumulate_grad_batches={times * trainer.accumulation}`",
            edit=edit,
            conditions=trains_the_same(evidence, step, trainer, batch, times),
            example="",
        )

    return batch_lowering(step, to)


def _mixed_precision(evidence: Evidence) -> AppliedSwitch | None:
    step = failed_step(evidence)
    if step is None or step.trainer is None or step.trainer.library != "lightning" or step.model is None:
        return None
    if step.half_type or step.model.dtype != "float32" or not step.device.startswith("cuda"):
        return None
    precision = '"bf16-mixed"' if half_type(evidence) == "bfloat16" else '"16-mixed"'

    def edit(draft: Draft) -> None:
        call = trainer_call(evidence)
        set_keyword(draft.at(call.place), call.node, "precision", precision)

    title = f"train in mixed precision, with `precision={precision}`"
    return AppliedSwitch(title=title, edit=edit, needs_edit=True, batch=batch_beside(step))


SWITCHES = (
    Switch(
        name="lightning-accumulation",
        library="Lightning",
        written="Trainer(accumulate_grad_batches=4)",
        saves="activations, in step with the batch",
        cost="Accumulation gives the same gradients, but batch norm and in-batch negatives see only one part.",
        keeps_results=None,
        order=20,
        helps=("batch",),
        offer=_accumulation,
    ),
    Switch(
        name="lightning-precision",
        library="Lightning",
        written='Trainer(precision="16-mixed")',
        saves="up to half of the activations",
        cost="Most layers then compute in 16 bits, so the numbers differ a little.",
        keeps_results=False,
        order=52,
        helps=("batch", "sample"),
        offer=_mixed_precision,
    ),
)
