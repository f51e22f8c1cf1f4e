"""The figures for quantized weights and optimizers. Their kernels cannot be traced, so they are computed.

Only bitsandbytes' figures have been compared with a run, on the simulated device. The scratch memory of AWQ's, GPTQ's
and FP8's kernels is a guess.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from jupyter_gpumem.planner.kinds.pretrained import kept_in_float32
from jupyter_gpumem.planner.tracing.timeline import OUTSIDE, Block, TracedStep
from jupyter_gpumem.sizing.packing import Packing

_LEAST_PACKED_STATE = 4096  # bitsandbytes keeps the state of a smaller tensor in float32
_LINEAR = (torch.nn.Linear, Conv1D)
_DOUBT = 0.03  # of the peak, added for what this leaves out


def quantized_sizes(model: Any, packing: Packing) -> dict[int, int]:
    """By the id of each weight that transformers quantizes: those of linear layers, except for the output's."""
    layers = [module for _, module in model.named_modules() if isinstance(module, _LINEAR)]
    wide_names = ("lora_", "classifier", "vae.", "safety_checker.", *packing.spared)
    named = [module for name, module in model.named_modules() if any(part in name for part in wide_names)]
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    spared = {*named, *(part.get_output_embeddings() for part in models), *chain(*map(kept_in_float32, models))}
    weights = [layer.weight for layer in layers if layer not in spared]
    if packing.has_experts:
        weights += [
            parameter for name, parameter in model.named_parameters() if ".experts." in name and parameter.ndim == 3
        ]
    return {id(weight): round(weight.numel() * packing.weight_bytes) for weight in weights}


def widened_layers(model: Any, sizes: Container[int]) -> tuple[Any, ...]:
    """The quantized layers, if autocast can hand them float32, as it does with the result of torch's own norms."""
    layers = list(model.modules())
    if not any(isinstance(layer, (torch.nn.LayerNorm, torch.nn.GroupNorm)) for layer in layers):
        return ()
    return tuple(layer for layer in layers if isinstance(layer, _LINEAR) and id(layer.weight) in sizes)


@contextmanager
def results_as_wide_as_inputs(layers: Iterable[Any]) -> Iterator[None]:
    """Under autocast a plain layer gives half precision. A quantized one gives the type of its input."""
    with ExitStack() as exits:
        for layer in layers:
            exits.enter_context(layer.register_forward_hook(lambda _, inputs, result: result.to(inputs[0].dtype)))
        yield


def with_8_bit_state(step: TracedStep, model: Any, *, spares_embeddings: bool) -> TracedStep:
    """Each of AdamW's two averages has a byte for each weight, and a float32 for each 256. It steps in place."""
    embeddings = {
        id(module.weight) for module in model.modules() if spares_embeddings and isinstance(module, torch.nn.Embedding)
    }
    places = {block.tensor: block.place for block in step.resident}
    state = []
    for weight in model.parameters():
        if id(weight) not in step.trained:
            continue
        is_wide = weight.numel() < _LEAST_PACKED_STATE or id(weight) in embeddings
        size = 4 * weight.numel() if is_wide else weight.numel() + weight.numel() // 64
        state += [Block(size, "optimizer", place=places.get(id(weight), OUTSIDE)) for _ in range(2)]
    return replace(step, state=state, update=())


def quantized(step: TracedStep, model: Any, sizes: Mapping[int, int], bits: int) -> TracedStep:
    """The step may be one card's, which has only some of the weights in `sizes`."""
    layers = [block for block in step.resident if block.tensor in sizes]
    places = {layer.place for layer in layers}
    products = [block for block in step.passes if block.place in places and block.operation in ("mm", "addmm")]
    # A layer's weight is unpacked for each product. With 8 bits its result comes as int32 first, and is then converted.
    unpacked = 2 * max((layer.size_bytes for layer in layers), default=0)
    result_copies = 3 if bits == 8 else 1
    scratch = unpacked + result_copies * max((block.size_bytes for block in products), default=0)
    if bits == 8 and step.trained:
        rows = max((block.shape[0] for block in products if block.phase == "forward"), default=0)
        scratch += rows * _input_widths(model, {layer.tensor for layer in layers}) * 4
    resident = [block.resized(sizes[block.tensor], ()) if block.tensor in sizes else block for block in step.resident]
    doubt = round(_DOUBT * replace(step, resident=resident).peak_bytes)
    return replace(step, resident=[*resident, Block(scratch + doubt, "other")])


def _input_widths(model: Any, quantized: Container[int]) -> int:
    """An 8-bit layer keeps its input, also under checkpointing. Layers side by side share one, maybe in float32."""
    widths = set()
    for name, layer in model.named_modules():
        if isinstance(layer, _LINEAR) and id(layer.weight) in quantized:
            parent = name.removesuffix(".base_layer").rpartition(".")[0]
            widths.add((parent, layer.weight.shape[0 if isinstance(layer, Conv1D) else 1]))
    return sum(width for _, width in widths)
