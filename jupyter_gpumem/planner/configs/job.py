"""What is to be planned. It is checked before torch is imported, so that a slip gets its answer at once."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from jupyter_gpumem.sizing.cards import Card, parse_memory

TASKS = ("train", "generate")
DTYPES = ("float32", "float16", "bfloat16")
OPTIMIZERS = {"adamw": "AdamW", "adafactor": "Adafactor", "sgd": "SGD"}
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_MOST = 2**24


class PlanError(ValueError):
    """The job cannot be planned. The message names the cause."""


@dataclass(frozen=True)
class Job:
    task: str
    batch: int
    length: int  # tokens, or the side of an image; 0 until the model's own is known
    new_tokens: int
    card: Card | None
    dtype: str
    optimizer: str
    lora: int
    checkpointing: bool

    @property
    def trains(self) -> bool:
        return self.task == "train"


def read_job(
    task: Any = "train",
    batch: Any = 1,
    length: Any = None,
    new_tokens: Any = None,
    memory: Any = None,
    dtype: Any = "float32",
    optimizer: Any = "adamw",
    lora: Any = None,
    checkpointing: Any = False,
) -> Job:
    try:
        card = None if memory is None else parse_memory(memory)
    except ValueError as error:
        raise PlanError(str(error)) from None
    if checkpointing not in (True, False, None):
        raise PlanError(f"checkpointing must be True or False, not {checkpointing!r:.40}.")
    dtype = str(dtype).lower().removeprefix("torch.")
    job = Job(
        _choice("task", task, TASKS),
        _number("batch", batch),
        0 if length is None else _number("length", length),
        _number("new_tokens", new_tokens) if new_tokens else 0,
        card,
        _choice("dtype", _SHORT_DTYPES.get(dtype, dtype), DTYPES),
        _choice("optimizer", optimizer, tuple(OPTIMIZERS)),
        _number("lora, the adapter's rank,", lora) if lora else 0,
        bool(checkpointing),
    )
    if job.trains and job.new_tokens:
        raise PlanError('new_tokens is for the task "generate", and this task is "train".')
    if not job.trains and (job.lora or job.checkpointing or job.optimizer != "adamw"):
        raise PlanError('optimizer, lora and checkpointing are for the task "train", and this task is "generate".')
    if missing := [it for it in ("torch", "transformers", *["peft"] * bool(job.lora)) if find_spec(it) is None]:
        raise PlanError(f'This plan needs {" and ".join(missing)}: pip install "jupyter-gpumem[plan]"')
    return job


def _choice(name: str, value: Any, valid: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.strip().lower() not in valid:
        raise PlanError(f"{name} must be {', '.join(map(repr, valid[:-1]))} or {valid[-1]!r}, not {value!r:.40}.")
    return value.strip().lower()


def _number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= operator.index(value) <= _MOST:
        raise PlanError(f"{name} must be a whole number from 1 to {_MOST:,}, not {value!r:.40}.")
    return operator.index(value)
