"""The savings that can be tried on a job."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from jupyter_gpumem.model.estimate import Way
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.planner import search
from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.configs.checks import can_checkpoint, has_layers
from jupyter_gpumem.planner.configs.quantized import quantized_sizes
from jupyter_gpumem.planner.configs.traces import Traces
from jupyter_gpumem.planner.jobs.job import SHARDED_OPTIMIZERS, Job
from jupyter_gpumem.planner.jobs.recipe import Recipe, recipe_of
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.kind import ModelKind
from jupyter_gpumem.planner.savings import Savings, in_order
from jupyter_gpumem.planner.tracing.errors import TraceError
from jupyter_gpumem.planner.tracing.timeline import Block, TracedStep
from jupyter_gpumem.sizing.packing import ON_LOADING
from jupyter_gpumem.sizing.shapes import ITEM_BYTES

_LEAST_TO_SHORTEN = 64


class JobWays:
    is_real = False

    def __init__(self, source: Source, kind: ModelKind, job: Job, traces: Traces, *, has_bfloat16: bool | None) -> None:
        self.batch = job.batch
        self._source, self._kind, self._job, self._traces = source, kind, job, traces
        self._half = job.mixed or ("bfloat16" if has_bfloat16 else "float16")
        # On a card that lacks bfloat16, attention in that type builds the whole table of scores.
        is_emulated = job.dtype == "bfloat16" and has_bfloat16 is False and self._half == "float16"
        self._can_halve = job.dtype == "float32" or is_emulated
        self._steps: dict[tuple[Savings, int], TracedStep] = {}
        self._failures: dict[str, Savings] = {}  # for each reason, what all the combinations with it have in common
        self._model = model = traces.built(job.dtype, job.lora).model
        self._weights = {id(parameter): parameter.numel() for parameter in model.parameters()}
        self._trained_weights = sum(
            parameter.numel() for parameter in kind.trained_part(model).parameters() if parameter.requires_grad
        )
        self._packed = {
            packing: quantized_sizes(model, packing) for packing in (*ON_LOADING.values(), job.packing) if packing
        }
        # An adapter leaves convolutions as they are, and so does quantization.
        linear_weights = sum(self._packed[ON_LOADING[8]].values())
        self._is_linear = 2 * linear_weights > sum(self._weights.values()) or not kind.may_convolve

    def recipe(self, savings: Savings) -> Recipe:
        return recipe_of(self._job, savings, self._half, length_is_side=self._kind.length_is_side)

    def options(self) -> Iterator[Savings]:
        job = self._job
        choices = [*self._kind.own_savings(job, self._model), list(self._for_the_weights())]
        if job.batch > 1:
            choices.append([self._kind.splitting(job)])
        if job.length >= _LEAST_TO_SHORTEN or job.image_size:
            choices.append(["shorter", "shorter+shortest"])
        if job.trains:
            choices += self._for_training()
        return filter(self._works, search.combinations(*choices))

    def _for_the_weights(self) -> Iterator[str]:
        job, halving = self._job, self._kind.halving(self._job)
        if self._can_halve:
            yield halving
        if self._is_linear and not self._source.quantization:  # a quantized checkpoint takes no other quantization
            for bits in ON_LOADING:
                if job.packing is None or bits < job.packing.bits:
                    yield f"{halving}+{bits}-bit" if self._can_halve else f"{bits}-bit"

    def _for_training(self) -> Iterator[list[str]]:
        job = self._job
        if not job.checkpointing and can_checkpoint(self._kind, self._model):
            yield ["checkpointing"]
        if job.dtype == "float32" and not job.mixed:
            yield ["mixed-precision"]
        if job.parallel == "ddp" and "fsdp" in self._kind.parallel_forms and has_layers(self._model):
            yield ["fsdp"]
        if not job.lora:
            optimizers = {"adamw": ["fused", "adafactor"], "adamw_fused": ["adafactor"]}.get(job.optimizer, [])
            yield [*optimizers, "lora"] if self._is_linear and find_spec("peft") else optimizers

    def _works(self, savings: Savings) -> bool:
        recipe = self.recipe(savings)
        # Quantized weights cannot be trained, and the optimizer's steps in float16 underflow.
        must_freeze = recipe.packing or ("half" in savings and recipe.dtype == "float16")
        if (self._job.trains and must_freeze and not recipe.lora) or savings >= {"half", "mixed-precision"}:
            return False
        if recipe.parallel == "fsdp":
            return recipe.packing is None and recipe.optimizer in SHARDED_OPTIMIZERS
        return not (recipe.offload and recipe.packing != self._job.packing)

    def least_bytes(self, savings: Savings) -> int:
        recipe = self.recipe(savings)
        if recipe.offload:
            return 0
        size = self._weight_bytes(recipe)
        if self._job.trains and not recipe.lora:
            copies = {"adamw": 4, "adamw_fused": 3}.get(recipe.optimizer, 1)
            size += copies * self._trained_weights * ITEM_BYTES[recipe.dtype]
        return size if recipe.parallel == "ddp" else size // self._job.cards

    def _weight_bytes(self, recipe: Recipe) -> int:
        packed = self._packed[recipe.packing] if recipe.packing else {}
        return sum(packed.get(key, count * ITEM_BYTES[recipe.dtype]) for key, count in self._weights.items())

    def trace(self, savings: Savings, batch: int) -> TracedStep:
        if (savings, batch) in self._steps:
            return self._steps[savings, batch]
        recipe = self.recipe(savings)
        try:
            step = self._traces.at_worst(recipe, batch)
        except TraceError as error:
            self._failures[str(error)] = self._failures.get(str(error), savings) & savings
            raise
        floats = self.batch * self._kind.floats_in_sample(self._model, recipe.passes)
        if floats and "accumulation" in savings:  # a `Trainer` moves all the parts of a batch to the device at once
            step = replace(step, resident=[*step.resident, Block(floats * ITEM_BYTES[recipe.dtype], "other")])
        self._steps[savings, batch] = step
        return step

    def untraced(self) -> Iterator[str]:
        """A sentence for the savings that no trace has got through."""
        traced = {saving for savings, _ in self._steps for saving in savings}
        for reason, savings in self._failures.items():
            if suspects := savings - traced - search.SPLITS:
                title = self._title(suspects, self.batch)
                yield f"“{title}” could not be traced, so it is unknown whether that fits ({reason.rstrip('.')})."

    def describe(self, savings: Savings, part: int) -> Way:
        recipe = self.recipe(savings)
        script = Script(
            source=self._source,
            model=self._model,
            job=self._job,
            recipe=recipe,
            part=part,
            has_unused_weights=recipe.parallel == "ddp" and self._has_unused_weights(recipe, part),
        )
        return Way(
            kind="",
            title=self._title(savings, part),
            how=self._needs_of_ram(recipe),
            computed=recipe.is_computed,
            trainer_code=self._kind.trainer_code(script),
            torch_code=self._kind.torch_code(script),
        )

    def _has_unused_weights(self, recipe: Recipe, part: int) -> bool:
        model = self._traces.built(recipe.dtype, recipe.lora, as_loaded=True).model
        trained = self._traces.at_worst(recipe, part).trained
        return any(parameter.requires_grad and id(parameter) not in trained for parameter in model.parameters())

    def _needs_of_ram(self, recipe: Recipe) -> str:
        size = format_size(self._weight_bytes(recipe))
        if recipe.parallel == "fsdp":
            return f"Each process first loads {size} of weights into RAM."
        return f"It needs {size} of RAM for the weights." if recipe.offload else ""

    def _title(self, savings: Savings, part: int) -> str:
        recipe = self.recipe(savings)
        passes = recipe.passes
        halved = f"weights in {recipe.dtype}" if recipe.packing == self._job.packing else ""
        lengths = f"images of {passes.length} pixels" if self._kind.length_is_side else f"length {passes.length}"
        phrases = {
            "fused": "fused AdamW",
            "vae-slicing": "VAE slicing",
            "cached-loss": f"the cached loss, in parts of {part}",
            "accumulation": search.accumulated(self.batch, part),
            "smaller-batch": f"batches of {part}",
            "vae-tiling": "VAE tiling",
            "fsdp": "FSDP",
            "model-offload": "one model on the card at a time",
            "checkpointing": "activation checkpointing",
            "sequential-offload": "one layer on the card at a time",
            "mixed-precision": f"mixed precision in {passes.autocast}",
            "adafactor": "Adafactor",
            "pipeline-in-half": halved,
            "half": halved,
            "lora": f"LoRA of rank {recipe.lora}",
            "shorter": f"{lengths} and images of {passes.image_size} pixels" if passes.image_size else lengths,
        } | {f"{bits}-bit": f"{bits}-bit weights" for bits in ON_LOADING}
        return search.title_of(filter(None, map(phrases.get, in_order(savings))))
