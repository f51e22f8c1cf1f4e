"""Describes torch's tensors, models, optimizers and loaders."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from jupyter_gpumem.model.facts.values import Array, Described, Loader, Model, Optimizer, Weight
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.probes.frameworks.torch.access import Torch
from jupyter_gpumem.probes.frameworks.torch.layers import describe_layer
from jupyter_gpumem.probes.scan.kinds import Form, Kinds, table, variables_of
from jupyter_gpumem.probes.scan.reader import Describer

_WRAPPED = ("module", "_orig_mod")  # where DataParallel and torch.compile keep the user's model


def describe(value: Any, torch: Torch, describer: Describer) -> Described | None:
    kind = describer.kinds.of(value)
    if kind.base is torch.tensor_type:
        return torch.array(value)
    if kind.base is torch.module_type:
        return _model(value, torch, describer)
    if kind.base is torch.optimizer_type:
        wrapped = (describer.get(value, name) for name in ("optimizer", "_optimizer"))  # by accelerate or Lightning
        return _optimizer(next((inner for inner in wrapped if inner is not None), value), describer)
    if describer.is_a(value, "torch", "DataLoader"):
        batch = describer.get(value, "batch_size") or describer.get(value, "batch_sampler", "batch_size")
        dataset = describer.get(value, "dataset")
        return Loader(batch if type(batch) is int else None, describer.lengths(dataset), describer.length(dataset))
    if describer.is_a(value, "tqdm", "tqdm") and describer.is_a(
        inner := describer.get(value, "iterable"), "torch", "DataLoader"
    ):
        return describer.describe(inner)
    return None


def layers_of(module: object, kinds: Kinds, seen: set[int], path: str = "") -> Iterator[tuple[str, str, Any]]:
    """The path, class and attributes of each, in the order of their definition. That is mostly the order of calls."""
    kind = kinds.of(module)
    if kind.form is Form.MODEL and id(module) not in seen:
        seen.add(id(module))
        variables = variables_of(module, kind)
        yield path, kind.name, variables
        for name, inner in table(variables, "_modules").items():
            step = "" if name in _WRAPPED and not kind.is_users else f"[{name}]" if name.isdecimal() else f".{name}"
            yield from layers_of(inner, kinds, seen, path + step)


def _model(module: object, torch: Torch, describer: Describer) -> Model:
    kinds = describer.kinds
    weights: dict[int, tuple[Array, Weight]] = {}
    depth, sides, outputs, recurrent, spatial_axes = 0, 0, None, 0, 0
    layers = list(layers_of(module, kinds, set()))
    for path, kind, variables in layers:
        for name, weight in table(variables, "_parameters").items():
            if kinds.of(weight).form is not Form.TENSOR:
                continue
            array = torch.array(weight)
            weights.setdefault(id(weight), (array, Weight(path, kind, array.shape, array.bytes)))
            if name.endswith("weight") and len(array.shape) > 2:
                depth += 1
                spatial_axes = spatial_axes or (len(array.shape) - 2 if "kernel_size" in variables else 0)
            elif name.endswith("weight") and len(array.shape) == 2 and "num_embeddings" not in variables:
                depth += 1
                if name == "weight":
                    # transformers' Conv1D is a linear layer whose weight is transposed.
                    sides, outputs = sides + sum(array.shape), array.shape[1 if "nf" in variables else 0]
            elif name.startswith("weight_hh") and "num_layers" in variables:
                recurrent += array.shape[-1]
    on, dtypes = Counter[str](), Counter[str]()
    for array, _ in weights.values():
        on[array.device] += array.bytes
        dtypes[array.dtype] += array.bytes
    own = [attributes for _, _, attributes in layers]
    return Model(
        kinds.of(module).name,
        parameters=sum(math.prod(weight.shape) for weight, _ in weights.values()),
        bytes=on.total(),
        dtype=max(dtypes, key=dtypes.__getitem__, default="float32"),
        on={device: size for device, size in on.items() if device != "meta"},
        trainable_bytes=sum(weight.bytes for weight, _ in weights.values() if weight.has_graph),
        largest=max((layer_name for _, layer_name in weights.values()), key=lambda weight: weight.bytes, default=None),
        matrix_sides=sides,
        out_features=outputs,
        recurrent_width=recurrent,
        depth=depth,
        spatial_axes=spatial_axes,
        is_training=own[0].get("training") is True,
        is_time_first=any(attributes.get("batch_first") is False for attributes in own),
        is_checkpointed=any(
            attributes.get(name) is True
            for attributes in own
            for name in ("gradient_checkpointing", "activation_checkpointing")
        ),
        layer=describe_layer(module, torch, kinds) if describer.with_layers else None,
    )


def _optimizer(optimizer: object, describer: Describer) -> Optimizer | None:
    groups = describer.get(optimizer, "param_groups")
    if type(groups) is not list or not groups or type(first := groups[0]) is not dict:
        return None
    weights = [weight for group in groups if type(group) is dict for weight in group.get("params", ())]
    arrays = [weight for weight in map(describer.describe, weights) if isinstance(weight, Array) and weight.has_graph]
    is_default = "foreach" in first and first["foreach"] is None and first.get("fused") is not True
    return Optimizer(
        describer.kinds.of(optimizer).name,
        sum(array.bytes for array in arrays),
        has_momentum=type(momentum := first.get("momentum")) in (int, float) and momentum != 0,
        is_amsgrad=first.get("amsgrad") is True,
        is_foreach=first.get("foreach") is True or (is_default and any(array.device != RAM for array in arrays[:1])),
        is_fused=first.get("fused") is True,
        is_8_bit=type(bits := describer.get(optimizer, "args", "optim_bits")) is int and bits == 8,
    )
