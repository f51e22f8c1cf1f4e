"""What is to be planned. It is checked before torch is imported, so that a slip gets its answer at once."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from jupyter_gpumem.planner.counts import COUNT, is_count
from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.sizing.cards import CardSpec, parse_memory
from jupyter_gpumem.sizing.packing import ON_LOADING, Packing

TASKS = ("train", "generate")
DTYPES = ("float32", "float16", "bfloat16")
HALF_DTYPES = DTYPES[1:]
OPTIMIZERS = {
    "adamw": "AdamW",
    "adamw_fused": "fused AdamW",
    "adamw_8bit": "8-bit AdamW",
    "adafactor": "Adafactor",
    "sgd": "SGD",
}
SHARDED_OPTIMIZERS = ("adamw", "adamw_fused", "sgd")  # the others do not take FSDP's shards
PARALLEL_FORMS = ("device_map", "ddp", "fsdp")
TRAINERS_NAMES = {"adamw": "adamw_torch", "adamw_fused": "adamw_torch_fused", "adamw_8bit": "adamw_bnb_8bit"}
_OUR_NAMES = {theirs: ours for ours, theirs in TRAINERS_NAMES.items()} | {"paged_adamw_8bit": "adamw_8bit"}
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_OLDEST_TRANSFORMERS = "5.15"


@dataclass(frozen=True, kw_only=True)
class Job:
    task: str
    classifies: bool  # whatever head the checkpoint was saved with
    batch: int
    length: int  # tokens, or the side of an image; 0 until the model's own is known
    image_size: int  # for a vision-language model that takes several; 0 otherwise, and until its own is known
    new_tokens: int
    card: CardSpec | None
    parallel: str  # how several cards share the work; empty for one, and until the model's usual way is known
    dtype: str  # of the weights; empty until the saved type is known
    packing: Packing | None  # of quantized weights
    mixed: str  # the type of autocast, or empty
    optimizer: str
    lora: int
    lora_targets: tuple[str, ...]  # empty for those that PEFT picks
    checkpointing: bool

    @property
    def trains(self) -> bool:
        return self.task == "train"

    @property
    def cards(self) -> int:
        return self.card.number if self.card else 1

    @property
    def uses_bfloat16(self) -> bool:
        return "bfloat16" in (self.dtype, self.mixed)


def read_job(
    *,
    task: Any = "train",
    classifier: Any = False,
    batch: Any = 1,
    length: Any = None,
    image_size: Any = None,
    new_tokens: Any = None,
    memory: Any = None,
    parallel: Any = None,
    dtype: Any = None,
    bits: Any = None,
    mixed: Any = None,
    optimizer: Any = "adamw",
    lora: Any = None,
    lora_targets: Any = None,
    checkpointing: Any = False,
) -> Job:
    try:
        card = None if memory is None else parse_memory(memory)
    except ValueError as error:
        raise PlanError(str(error)) from None
    if bits not in (None, *ON_LOADING):
        raise PlanError(f"bits must be 4 or 8, not {bits!r:.40}.")
    job = Job(
        task=_choice("task", task, TASKS),
        classifies=_flag("classifier", classifier),
        batch=_number("batch", batch),
        length=0 if length is None else _number("length", length),
        new_tokens=_number("new_tokens", new_tokens) if new_tokens else 0,
        image_size=0 if image_size is None else _number("image_size", image_size),
        card=card,
        parallel="" if parallel is None else _choice("parallel", parallel, PARALLEL_FORMS),
        dtype="" if dtype in (None, "auto") else _dtype("dtype", dtype, DTYPES),
        packing=ON_LOADING.get(bits),
        mixed=_dtype("mixed", mixed, HALF_DTYPES) if mixed else "",
        optimizer=_choice("optimizer", _OUR_NAMES.get(str(optimizer).lower(), optimizer), tuple(OPTIMIZERS)),
        lora=_number("lora, the adapter's rank,", lora) if lora else 0,
        lora_targets=_layers(lora_targets),
        checkpointing=_flag("checkpointing", checkpointing),
    )
    _check_together(job)
    _check_cards(job)
    needs = {"torch": True, "transformers": True, "peft": job.lora, "accelerate": job.cards > 1}
    if missing := [name for name, is_needed in needs.items() if is_needed and find_spec(name) is None]:
        raise PlanError(f'This plan needs {" and ".join(missing)}: pip install "jupyter-gpumem[plan]"')
    from packaging.version import Version  # which comes with transformers

    installed = version("transformers")
    if Version(installed) < Version(_OLDEST_TRANSFORMERS):
        raise PlanError(f"A plan needs transformers {_OLDEST_TRANSFORMERS} or later, and this is {installed}.")
    return job


def _check_together(job: Job) -> None:
    if job.trains and job.new_tokens:
        raise PlanError('new_tokens is for the task "generate", and this task is "train".')
    if not job.trains and (job.lora or job.checkpointing or job.mixed or job.optimizer != "adamw"):
        raise PlanError(
            'optimizer, lora, mixed and checkpointing are for the task "train", and this task is "generate".'
        )
    if job.lora_targets and not job.lora:
        raise PlanError("lora_targets needs the adapter's rank too, as in lora=16.")
    if job.trains and job.packing and not job.lora:
        raise PlanError('Quantized weights cannot be trained. Add an adapter with lora=16, or pass task="generate".')


def _check_cards(job: Job) -> None:
    if job.parallel and job.cards == 1:
        raise PlanError('parallel is for several cards. Give their number too, as in memory="2xT4".')
    if job.parallel in ("ddp", "fsdp") and not job.trains:
        raise PlanError(f'parallel="{job.parallel}" is for the task "train", and this task is "generate".')
    if job.parallel == "fsdp" and (job.packing or job.optimizer not in SHARDED_OPTIMIZERS):
        raise PlanError("FSDP can be planned only for weights that are not quantized, and for torch's AdamW or SGD.")


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False, None):
        raise PlanError(f"{name} must be True or False, not {value!r:.40}.")
    return bool(value)


def _dtype(name: str, value: Any, valid: tuple[str, ...]) -> str:
    text = str(value).lower().removeprefix("torch.")
    return _choice(name, _SHORT_DTYPES.get(text, text), valid)


def _layers(targets: Any) -> tuple[str, ...]:
    if targets is None:
        return ()
    if isinstance(targets, str):
        return tuple(targets.replace(",", " ").split())
    if not isinstance(targets, (list, tuple, set)) or not all(isinstance(target, str) for target in targets):
        raise PlanError(f'lora_targets must be "all-linear" or a list of the names of layers, not {targets!r:.40}.')
    return tuple(sorted(targets))


def _choice(name: str, value: Any, valid: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.strip().lower() not in valid:
        raise PlanError(f"{name} must be {', '.join(map(repr, valid[:-1]))} or {valid[-1]!r}, not {value!r:.40}.")
    return value.strip().lower()


def _number(name: str, value: Any) -> int:
    if not is_count(value):
        raise PlanError(f"{name} must be {COUNT}, not {value!r:.40}.")
    return operator.index(value)
