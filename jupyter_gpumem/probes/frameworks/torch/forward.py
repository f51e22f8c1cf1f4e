"""The forward pass that is under way in a stack of frames: its model and its input."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jupyter_gpumem.model.evidence import Forward
from jupyter_gpumem.probes.frames import Stack, locals_of
from jupyter_gpumem.probes.frameworks.torch.access import Torch
from jupyter_gpumem.probes.frameworks.torch.descriptions import layers_of
from jupyter_gpumem.probes.scan.kinds import Form, Kinds, table, variables_of

_ENTRIES = ("_call_impl", "forward")


def forward_in(stack: Stack, torch: Torch, kinds: Kinds) -> Forward | None:
    """The outermost one whose module has weights."""
    with torch.no_overrides():
        for frame, _ in stack:
            if frame.f_code.co_name not in _ENTRIES:
                continue
            variables = locals_of(frame)
            model = variables.pop("self", None)
            first = next(_tensors(variables, kinds), None) if kinds.of(model).form is Form.MODEL else None
            if first is not None and (found := _describe(model, first, torch, kinds)):
                return found
    return None


def _tensors(value: Any, kinds: Kinds, depth: int = 0) -> Iterator[Any]:
    if kinds.of(value).form is Form.TENSOR:
        yield value
    elif depth < 3 and type(value) in (dict, list, tuple):
        for inner in list(value.values() if type(value) is dict else value)[:32]:
            yield from _tensors(inner, kinds, depth + 1)


def _describe(model: object, first: Any, torch: Torch, kinds: Kinds) -> Forward | None:
    weights: dict[int, tuple[int, str, bool]] = {}
    widths = []
    for _, _, variables in layers_of(model, kinds, set()):
        for name, weight in table(variables, "_parameters").items():
            if kinds.of(weight).form is not Form.TENSOR:
                continue
            weights.update({at: (size, on, torch.requires_grad(weight)) for at, size, on in torch.storages(weight)})
            shape = torch.shape(weight)
            if name.endswith("weight") and len(shape) >= 2 and "num_embeddings" not in variables:
                # transformers' Conv1D is a linear layer whose weight is transposed.
                widths.append(0 if len(shape) > 2 else shape[1 if "nf" in variables else 0])
    shape = tuple(torch.shape(first))
    if not weights or not shape:
        return None
    device = max(weights.values())[1]
    return Forward(
        model=kinds.of(model).name,
        input_shape=shape,
        device=device,
        weight_bytes=sum(size for size, on, _ in weights.values() if on == device),
        trainable_bytes=sum(size for size, on, trainable in weights.values() if on == device and trainable),
        training=variables_of(model, kinds.of(model)).get("training") is True,
        widths=tuple(widths),
        batch_axis=int(len(shape) > 2 and variables_of(model, kinds.of(model)).get("batch_first") is False),
        takes_ids=not torch.is_floating(first),
    )
