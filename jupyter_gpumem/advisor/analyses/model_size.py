"""What the model that was being loaded or run takes before it has seen any input, and the room that there is for it."""

from __future__ import annotations

from dataclasses import dataclass

from jupyter_gpumem.advisor.analyses.account import Account, account_of, traceback_bytes
from jupyter_gpumem.advisor.analyses.evidence import Evidence, once
from jupyter_gpumem.advisor.analyses.step import MeasuredStep, failed_step
from jupyter_gpumem.model.facts.jobs import Loading, Training
from jupyter_gpumem.model.facts.values import Model
from jupyter_gpumem.sizing.cards import FULL_SHARE
from jupyter_gpumem.sizing.shapes import ITEM_BYTES
from jupyter_gpumem.sizing.weights import Standing, bytes_to_load


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    model: Model
    standing: Standing
    limit: int
    others: int  # the bytes that other variables and libraries hold
    step: MeasuredStep | None = None  # None while the model is being loaded
    hedge: str = ""  # "about " or "at least ", for a model that does not exist yet

    @property
    def room(self) -> float:
        return FULL_SHARE * self.limit - self.others

    @property
    def trains(self) -> bool:
        return self.step is not None and self.step.trains


@once
def model_size(evidence: Evidence) -> ModelSize | None:
    job, account = evidence.facts.job, account_of(evidence)
    if account is None or not account.limit:
        return None
    if isinstance(job, Loading):
        return _when_loading(evidence, job, account)
    if evidence.facts.phase == "loading" and isinstance(job, Training) and (model := job.trainer.model):
        return _when_loading(evidence, Loading(model.kind, model), account)
    step = failed_step(evidence)
    if step is None or step.model is None or step.model.library != "torch":
        return None
    return ModelSize(model=step.model, standing=step.standing, limit=step.limit, others=step.others, step=step)


def _when_loading(evidence: Evidence, job: Loading, account: Account) -> ModelSize:
    on_device = job.model.on.get(account.device, 0) if job.model else 0
    loaded = max(traceback_bytes(evidence.snapshot, account.device), on_device)
    others = max(0, account.in_use - account.earlier - account.freed - loaded)
    model, hedge = job.model, ""
    if model is None:
        so_far = loaded + account.freed + account.requested
        by_config = bytes_to_load(job)
        size, hedge = (by_config, "about ") if by_config >= 0.95 * so_far else (so_far, "at least ")
        parameters = size // ITEM_BYTES.get(job.dtype, 4)
        model = Model(job.kind, parameters=parameters, bytes=size, dtype=job.dtype, transformer=job.transformer)
    return ModelSize(model=model, standing=Standing(model.bytes), limit=account.limit, others=others, hedge=hedge)
