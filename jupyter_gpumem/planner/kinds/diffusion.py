"""The pipelines of diffusers that draw an image from a text. A sample is one square image, and its length the side."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import tokenizers
import torch
import transformers

from jupyter_gpumem.planner.code.lines import call, literal, paragraphs, random_floats
from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.code.training import training_loop
from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.pipeline import PipelineConfig
from jupyter_gpumem.planner.jobs.recipe import PassSettings, Recipe
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.diffusion_losses import LOSSES
from jupyter_gpumem.planner.kinds.kind import LARGEST_SIDE, Built, ModelKind, precision, unknown
from jupyter_gpumem.planner.kinds.pretrained import from_config
from jupyter_gpumem.planner.tracing.timeline import Block, TracedStep

_ATTENTION = ("to_k", "to_q", "to_v", "to_out.0")  # the layers that diffusers' own examples adapt
_PROMPT_TOKENS = 512  # for a text encoder that has no positions
_PROMPT = "a " * _PROMPT_TOKENS
_STEPS = 2  # of denoising. Each further one is as the second.
_NOT_QUANTIZED = ("vae", "safety_checker")
_SWITCHES = {"vae-slicing": "enable_slicing", "vae-tiling": "enable_tiling"}
_OFFLOADS = {"model-offload": "enable_model_cpu_offload", "sequential-offload": "enable_sequential_cpu_offload"}


class Diffusion(ModelKind):
    is_padded = False
    length_is_side = True
    length_unit = 64
    loops_over_samples = True

    def name(self, source: Source, model: Any) -> str:
        return str(source.config.kind.__name__)

    def build(self, source: Source, dtype: torch.dtype, *, trains: bool, as_loaded: bool) -> Any:
        model = torch.nn.ModuleDict()
        for name, (kind, config) in source.config.models.items():
            if isinstance(config, transformers.PretrainedConfig):
                model[name] = from_config(kind, config, dtype, as_loaded=True)
            else:  # in training, a VAE in half precision can give NaN
                model[name] = kind.from_config(config).to(torch.float32 if trains and name == "vae" else dtype)
            model[name].eval().requires_grad_(trains and name in ("unet", "transformer"))
        return model

    def trained_part(self, model: Any) -> Any:
        return model[_denoiser(model)]

    def adapter_settings(self, model: Any, rank: int, targets: tuple[str, ...]) -> dict[str, Any]:
        return {
            "r": rank,
            "target_modules": "all-linear" if targets == ("all-linear",) else list(targets or _ATTENTION),
        }

    def completed(self, job: Job, source: Source, model: Any) -> Job:
        name, arguments = self.name(source, model), inspect.signature(source.config.kind.__call__).parameters
        if not {"prompt", "height", "width"} <= arguments.keys() or {"num_frames", "mask_image"} & arguments.keys():
            raise PlanError(f"{name} does not draw an image from a text alone, so it cannot be planned.")
        if job.trains and name not in LOSSES:
            raise PlanError(f'Only the task "generate" can be planned for {name}. Training needs {", ".join(LOSSES)}.')
        if job.new_tokens:
            raise PlanError(f"{name} generates images, and no text. Leave `new_tokens` out.")
        pipe = _pipeline(source.config, model)
        latent_side = getattr(pipe, "default_sample_size", None) or self.trained_part(model).config.sample_size
        return replace(job, length=job.length or latent_side * pipe.vae_scale_factor)

    def most_length(self, job: Job, source: Source, model: Any) -> int:
        return LARGEST_SIDE

    def assumptions(self, job: Job, model: Any) -> Iterator[str]:
        if job.trains:
            yield f"that only the {_denoiser(model)} is trained, beside the text encoders and a VAE in float32"
        else:
            yield "the pipeline's default guidance"

    def own_savings(self, job: Job, model: Any) -> list[list[str]]:
        if job.trains:
            return []
        switches = [name for name, method in _SWITCHES.items() if hasattr(getattr(model, "vae", None), method)]
        # bitsandbytes moves its 4-bit layers only with their model, and its 8-bit ones not at all.
        offloads = {0: list(_OFFLOADS), 4: ["model-offload"], 8: []}[job.packing.bits if job.packing else 0]
        choices = [[name] for name in switches if name != "vae-slicing" or job.batch > 1]
        return [*choices, offloads]

    def halving(self, job: Job) -> str:
        return "half" if job.trains else "pipeline-in-half"

    def run(self, built: Built, passes: PassSettings, batch: int, *, is_padded: bool) -> Any:
        model, side = built.model, passes.length
        pipe = _pipeline(built.source.config, model)
        for name in passes.switches:
            getattr(pipe.vae, _SWITCHES[name])()
        if not passes.trains:
            for part in model.values():
                part._apply = partial(_cast, part)
            return pipe([_PROMPT] * batch, height=side, width=side, num_inference_steps=_STEPS, output_type="pt")
        if passes.checkpointing:
            self.trained_part(model).enable_gradient_checkpointing()
        images = unknown(model, batch, model.vae.config.in_channels, side, side, dtype=torch.float32)
        built.tracer.inputs = images
        loss: Any = LOSSES[self.name(built.source, model)][-1]
        with precision(passes):
            return loss(pipe, built.called.train(), images, [_PROMPT] * batch)

    def offloaded(self, step: TracedStep, model: Any, recipe: Recipe) -> TracedStep:
        if recipe.offload == "sequential-offload":
            sizes = {block.tensor: block.size_bytes for block in step.resident}
            layers = (
                sum(sizes.get(id(parameter), 0) for parameter in layer.parameters(recurse=False))
                for layer in model.modules()
            )
            return replace(step, resident=[Block(max(layers), "parameters")])
        return _one_model_at_a_time(step)

    def torch_code(self, script: Script) -> str:
        work = self._training(script) if script.job.trains else [_drawing(script)]
        return paragraphs(script.opening("diffusers"), *work)

    def _training(self, script: Script) -> list[list[str]]:
        recipe, side = script.recipe, script.recipe.passes.length
        functions: tuple[Any, ...] = LOSSES[self.name(script.source, script.model)]
        setup = [*_loading(script), 'pipe.to("cuda").vae.float()  # in half precision it can give NaN']
        setup.append(f"model = pipe.{_denoiser(script.model)}")
        if recipe.passes.checkpointing:
            setup.append("model.enable_gradient_checkpointing()")
        if recipe.lora:
            setup += script.adapter(self.adapter_settings(script.model, recipe.lora, script.job.lora_targets))
            setup.append("model = peft.get_peft_model(model, adapter)")
        images = random_floats((script.samples, script.model.vae.config.in_channels, side, side), "float32")
        data = [
            f"# Made-up data. Put your own here, with images of {side} by {side} pixels and values from -1 to 1.",
            f'dataset = [(image, "a photo") for image in {images}]',
        ]
        loss = f'{functions[-1].__name__}(pipe, model, images.to("cuda"), list(prompts))'
        return [
            ["from diffusers import DiffusionPipeline", "from torch import Tensor, nn"],
            *([inspect.getsource(function).rstrip()] for function in functions),
            setup,
            data,
            list(training_loop(script, ["images, prompts = batch"], loss, script.part, script.times)),
        ]


def _denoiser(model: Any) -> str:
    return "unet" if "unet" in model else "transformer"


def _pipeline(config: PipelineConfig, model: Any) -> Any:
    """Without the safety checker, which reads the pixels. Its weights count, and its pass is small."""
    arguments = inspect.signature(config.kind.__init__).parameters
    parts: dict[str, Any] = {
        name: None for name, argument in list(arguments.items())[1:] if argument.default is argument.empty
    }
    parts |= {name: value for name, value in config.settings.items() if name in arguments}
    parts |= {name: part for name, part in model.items() if name != "safety_checker"}
    parts |= {name: kind.from_config(settings) for name, (kind, settings) in config.schedulers.items()}
    for name in config.tokenizers:
        encoder = getattr(model, name.replace("tokenizer", "text_encoder"), None)
        parts[name] = _tokenizer(getattr(getattr(encoder, "config", None), "max_position_embeddings", _PROMPT_TOKENS))
    pipe = config.kind(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _tokenizer(most_tokens: int) -> Any:
    """One that knows no word, so that no vocabulary has to be fetched."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=most_tokens)


def _cast(model: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """SDXL widens its VAE before it decodes. `to` would swap each weight in place, which a fake one refuses."""
    for layer in model.modules():
        layer._parameters.update({name: convert(weight) for name, weight in layer.named_parameters(recurse=False)})
    return model


def _one_model_at_a_time(step: TracedStep) -> TracedStep:
    """Each model comes to the card with its first operation, and leaves when the next one comes."""
    arrivals: dict[str, float] = {}
    for block in step.passes:
        if name := block.place.path.partition(".")[0]:
            arrivals.setdefault(name, block.born - 0.2)
    moments = [*arrivals.values(), max(block.born for block in step.passes) + 1]
    departures = dict(zip(arrivals, moments[1:], strict=True))
    weights, others = [], []
    for block in step.resident:
        name = block.place.path.partition(".")[0]
        if name in arrivals:
            weights.append(replace(block, phase="forward", born=arrivals[name], died=departures[name] - 0.1))
        elif not name:
            others.append(block)
    return replace(step, resident=others, passes=[*weights, *step.passes])


def _loading(script: Script) -> Iterator[str]:
    arguments = [script.name, f"torch_dtype=torch.{script.recipe.dtype}"]
    if (packing := script.recipe.packing) and (options := script.bitsandbytes_options):
        settings = ", ".join(f'"{name}": {value}' for name, value in options)
        yield call(
            "quantization = diffusers.PipelineQuantizationConfig",
            f'quant_backend="bitsandbytes_{packing.bits}bit"',
            f"quant_kwargs={{{settings}}}",
            f"components_to_quantize={literal([name for name in script.model if name not in _NOT_QUANTIZED])}",
        )
        arguments.append("quantization_config=quantization")
    yield from script.asking_for_a_name()
    yield call("pipe = diffusers.DiffusionPipeline.from_pretrained", *arguments)


def _drawing(script: Script) -> list[str]:
    recipe, side, part = script.recipe, script.recipe.passes.length, script.part
    return [
        *_loading(script),
        f"pipe.{_OFFLOADS[recipe.offload]}()" if recipe.offload else 'pipe.to("cuda")',
        *(f"pipe.vae.{_SWITCHES[name]}()" for name in sorted(recipe.passes.switches)),
        "",
        f'prompts = ["a photo"] * {script.job.batch}  # put your own here',
        "images = []",
        f"for start in range(0, len(prompts), {part}):",
        f"    images += pipe(prompts[start : start + {part}], height={side}, width={side}).images",
    ]
