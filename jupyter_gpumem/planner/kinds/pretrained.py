"""What the kinds share that one of transformers' classes builds, and whose forward pass gives the loss."""

from __future__ import annotations

import copy
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from jupyter_gpumem.planner.checkpointing import switch_name
from jupyter_gpumem.planner.code.pretrained import PretrainedCode
from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.recipe import PassSettings
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds import generation
from jupyter_gpumem.planner.kinds.kind import Built, ModelKind, precision
from jupyter_gpumem.planner.tracing.timeline import TracedStep

_NO_LIMIT = 2**17  # tokens, up to which the largest length is looked for in a model that has no positions


@dataclass(frozen=True, kw_only=True)
class Pretrained(ModelKind):
    loader: str  # the name of transformers' class
    mapping: str  # and of its table of models
    adapter_task: str | None = None  # PEFT's name for the task
    classifies: bool = False  # it has a last layer of its own, which is trained beside an adapter
    generates: bool = False

    parallel_forms = ("device_map", "ddp", "fsdp")

    def takes(self, config: Any) -> bool:
        """Whether it knows the batch of this model, which is in its table."""
        return True

    def build(self, source: Source, dtype: torch.dtype, *, trains: bool, as_loaded: bool) -> Any:
        model = from_config(getattr(transformers, self.loader), source.config, dtype, as_loaded=as_loaded)
        if as_loaded and source.unties and (output := model.get_output_embeddings()):
            output.weight = torch.nn.Parameter(torch.empty_like(output.weight))
        return model

    def adapter_settings(self, model: Any, rank: int, targets: tuple[str, ...]) -> dict[str, Any]:
        task = {"task_type": self.adapter_task} if self.adapter_task else {}
        return {"r": rank, **task, **adapter_targets(model, targets)}

    def completed(self, job: Job, source: Source, model: Any) -> Job:
        if not (job.trains or self.generates):
            name = type(model).__name__
            raise PlanError(f'{name} does not generate text, so only the task "train" can be planned for it.')
        return self.with_lengths(job, model)

    @abstractmethod
    def with_lengths(self, job: Job, model: Any) -> Job:
        """Raises PlanError for one that the model cannot take."""

    def assumptions(self, job: Job, model: Any) -> Iterator[str]:
        if job.trains:
            yield "a loop that keeps each step's `outputs` until the next"
        else:
            yield "greedy decoding, so count each further beam or answer for a prompt as one more sample"

    def traced(self, built: Built, passes: PassSettings, batch: int, *, is_padded: bool) -> TracedStep:
        if passes.trains:
            return super().traced(built, passes, batch, is_padded=is_padded)

        def generate(skipped: int, made: int) -> None:
            generation.generate(built.model, built.tracer.mark, self.prompts(built.model, passes, batch, skipped), made)

        return generation.whole_run(lambda *tokens: built.trace(partial(generate, *tokens)), passes.new_tokens)

    def run(self, built: Built, passes: PassSettings, batch: int, *, is_padded: bool) -> Any:
        model = built.model.train()
        if passes.checkpointing:
            enable_checkpointing(model)
        inputs = self.training_batch(model, passes, batch, is_padded=is_padded) | self.forward_options(model, passes)
        built.tracer.inputs = inputs
        with precision(passes):
            built.tracer.outputs = outputs = built.called(**inputs)  # as in the usual loop
        return outputs.loss

    @abstractmethod
    def training_batch(self, model: Any, passes: PassSettings, batch: int, *, is_padded: bool) -> dict[str, Any]:
        """Inside a trace."""

    def prompts(self, model: Any, passes: PassSettings, batch: int, skipped: int) -> dict[str, Any]:
        """Inside a trace: the arguments of `generate`, as if `skipped` tokens had been made already."""
        raise NotImplementedError

    def forward_options(self, model: Any, passes: PassSettings) -> dict[str, Any]:
        """What the model needs to be told besides its batch."""
        return {}

    @abstractmethod
    def made_up_data(self, script: Script) -> list[str]:
        """Code that makes `dataset`."""

    def regrouping(self, model: Any) -> list[str]:
        """Code that turns a `batch` of stacked samples into what the model takes."""
        return []

    def torch_code(self, script: Script) -> str:
        return self._code(script).for_torch()

    def trainer_code(self, script: Script) -> str:
        return self._code(script).for_trainer()

    def _code(self, script: Script) -> PretrainedCode:
        model, recipe = script.model, script.recipe
        return PretrainedCode(
            script=script,
            loader=self.loader,
            classifies=self.classifies,
            adapter_settings=self.adapter_settings(model, recipe.lora, script.job.lora_targets) if recipe.lora else {},
            data=self.made_up_data(script),
            forward_options=self.forward_options(model, recipe.passes),
            regrouping=self.regrouping(model),
        )


def from_config(loader: Any, config: Any, dtype: torch.dtype, *, as_loaded: bool) -> Any:
    """`loader` is one of the `Auto` classes, or the model's own."""
    config = copy.deepcopy(config)
    if config._attn_implementation not in ("eager", "sdpa"):  # any other is a package, or a kernel from the hub
        config._attn_implementation = None
    layer_drops = [name for name in vars(config) if name.endswith("layerdrop")]
    for name in layer_drops:
        setattr(config, name, 0.0)  # the step that skips no layer is the largest
    if issubclass(loader, transformers.PreTrainedModel):
        model = loader._from_config(config, dtype=dtype)
    else:
        model = loader.from_config(config, dtype=dtype, trust_remote_code=False)
    if as_loaded and dtype is torch.float16:
        for module in kept_in_float32(model):
            module.float()
    return model


def kept_in_float32(model: Any) -> list[torch.nn.Module]:
    """The layers that overflow in float16, and that `from_pretrained` therefore leaves wide."""
    names = getattr(model, "_keep_in_fp32_modules", None) or ()
    pattern = re.compile("|".join(rf"(^|\.){re.escape(name)}$" for name in names))
    return [module for name, module in model.named_modules() if names and pattern.search(name)]


def adapter_targets(model: Any, targets: tuple[str, ...]) -> dict[str, Any]:
    """PEFT's own choice is written out, since PEFT loses it for a mixture of experts."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as known

    if targets and targets != ("all-linear",):
        return {"target_modules": list(targets)}
    if targets or model.config.model_type not in known:
        return {"target_modules": "all-linear"}
    return {"target_modules": list(known[model.config.model_type])}


def enable_checkpointing(model: Any) -> None:
    getattr(model, f"{switch_name(model)}_enable")({"use_reentrant": False})


def most_positions(model: Any) -> int | None:
    for name, module in model.named_modules():
        # RoBERTa's positions start after its padding index.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return int(module.num_embeddings - module.padding_idx - 1)
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return most if type(most) is int and most > 0 else None


def longest_text(model: Any) -> int:
    return most_positions(model) or _NO_LIMIT
