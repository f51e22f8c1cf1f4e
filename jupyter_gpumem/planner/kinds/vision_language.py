"""Models that answer about an image. A sample is one square image and a text, and its length is that of the text."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from jupyter_gpumem.planner.code.lines import indented, random_floats
from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.recipe import PassSettings
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.images import channels, trained_side
from jupyter_gpumem.planner.kinds.kind import Built, unknown
from jupyter_gpumem.planner.kinds.pretrained import Pretrained, longest_text
from jupyter_gpumem.planner.tracing.timeline import TracedStep

_USUAL_LENGTH, _USUAL_NEW_TOKENS = 256, 256
_USUAL_SIDE = 896  # for a model that takes an image at its own size
_USUAL_TILES = 4  # along a side. The processors of Idefics 3 and SmolVLM scale each image to that.
_WORD = 10  # any token that is not the image's


class _Image(NamedTuple):
    """As the model's processor gives it."""

    shape: tuple[int, ...]  # of one sample's pixels
    tokens: int  # that stand for it in the text
    grid: tuple[int, ...] = ()  # of its patches, for a model that takes those of all samples in one list


class VisionLanguage(Pretrained):
    loops_over_samples = True

    def takes(self, config: Any) -> bool:
        return hasattr(config, "vision_config") and _image_token(config) is not None

    def with_lengths(self, job: Job, model: Any) -> Job:
        name, side = type(model).__name__, _usual_side(model)
        if job.image_size and not side:
            raise PlanError(f"{name} scales each image to {trained_side(model.config)} pixels. Leave `image_size` out.")
        new_tokens = 0 if job.trains else job.new_tokens or _USUAL_NEW_TOKENS
        job = replace(job, length=job.length or _USUAL_LENGTH, new_tokens=new_tokens, image_size=job.image_size or side)
        for_image, for_text = _image(model, job.image_size).tokens, job.length + new_tokens
        if for_image + for_text > (most := longest_text(model)):
            raise PlanError(
                f"{name} has {most:,} positions, and {for_image:,} tokens of image with {for_text:,} of text need more."
            )
        return job

    def most_length(self, job: Job, source: Source, model: Any) -> int:
        return longest_text(model) - job.new_tokens - _image(model, job.image_size).tokens

    def assumptions(self, job: Job, model: Any) -> Iterator[str]:
        yield f"one image in each sample, which adds {_image(model, job.image_size).tokens:,} tokens to its length"
        yield from super().assumptions(job, model)

    def floats_in_sample(self, model: Any, passes: PassSettings) -> int:
        return math.prod(_image(model, passes.image_size).shape)

    def traced(self, built: Built, passes: PassSettings, batch: int, *, is_padded: bool) -> TracedStep:
        with _NoBlankImages():
            return super().traced(built, passes, batch, is_padded=is_padded)

    def training_batch(self, model: Any, passes: PassSettings, batch: int, *, is_padded: bool) -> dict[str, Any]:
        inputs = _inputs(model, passes, batch, passes.length, is_padded=is_padded)
        return inputs | {"labels": inputs["input_ids"]}

    def prompts(self, model: Any, passes: PassSettings, batch: int, skipped: int) -> dict[str, Any]:
        return _inputs(model, passes, batch, passes.length + skipped, is_padded=True)

    def made_up_data(self, script: Script) -> list[str]:
        model, passes = script.model, script.recipe.passes
        image, token = _image(model, passes.image_size), _image_token(model.config)
        sample = {"input_ids": "row", "attention_mask": "torch.ones_like(row)"}
        sample["pixel_values"] = random_floats(image.shape, script.recipe.dtype)
        if image.grid:
            sample["image_grid_thw"] = f"torch.tensor({list(image.grid)})"
        if marks := _name_of_marks(model):
            sample[marks] = f"(row == {token}).long()"
        if passes.trains:
            sample["labels"] = f"row.masked_fill(row == {token}, -100)"
        return [
            f"# Made-up data. Put your processor's here, with one image and at most {passes.length} tokens of text.",
            f"row = torch.tensor([{token}] * {image.tokens} + [{_WORD}] * {passes.length})",
            "sample = {",
            *indented(f'"{name}": {value},' for name, value in sample.items()),
            "}",
            f"dataset = [sample] * {script.samples}",
        ]

    def regrouping(self, model: Any) -> list[str]:
        return ['batch["pixel_values"] = batch["pixel_values"].flatten(0, 1)'] if _takes_patches(model) else []


def _inputs(model: Any, passes: PassSettings, batch: int, length: int, *, is_padded: bool) -> dict[str, Any]:
    """The tokens have values, since the model looks for the image's among them."""
    image, token = _image(model, passes.image_size), _image_token(model.config)
    tokens = torch.tensor([token] * image.tokens + [_WORD] * length).repeat(batch, 1)
    mask = torch.ones_like(tokens)
    if is_padded:
        mask[0, -1] = 0
    pixels = unknown(model, batch, *image.shape, dtype=model.dtype)
    inputs = {"input_ids": tokens, "attention_mask": mask, "pixel_values": pixels}
    if image.grid:
        inputs |= {"pixel_values": pixels.flatten(0, 1), "image_grid_thw": torch.tensor([image.grid] * batch)}
    if marks := _name_of_marks(model):
        inputs[marks] = tokens.eq(token).long()
    return inputs


def _image_token(config: Any) -> Any:
    return getattr(config, "image_token_id", getattr(config, "image_token_index", None))


def _name_of_marks(model: Any) -> str | None:
    """Of the input that tells the image's tokens from the text's."""
    arguments = inspect.signature(model.forward).parameters
    return next((name for name in ("mm_token_type_ids", "token_type_ids") if name in arguments), None)


def _takes_patches(model: Any) -> bool:
    return "image_grid_thw" in inspect.signature(model.forward).parameters


def _takes_tiles(model: Any) -> bool:
    return hasattr(model.config, "scale_factor")


def _usual_side(model: Any) -> int:
    """0 for a model that takes one size only."""
    if _takes_patches(model):
        return _USUAL_SIDE
    return _USUAL_TILES * trained_side(model.config) if _takes_tiles(model) else 0


def _image(model: Any, side: int) -> _Image:
    """The model itself refuses a number of tokens that does not match its image."""
    config, vision = model.config, model.config.vision_config
    if _takes_patches(model):
        merged = max(1, round(side / vision.patch_size / vision.spatial_merge_size))
        patches = merged * vision.spatial_merge_size
        values = channels(config) * vision.temporal_patch_size * vision.patch_size**2
        return _Image((patches**2, values), merged**2, grid=(1, patches, patches))
    own_side = trained_side(config)
    square = (channels(config), own_side, own_side)
    if _takes_tiles(model):
        # The last tile is the whole image, scaled down.
        tiles = math.ceil(side / own_side) ** 2 + 1 if side > own_side else 1
        return _Image((tiles, *square), tiles * (own_side // vision.patch_size // config.scale_factor) ** 2)
    counts = (getattr(config, name, None) for name in ("mm_tokens_per_image", "image_seq_length", "num_query_tokens"))
    return _Image(square, next(filter(None, counts), None) or (own_side // vision.patch_size) ** 2)


class _NoBlankImages(TorchFunctionMode):
    """Idefics 3 and its kin drop the tiles that are all zeros, which only pad a batch. Here no pixel is zero."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_comparison = func in (torch.Tensor.eq, torch.Tensor.__eq__) and type(args[1]) is float and args[1] == 0
        if is_comparison and isinstance(args[0], FakeTensor) and args[0].ndim == 4:
            return torch.zeros(len(args[0]), 1, 1, 1, dtype=torch.bool)
        return func(*args, **(kwargs or {}))


VISION_LANGUAGE = VisionLanguage(loader="AutoModelForImageTextToText", mapping="IMAGE_TEXT_TO_TEXT", generates=True)
