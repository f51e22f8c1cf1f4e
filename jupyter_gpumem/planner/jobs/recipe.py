"""A job with savings applied: all that its trace and its code need to know."""

from __future__ import annotations

from dataclasses import dataclass

from jupyter_gpumem.planner.jobs.job import OPTIMIZERS, Job
from jupyter_gpumem.planner.savings import Savings
from jupyter_gpumem.planner.search import shortened
from jupyter_gpumem.sizing.packing import ON_LOADING, Packing
from jupyter_gpumem.sizing.weights import LORA_RANK

HALVINGS = frozenset({"half", "pipeline-in-half"})
_IN_THE_PASSES = frozenset({"vae-slicing", "vae-tiling", "cached-loss"})
_OFFLOADS = ("model-offload", "sequential-offload")


@dataclass(frozen=True, kw_only=True)
class PassSettings:
    """What the forward and the backward pass of one model turn on, besides the batch."""

    trains: bool
    length: int
    image_size: int
    new_tokens: int
    checkpointing: bool
    autocast: str  # its type, or empty
    switches: Savings  # those that only some kinds of model have


@dataclass(frozen=True, kw_only=True)
class Recipe:
    passes: PassSettings
    dtype: str  # of the weights
    lora: int
    packing: Packing | None  # of quantized weights
    optimizer: str
    parallel: str
    offload: str  # the name of that saving, or empty

    @property
    def optimizer_class(self) -> str:
        """The one that is traced. The fused and the 8-bit form are worked out from plain AdamW."""
        return "AdamW" if self.optimizer.startswith("adamw") else OPTIMIZERS[self.optimizer]

    @property
    def is_computed(self) -> bool:
        """Some of its memory is worked out from the trace of a plainer job."""
        return bool(self.packing or self.parallel or self.offload) or self.optimizer == "adamw_8bit"


def recipe_of(job: Job, savings: Savings, half: str, *, length_is_side: bool) -> Recipe:
    is_halved = bool(savings & HALVINGS)
    # Gradients in float16 underflow without the loss scaling that comes with mixed precision.
    is_mixed = "mixed-precision" in savings or (is_halved and half == "float16" and job.trains)
    packing = next((packing for bits, packing in ON_LOADING.items() if f"{bits}-bit" in savings), job.packing)
    if "adafactor" in savings:
        optimizer = "adafactor"
    elif "fused" in savings:
        optimizer = "adamw_fused"
    else:
        optimizer = job.optimizer
    passes = PassSettings(
        trains=job.trains,
        length=shortened(job.length, savings, is_side=length_is_side),
        image_size=job.image_size and shortened(job.image_size, savings, is_side=True),
        new_tokens=job.new_tokens,
        checkpointing=job.checkpointing or "checkpointing" in savings,
        autocast=half if is_mixed else job.mixed,
        switches=savings & _IN_THE_PASSES,
    )
    return Recipe(
        passes=passes,
        dtype=half if is_halved else job.dtype,
        lora=LORA_RANK if "lora" in savings else job.lora,
        packing=packing,
        optimizer=optimizer,
        parallel="fsdp" if "fsdp" in savings else job.parallel,
        offload=next((offload for offload in _OFFLOADS if offload in savings), ""),
    )
