"""Classifiers of images. A sample is a square, and its length is the side."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

from jupyter_gpumem.planner.code.lines import random_floats
from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.recipe import PassSettings
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.kind import LARGEST_SIDE, unknown
from jupyter_gpumem.planner.kinds.pretrained import Pretrained


class Images(Pretrained):
    is_padded = False
    length_is_side = True
    length_unit = 32
    may_convolve = True

    def with_lengths(self, job: Job, model: Any) -> Job:
        return replace(job, length=job.length or trained_side(model.config))

    def most_length(self, job: Job, source: Source, model: Any) -> int:
        return LARGEST_SIDE

    def training_batch(self, model: Any, passes: PassSettings, batch: int, *, is_padded: bool) -> dict[str, Any]:
        images = unknown(model, batch, channels(model.config), passes.length, passes.length, dtype=model.dtype)
        return {"pixel_values": images, "labels": unknown(model, batch)}

    def forward_options(self, model: Any, passes: PassSettings) -> dict[str, Any]:
        can_interpolate = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        is_resized = passes.length != trained_side(model.config)
        return {"interpolate_pos_encoding": True} if can_interpolate and is_resized else {}

    def adapter_settings(self, model: Any, rank: int, targets: tuple[str, ...]) -> dict[str, Any]:
        return super().adapter_settings(model, rank, targets) | {"modules_to_save": ["classifier"]}

    def floats_in_sample(self, model: Any, passes: PassSettings) -> int:
        return channels(model.config) * passes.length**2

    def made_up_data(self, script: Script) -> list[str]:
        side = script.recipe.passes.length
        images = random_floats((script.samples, channels(script.model.config), side, side), script.recipe.dtype)
        return [
            f"# Made-up data. Put your own here, with images of {side} by {side} pixels.",
            f'dataset = [{{"pixel_values": image, "labels": 0}} for image in {images}]',
        ]


def channels(config: Any) -> int:
    return int(getattr(getattr(config, "vision_config", config), "num_channels", 3))


def trained_side(config: Any) -> int:
    side = getattr(getattr(config, "vision_config", config), "image_size", None) or 224
    return int(max(side) if isinstance(side, (list, tuple)) else side)


IMAGES = Images(loader="AutoModelForImageClassification", mapping="IMAGE_CLASSIFICATION", classifies=True)
