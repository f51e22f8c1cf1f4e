"""The ways to lower a step's peak. Each is traced, not guessed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from jupyter_gpumem.model.estimate import Way
from jupyter_gpumem.model.quiet import warnings_ignored
from jupyter_gpumem.planner.batches import Batches, last_true
from jupyter_gpumem.planner.tracing.timeline import Step
from jupyter_gpumem.planner.tracing.tracer import Variant

_LENGTHS = ("length", "seq_len", "seq_length", "sequence_length", "max_length", "max_len", "block_size", "tokens")


def ways_out(batches: Batches, batch: int, fits: Callable[[Step], bool] | None) -> Iterator[Way]:
    tracer, sizes = batches.tracer, batches.sizes

    def way(kind: str, title: str, how: str, predict: Callable[[], Step]) -> Way:
        try:
            with _quiet():
                step = predict()
        except Exception as error:  # the user's step is sound, and only our change to it is not
            first_line = str(error).partition("\n")[0]
            return Way(kind, title, f"This step does not run that way ({type(error).__name__}: {first_line:.200})")
        return Way(kind, title, how, step.peak_bytes, fits(step) if fits else None)

    def varied(variant: Variant) -> Callable[[], Step]:
        return lambda: Batches(tracer, sizes, batches.name, variant).at(batch)

    if batch > 1 and tracer.optimizer is not None:
        part = _part(batches, batch, fits)
        times = -(-batch // part)
        share = f"* len(part) / {batch}" if batch % part else f"/ {times}"
        how = f"Call `(loss {share}).backward()` on each part, then `optimizer.step()` once."
        how += " Batch norm and in-batch negatives see only the part."
        title = f"Batch {part}, accumulated {times} times"
        yield way("accumulation", title, how, lambda: batches.near(part).accumulating())

    for name in _LENGTHS:
        if type(length := sizes.get(name)) is int and length > 1:
            shorter = Batches(tracer, {**sizes, name: length // 2}, batches.name)
            how = "Truncate, or pad only to the longest sample of each batch. Truncating changes what the model sees."
            yield way("shorter", f"Shorter sequences: {name}={length // 2}", how, partial(shorter.at, batch))
            break

    if any(weight.dtype is torch.float32 for weight in tracer.model.parameters()):
        kind = "cuda" if tracer.for_cuda else tracer.device.type
        low = torch.bfloat16 if kind == "cpu" else torch.float16
        how = f'Run the forward pass under `torch.autocast("{kind}", dtype={low})`'
        how += "" if kind == "cpu" else ", with a `torch.amp.GradScaler`"
        variant = partial(torch.autocast, kind, dtype=low)
        yield way("mixed-precision", "Mixed precision", how + ". Results change slightly.", varied(variant))

    if tracer.optimizer is not None and (found := _checkpointing(tracer.model)):
        how = found[0] + " The forward pass then runs twice."
        yield way("checkpointing", "Activation checkpointing", how, varied(found[1]))


def _part(batches: Batches, batch: int, fits: Callable[[Step], bool] | None) -> int:
    """The largest part of the batch that fits, an even share if one is near. Half, if no limit says otherwise."""
    most = -(-batch // 2)
    if fits:
        most = last_true(lambda part: fits(batches.near(part).accumulating()), most) or 1
    return next((part for part in range(most, most // 2, -1) if batch % part == 0), most)


def _checkpointing(model: torch.nn.Module) -> tuple[str, Variant] | None:
    """Both variants alter modules only inside a trace, which puts their attributes back."""
    for path, module in model.named_modules():
        if getattr(module, "supports_gradient_checkpointing", False):
            if any(getattr(part, "gradient_checkpointing", False) for part in module.modules()):
                return None
            # transformers is renaming the method.
            method = "activation_checkpointing_enable"
            method = method if hasattr(module, method) else "gradient_checkpointing_enable"
            name = f"model.{path}" if path else "model"
            return f"Call `{name}.{method}()`.", partial(_built_in, getattr(module, method))
    if not (stacks := dict(_stacks(model, "model"))):
        return None
    names = ", ".join(f"`{name}`" for name in stacks)
    how = f"Call each block of {names} as `torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)`."
    return how, partial(_each_block, [block for stack in stacks.values() for block in stack])


def _stacks(module: torch.nn.Module, path: str) -> Iterator[tuple[str, list[torch.nn.Module]]]:
    """The outermost lists of blocks. A block has layers of its own: checkpointing a lone layer saves nothing."""
    if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential)):
        blocks = [child for child in module if any(True for _ in child.children())]
        if len(blocks) > 1 and not any(isinstance(block, torch.nn.ModuleList) for block in blocks):
            yield path, blocks
            return
    for name, child in module.named_children():
        yield from _stacks(child, f"{path}[{name}]" if name.isdigit() else f"{path}.{name}")


@contextmanager
def _built_in(enable: Callable[[], object]) -> Iterator[None]:
    enable()
    yield


@contextmanager
def _each_block(blocks: list[torch.nn.Module]) -> Iterator[None]:
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    yield


@contextmanager
def _quiet() -> Iterator[None]:
    """Libraries warn about settings that the user has not chosen."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings_ignored():
            yield
    finally:
        logging.disable(level)
