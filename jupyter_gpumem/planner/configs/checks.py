"""Completes a job from its model, and refuses what that model cannot do."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.kind import ModelKind
from jupyter_gpumem.planner.kinds.vision_language import VisionLanguage
from jupyter_gpumem.sizing.cards import has_float8
from jupyter_gpumem.sizing.packing import saved_packing
from jupyter_gpumem.sizing.weights import LORA_RANK


def as_saved(job: Job, source: Source, kind: ModelKind, generation: int | None) -> Job:
    """With the type and the quantization that `from_pretrained` gives, and the usual way to use several cards."""
    job = replace(job, dtype=job.dtype or source.saved_dtype or "float32")
    if job.cards > 1 and not job.parallel:
        job = replace(job, parallel=kind.parallel_forms[0])
    if not source.quantization:
        return job
    if job.packing:
        raise PlanError("This checkpoint is quantized already, so it cannot be loaded with `bits`. Leave that out.")
    if job.parallel == "fsdp":
        raise PlanError('FSDP cannot be planned for a quantized checkpoint. Pass parallel="ddp" or "device_map".')
    packing = saved_packing(source.quantization, has_float8=has_float8(generation))
    return replace(job, packing=packing, lora=(job.lora or LORA_RANK) if job.trains else 0)


def completed(job: Job, source: Source, kind: ModelKind, model: Any) -> Job:
    """With the sizes that were left out."""
    name = kind.name(source, model)
    if job.image_size and not isinstance(kind, VisionLanguage):
        raise PlanError(f"image_size is for a vision-language model. For {name}, give the size as `length`.")
    if job.parallel and (job.parallel not in kind.parallel_forms or (job.parallel == "ddp" and not job.trains)):
        raise PlanError(f'On several cards, only training with parallel="ddp" can be planned for {name}.')
    if job.parallel in ("device_map", "fsdp") and not has_layers(model):
        raise PlanError(f'{name} does not say where it can be divided among cards. Pass parallel="ddp" to train it.')
    job = kind.completed(job, source, model)
    if job.checkpointing and not can_checkpoint(kind, model):
        raise PlanError(f"{name} has no switch for activation checkpointing.")
    return job


def can_checkpoint(kind: ModelKind, model: Any) -> bool:
    names = ("supports_gradient_checkpointing", "_supports_gradient_checkpointing")  # of transformers and diffusers
    return any(getattr(kind.trained_part(model), name, False) for name in names)


def has_layers(model: Any) -> bool:
    return bool(getattr(model, "_no_split_modules", None))
