"""`device_map="auto"`: each card has some of the layers, and a batch goes from one to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from jupyter_gpumem.planner.tracing.timeline import OUTSIDE, Block, TracedStep, enclosing
from jupyter_gpumem.planner.tracing.tracker import map_tensors

_QUANTIZED_SHARE = 0.9  # of a card, that transformers fills with weights which it quantizes on loading


def device_map_of(model: Any, packed: Mapping[int, int], cards: int, card_bytes: int) -> dict[str, int]:
    """By transformers' own rule. `packed` has the bytes of each quantized weight, by its id.

    What that would leave in RAM counts for the last card, which it then overfills.
    """
    from transformers.integrations import accelerate

    def element_bytes(model: Any, name: str, weight: Any) -> float:
        return float(packed[id(weight)] / weight.numel() if id(weight) in packed else weight.element_size())

    def adjusted(room: dict[int, int]) -> dict[int, float]:
        return {card: size * _QUANTIZED_SHARE for card, size in room.items()}

    quantizer: Any = SimpleNamespace(
        param_element_size=element_bytes, adjust_max_memory=adjusted, validate_environment=lambda **_: None
    )
    with mock.patch.object(accelerate, "get_max_memory", dict):  # which would start CUDA, to ask this machine's cards
        room = dict.fromkeys(range(cards), card_bytes)
        found = accelerate._get_device_map(model, "auto", room, quantizer if packed else None)
    return {path: card if isinstance(card, int) else cards - 1 for path, card in found.items()}


def copy_inputs(model: Any, device_map: Mapping[str, int], block_of: Callable[[torch.Tensor], Block | None]) -> None:
    """Inside a trace: each module copies the inputs that lie on another card, as accelerate's hooks have it do."""
    first = min(device_map.values())

    def copied(card: int, tensor: torch.Tensor) -> torch.Tensor:
        block = block_of(tensor)
        is_here = block is None or (_card_of(block, device_map) or first) == card
        return tensor if is_here else tensor.clone()

    def hook(card: int, module: Any, *arguments: Any) -> Any:
        return map_tensors(partial(copied, card), arguments)

    for path, module in model.named_modules():
        if path in device_map:
            module.register_forward_pre_hook(partial(hook, device_map[path]), with_kwargs=True)


def divided(step: TracedStep, device_map: Mapping[str, int]) -> list[TracedStep]:
    """The part of each card that has layers, without the optimizer."""
    resident: dict[int, list[Block]] = defaultdict(list)
    for block in step.resident:
        resident[_card_of(block, device_map) or 0].append(block)
    passes = _passes_by_card(step, device_map, first=min(resident))
    return [
        replace(step, resident=blocks, passes=passes[card], trained=step.trained & {block.tensor for block in blocks})
        for card, blocks in sorted(resident.items())
    ]


def _card_of(block: Block, device_map: Mapping[str, int]) -> int | None:
    path = enclosing(block.place, device_map)
    return device_map.get("" if path is None else path)


def _passes_by_card(step: TracedStep, device_map: Mapping[str, int], first: int) -> dict[int, list[Block]]:
    passes: dict[int, list[Block]] = defaultdict(list)
    card = first
    for block in step.passes:
        # A module with parts on several cards computes where the last of them has left its result.
        if (own := _card_of(block, device_map)) is not None:
            card = own
        elif block.place is OUTSIDE and block.phase != "backward":
            card = first
        is_cache = len(block.shape) == 4
        is_result = block.is_output and block.phase == "forward" and not is_cache
        if is_result and card != first:  # the model hands it back on the first card
            passes[first].append(replace(block, born=step.end_of_forward - 0.05))
            passes[card].append(replace(block, died=step.end_of_forward, is_output=False))
        else:
            passes[card].append(block)
    return passes
