"""The training of `model` on `dataset`, as a plain loop and as the arguments of a `Trainer`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from jupyter_gpumem.advisor.fixes.libraries.transformers import checkpointing_arguments, precision_keyword
from jupyter_gpumem.planner.checkpointing import switch_name
from jupyter_gpumem.planner.code.lines import backward_line, call, indented, keywords, literal, update_lines
from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.jobs.job import TRAINERS_NAMES

TO_THE_CARD = 'batch = {name: value.to("cuda") for name, value in batch.items()}'


def trainers_arguments(script: Script, arguments_class: str, batch: int, times: int) -> Iterator[str]:
    recipe, passes = script.recipe, script.recipe.passes
    settings: dict[str, Any] = {"per_device_train_batch_size": batch}
    if times > 1:
        settings["gradient_accumulation_steps"] = times
    if passes.checkpointing:
        settings |= checkpointing_arguments(switch_name(script.model))
    if passes.autocast:
        settings[precision_keyword(passes.autocast)] = True
    settings["optim"] = TRAINERS_NAMES.get(recipe.optimizer, recipe.optimizer)
    if recipe.lora:
        settings["learning_rate"] = 2e-4
    if script.is_launched:
        settings["ddp_find_unused_parameters"] = script.has_unused_weights
    yield f"arguments = {arguments_class}("
    yield from indented(f"{keyword}," for keyword in keywords(settings))
    yield '    save_strategy="no",  # take this out to keep what your own data trains'
    yield ")"
    if not script.is_launched:
        # It has no public switch, and CUDA_VISIBLE_DEVICES does nothing in a kernel that has started CUDA.
        yield "arguments._n_gpu = 1  # or with several GPUs, each would get a batch of this size"


def training_loop(script: Script, preparing: Sequence[str], loss: str, batch: int, times: int) -> Iterator[str]:
    """`preparing` are the lines that make a `batch` ready, and `loss` is the expression for its loss."""
    yield from _on_several_cards(script)
    yield from _optimizer(script)
    order = "sampler=torch.utils.data.DistributedSampler(dataset)" if script.is_launched else "shuffle=True"
    yield call("loader = torch.utils.data.DataLoader", "dataset", f"batch_size={batch}", order)
    yield "for number, batch in enumerate(loader, 1):" if times > 1 else "for batch in loader:"
    yield from indented([*preparing, *_step(script, loss, times)])


def _on_several_cards(script: Script) -> Iterator[str]:
    if script.recipe.parallel == "ddp":
        unused = ", find_unused_parameters=True" if script.has_unused_weights else ""
        yield f"model = torch.nn.parallel.DistributedDataParallel(model{unused})"
    elif script.recipe.parallel == "fsdp":
        yield "for layer in list(model.modules()):"
        yield f"    if type(layer).__name__ in {literal(sorted(script.model._no_split_modules))}:"
        yield "        fully_shard(layer)"
        yield "fully_shard(model)"


def _optimizer(script: Script) -> Iterator[str]:
    recipe = script.recipe
    arguments = ["trained"]
    if recipe.optimizer_class == "AdamW":
        arguments.append("lr=2e-4" if recipe.lora else "lr=5e-5")
    if recipe.optimizer == "adamw_fused":
        arguments.append("fused=True")
    is_8_bit = recipe.optimizer == "adamw_8bit"
    name = "bitsandbytes.optim.AdamW8bit" if is_8_bit else f"torch.optim.{recipe.optimizer_class}"
    yield "trained = [weight for weight in model.train().parameters() if weight.requires_grad]"
    yield call(f"optimizer = {name}", *arguments)
    if recipe.passes.autocast == "float16":
        yield "scaler = torch.amp.GradScaler()"


def _step(script: Script, loss: str, times: int) -> Iterator[str]:
    autocast, packing = script.recipe.passes.autocast, script.recipe.packing
    forward = f"loss = {loss} / {times}" if times > 1 else f"loss = {loss}"
    if autocast:
        yield f'with torch.autocast("cuda", dtype=torch.{autocast}):'
        yield from indented([forward])
    else:
        yield forward
    is_scaled = autocast == "float16"
    yield backward_line(is_scaled=is_scaled)
    if packing and packing.bits == 8:
        yield "del loss  # 8-bit layers keep their inputs for as long as it lives"
    update = [*update_lines(is_scaled=is_scaled), "optimizer.zero_grad()"]
    if times > 1:
        yield f"if number % {times} == 0:"
        yield from indented(update)
    else:
        yield from update
