"""What the planner needs to know of a kind of model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch

from jupyter_gpumem.planner.cards.device_map import copy_inputs
from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.recipe import PassSettings, Recipe
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.tracing.timeline import TracedStep
from jupyter_gpumem.planner.tracing.tracer import Tracer

LARGEST_SIDE = 8192  # of an image, up to which the largest length is looked for


@dataclass(frozen=True, kw_only=True)
class Built:
    """A model with no weights."""

    source: Source
    model: Any
    called: Any  # the part of it that is trained, in PEFT's wrapper if it has an adapter
    tracer: Tracer
    device_map: Mapping[str, int] = field(default_factory=dict)  # where it is divided among cards
    widened: tuple[Any, ...] = ()  # quantized layers, whose results have the type of their input

    def trace(self, work: Callable[[], Any]) -> TracedStep:
        """`work` returns the loss, if there is one. What it sets in the model is put back afterwards."""

        def prepared() -> Any:
            if self.device_map:
                copy_inputs(self.model, self.device_map, self.tracer.block_of)
            return work()

        return self.tracer.trace({"work": prepared})


class ModelKind(ABC):
    is_padded: ClassVar[bool] = True  # samples of several lengths share a batch, with a mask
    length_is_side: ClassVar[bool] = False  # of an image
    length_unit: ClassVar[int] = 8  # the largest length is a multiple of it
    may_convolve: ClassVar[bool] = False  # most of its weights may be of no use to an adapter or to quantization
    loops_over_samples: ClassVar[bool] = False  # so a trace takes longer with each
    parallel_forms: ClassVar[tuple[str, ...]] = ("ddp",)  # the ways to use several cards, the usual one first

    def name(self, source: Source, model: Any) -> str:
        return type(model).__name__

    @abstractmethod
    def build(self, source: Source, dtype: torch.dtype, *, trains: bool, as_loaded: bool) -> Any:
        """On the default device. `as_loaded` asks for what `from_pretrained` gives, where `from_config` differs."""

    def trained_part(self, model: Any) -> Any:
        return model

    @abstractmethod
    def adapter_settings(self, model: Any, rank: int, targets: tuple[str, ...]) -> dict[str, Any]:
        """The arguments of `peft.LoraConfig`."""

    @abstractmethod
    def completed(self, job: Job, source: Source, model: Any) -> Job:
        """With the sizes that were left out. Raises PlanError for a job that the model cannot do."""

    @abstractmethod
    def most_length(self, job: Job, source: Source, model: Any) -> int:
        """That the model takes, or 0 where the job has no length."""

    @abstractmethod
    def assumptions(self, job: Job, model: Any) -> Iterator[str]:
        """Each goes on from "This assumes"."""

    def splitting(self, job: Job) -> str:
        """The saving that goes through a batch in parts."""
        return "accumulation" if job.trains else "smaller-batch"

    def own_savings(self, job: Job, model: Any) -> list[list[str]]:
        """Choices, of each of which a way takes one saving or none."""
        return []

    def halving(self, job: Job) -> str:
        """The saving that loads the weights in half precision."""
        return "half"

    def floats_in_sample(self, model: Any, passes: PassSettings) -> int:
        """Tokens take too little to count."""
        return 0

    def traced(self, built: Built, passes: PassSettings, batch: int, *, is_padded: bool) -> TracedStep:
        return built.trace(partial(self.run, built, passes, batch, is_padded=is_padded))

    @abstractmethod
    def run(self, built: Built, passes: PassSettings, batch: int, *, is_padded: bool) -> Any:
        """Inside a trace: the work on one batch. In training it returns the loss."""

    def offloaded(self, step: TracedStep, model: Any, recipe: Recipe) -> TracedStep:
        """For a kind that has offloading among its own savings."""
        return step

    @abstractmethod
    def torch_code(self, script: Script) -> str: ...

    def trainer_code(self, script: Script) -> str:
        """Empty for a kind that has no trainer."""
        return ""


def unknown(model: Any, *shape: int, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """Inside a trace: an input whose values the model cannot read, because it is made from a fake weight."""
    return next(model.parameters()).new_empty(shape, dtype=dtype)  # type: ignore[no-any-return]


def precision(passes: PassSettings) -> AbstractContextManager[object]:
    return torch.autocast("cuda", dtype=getattr(torch, passes.autocast)) if passes.autocast else nullcontext()
