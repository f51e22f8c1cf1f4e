"""Says which job was planned, and what was assumed for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from jupyter_gpumem.model.sizes import counted
from jupyter_gpumem.planner.budget import Room
from jupyter_gpumem.planner.configs.traces import shares_keys
from jupyter_gpumem.planner.jobs.job import OPTIMIZERS, Job
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.kind import ModelKind
from jupyter_gpumem.planner.kinds.text import CAUSAL, MASKED
from jupyter_gpumem.sizing.cards import has_bfloat16

_PARALLEL = {
    "device_map": 'layers that `device_map="auto"` spreads over the cards',
    "ddp": "DDP, with a batch of this size on each card",
    "fsdp": "FSDP on each layer, with a batch of this size on each card",
}


@dataclass(frozen=True, kw_only=True)
class Words:
    source: Source
    kind: ModelKind
    model: Any
    asked: Job
    job: Job  # completed

    def title(self) -> str:
        job = self.job
        weights = sum(parameter.numel() for name, parameter in self.model.named_parameters() if "lora_" not in name)
        form = job.packing.name if job.packing else job.dtype
        name = f"{self.kind.name(self.source, self.model)} ({counted(weights)} weights in {form})"
        if not job.trains:
            return f"Embedding texts with {name}" if self.source.embeds_texts else f"Generating with {name}"
        extras = [OPTIMIZERS[job.optimizer]]
        if job.lora:
            extras.append(f"LoRA of rank {job.lora}")
        if job.mixed:
            extras.append(f"mixed precision in {job.mixed}")
        if job.checkpointing:
            extras.append("checkpointing")
        return f"Training {name} with {' and '.join(extras)}"

    def notes(self, room: Room | None, *, is_upper_bound: bool) -> Iterator[str]:
        yield f"This assumes {'; and '.join(self._assumptions())}."
        if room is None:
            yield 'No NVIDIA GPU was found here. To see whether it fits, give a card or size as `memory`, like "T4".'
        yield from self._notes_on_types(room)
        yield from self._notes_on_accuracy(is_upper_bound=is_upper_bound)
        if self.job.trains:
            yield from self._notes_on_training()

    def _notes_on_types(self, room: Room | None) -> Iterator[str]:
        job = self.job
        if job.uses_bfloat16 and room and not has_bfloat16(room.generation):
            if room.generation is None:
                yield "This takes a card that computes in bfloat16, which a T4 or a V100 does not."
            else:
                yield "This card does not compute in bfloat16, so float16 is faster and takes less."
        if job.dtype == "float16" and job.trains and not job.lora:
            yield "Training weights that are in float16 mostly ends in NaN. Use mixed precision, bfloat16 or LoRA."

    def _notes_on_accuracy(self, *, is_upper_bound: bool) -> Iterator[str]:
        job = self.job
        if self.source.unties and not self.source.has_weights:
            yield "The checkpoint has an output layer of its own, which its config hides. Only the ways count that."
        if is_upper_bound:
            yield (
                "The checkpoint is quantized, and what its weights take on this card is unknown. This plan is for"
                f" weights in {job.dtype}, so it may be far too high."
            )
        elif job.packing or job.optimizer == "adamw_8bit":
            yield "The quantized parts are computed, and not traced."
        if job.parallel:
            yield "What each card holds is computed from a trace on one."

    def _notes_on_training(self) -> Iterator[str]:
        if self.kind is MASKED:
            yield "This trains it to fill in masked words. To classify texts, pass `classifier=True`, which takes less."
        if self.kind is CAUSAL and find_spec("trl"):
            yield "TRL's `SFTTrainer` can take less, since by default it checkpoints and computes its loss in parts."
        if self.job.parallel == "device_map" and not self.asked.parallel:
            yield 'For a script that runs on each card, pass `parallel="ddp"` or `"fsdp"`.'
        if not torch.version.cuda and shares_keys(self.model):
            yield "This is for torch 2.14 or later. With an older one, this model's attention can take far more."

    def _assumptions(self) -> Iterator[str]:
        job, asked = self.job, self.asked
        if job.packing and job.packing.is_saved:
            yield "weights that are quantized as they were saved"
        elif not asked.dtype:
            reason = "as they were saved" if self.source.saved_dtype else "since the config names no type"
            yield f"weights in {job.dtype}, {reason}"
        if job.lora and not asked.lora:
            yield "an adapter, since quantized weights cannot be trained"
        if job.parallel:
            yield _PARALLEL[job.parallel]
        yield from self.kind.assumptions(job, self.model)
