"""`plan()`, `estimate()` and `largest_batch()`: the planner, which their first call imports."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jupyter_gpumem.shell.ipython_compat import running_shell

if TYPE_CHECKING:
    from jupyter_gpumem.planner.own_step import OwnStep
    from jupyter_gpumem.planner.result import Estimate


def plan(
    model: Any,
    *,
    task: str = "train",
    classifier: bool = False,
    batch: int = 1,
    length: int | None = None,
    image_size: int | None = None,
    new_tokens: int | None = None,
    memory: int | str | None = None,
    parallel: str | None = None,
    dtype: Any = None,
    bits: int | None = None,
    mixed: Any = None,
    optimizer: str = "adamw",
    lora: int | None = None,
    lora_targets: str | list[str] | None = None,
    checkpointing: bool = False,
) -> Estimate:
    """Whether a Hugging Face model fits on NVIDIA GPUs, and if not, the ways that do. It needs no weights and no GPU.

    model: a name on the Hugging Face hub, a folder with a config.json, or a config. Only the config is fetched.
    task: "train" or "generate".
    classifier: train a language model to classify texts, as `AutoModelForSequenceClassification` loads it.
    length: the tokens in a sample or a prompt, or the side of an image.
    image_size: the side of the image that a vision-language model gets beside its text.
    memory: a card such as "T4", several such as "2xT4", or a size such as "24GiB". By default, this machine's GPU.
    parallel: how several cards share the work: "device_map", "ddp" or "fsdp". With the last two, each has a batch.
    dtype: of the weights: "float32", "float16" or "bfloat16". By default, the type that they were saved in.
    bits: 4 or 8, to quantize the weights on loading.
    mixed: "float16" or "bfloat16", to train in mixed precision.
    optimizer: "adamw", "adamw_fused", "adamw_8bit", "adafactor" or "sgd", or `Trainer`'s name for one of them.
    lora: the rank of a LoRA adapter to train in place of the weights.
    lora_targets: "all-linear", or the names of the layers that get an adapter.
    """
    from jupyter_gpumem.planner.configs.start import start
    from jupyter_gpumem.shell.output.progress import on_screen

    return start(
        model,
        on_screen,
        task=task,
        classifier=classifier,
        batch=batch,
        length=length,
        image_size=image_size,
        new_tokens=new_tokens,
        memory=memory,
        parallel=parallel,
        dtype=dtype,
        bits=bits,
        mixed=mixed,
        optimizer=optimizer,
        lora=lora,
        lora_targets=lora_targets,
        checkpointing=checkpointing,
    )


def estimate(
    step: Callable[..., Any],
    *,
    model: Any,
    optimizer: Any = None,
    memory: int | str | None = None,
    target: str | None = None,
    measure: bool = False,
    **sizes: Any,
) -> Estimate:
    """The steady-state peak of zero_grad, forward, backward and the optimizer's step, weights included.

    `step(**sizes)` builds a batch and returns the loss. The model, the optimizer and the random state end as they
    began. The result shows as a table and a chart, and has the figure as `peak_bytes`.

    memory: the limit, such as "15GiB" or "T4". By default, that of the device which the model is on.
    target: "cuda" predicts for an NVIDIA GPU, even on a machine that has none.
    measure: extrapolate from real runs of 2 and 3 samples, for a step that needs its data.
    """
    from jupyter_gpumem.shell.output.progress import on_screen

    return _own_step(step, model, optimizer, memory, target, measure=measure).estimate(sizes, on_screen)


def largest_batch(
    step: Callable[..., Any],
    *,
    model: Any,
    optimizer: Any = None,
    memory: int | str | None = None,
    target: str | None = None,
    measure: bool = False,
    **sizes: Any,
) -> int:
    """The largest `batch` at which `step(batch=..., **sizes)` trains within `memory`, or 0 if none does.

    The arguments are those of `estimate`.
    """
    return _own_step(step, model, optimizer, memory, target, measure=measure).largest_batch(sizes)


def _own_step(
    step: Any, model: Any, optimizer: Any, memory: int | str | None, target: str | None, *, measure: bool
) -> OwnStep:
    if "torch" not in sys.modules:
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    from jupyter_gpumem.planner.own_step import OwnStep

    return OwnStep(step, model, optimizer, memory, target, measure=measure, ram_limit_bytes=_configured_ram_limit())


def _configured_ram_limit() -> int | None:
    """What `%config GpuMem.ram_limit` has set, if the extension is loaded."""
    if running_shell() is None:
        return None
    from jupyter_gpumem.shell import extension

    loaded = extension.current()
    return loaded.recorder.options.ram_limit if loaded else None
