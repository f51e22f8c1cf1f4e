"""The figures for 8-bit and 4-bit weights. bitsandbytes cannot be traced, so they are computed from a 16-bit trace."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from jupyter_gpumem.planner.configs.building import kept_in_float32
from jupyter_gpumem.planner.tracing.timeline import Block, Step

# Bytes for each weight, with the scales: a float32 for each row, or for each block of 64.
_BYTES = {8: 1.005, 4: 0.5625}
_DOUBT = 0.03  # of the peak, added for what this leaves out


def quantized_sizes(model: Any, bits: int) -> dict[int, int]:
    """By the id of each weight that transformers quantizes: those of linear layers, except for the output's."""
    layers = [it for name, it in model.named_modules() if isinstance(it, (torch.nn.Linear, Conv1D))]
    adapters = [it for name, it in model.named_modules() if "lora_" in name or "classifier" in name]
    spared = {model.get_output_embeddings(), *adapters, *kept_in_float32(model)}
    return {id(it.weight): round(it.weight.numel() * _BYTES[bits]) for it in layers if it not in spared}


def quantized(step: Step, model: Any, bits: int) -> Step:
    sizes = quantized_sizes(model, bits)
    layers = [it for it in step.resident if it.tensor in sizes]
    places = {it.place for it in layers}
    products = [it for it in step.passes if it.place in places and it.operation in ("mm", "addmm")]
    # A layer's weight is unpacked for each product. With 8 bits its result comes as int32 first, and is then converted.
    unpacked = 2 * max((it.size_bytes for it in layers), default=0)
    scratch = unpacked + max((it.size_bytes for it in products), default=0) * (3 if bits == 8 else 1)
    if bits == 8 and step.trained:
        rows = max((it.shape[0] for it in products if it.phase == "forward"), default=0)
        scratch += rows * _input_widths(model, sizes) * 4
    resident = [replace(it, size_bytes=sizes.get(it.tensor, it.size_bytes)) for it in step.resident]
    doubt = round(_DOUBT * (step.peak_bytes - sum(it.size_bytes for it in layers) + sum(sizes.values())))
    return replace(step, resident=[*resident, Block(scratch + doubt, "other")])


def _input_widths(model: Any, quantized: Container[int]) -> int:
    """An 8-bit layer keeps its input, also under checkpointing. Layers side by side share one, maybe in float32."""
    widths = set()
    for name, layer in model.named_modules():
        if isinstance(layer, (torch.nn.Linear, Conv1D)) and id(layer.weight) in quantized:
            parent = name.removesuffix(".base_layer").rpartition(".")[0]
            widths.add((parent, layer.weight.shape[0 if isinstance(layer, Conv1D) else 1]))
    return sum(width for _, width in widths)
