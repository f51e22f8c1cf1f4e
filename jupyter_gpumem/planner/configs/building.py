"""Builds a model with no weights, on the `meta` device."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import transformers.modeling_utils  # noqa: F401  (some versions read the switch for kernels at import, and keep it)
from huggingface_hub import constants

from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.kind import ModelKind
from jupyter_gpumem.planner.tracing.interrupts import interrupts_deferred
from jupyter_gpumem.planner.tracing.stand_ins import random_state_kept


def build(source: Source, kind: ModelKind, job: Job, dtype: str, *, as_loaded: bool, lora: int) -> tuple[Any, Any]:
    """The model, and what to call: the part that is trained, in PEFT's wrapper if it has an adapter."""
    with interrupts_deferred(), random_state_kept(), _hub_closed(), torch.device("meta"):
        model = kind.build(source, getattr(torch, dtype), trains=job.trains, as_loaded=as_loaded)
        trained = kind.trained_part(model)
        if not lora:
            return model, trained
        return model, _with_adapter(trained, kind.adapter_settings(model, lora, job.lora_targets))


def _with_adapter(model: Any, settings: dict[str, Any]) -> Any:
    import peft

    # PEFT would import bitsandbytes, which starts CUDA. After that, a process that the user forks has no GPU.
    absent: dict[str, Any] = dict.fromkeys(("is_bnb_available", "is_bnb_4bit_available"), lambda: False)
    with (
        mock.patch.multiple(peft.tuners.lora.model, create=True, **absent),
        # Some versions raise beside an old torchao, as on Colab.
        mock.patch("peft.tuners.lora.torchao.is_torchao_available", lambda: False),
    ):
        return peft.get_peft_model(model, peft.LoraConfig(**settings))


@contextmanager
def _hub_closed() -> Iterator[None]:
    """Some models fetch a kernel or a backbone while they are built."""
    with ExitStack() as exits:
        exits.callback(setattr, constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE)
        if (before := os.environ.get("USE_HUB_KERNELS")) is None:
            exits.callback(os.environ.pop, "USE_HUB_KERNELS", None)
        else:
            exits.callback(os.environ.update, USE_HUB_KERNELS=before)
        constants.HF_HUB_OFFLINE, os.environ["USE_HUB_KERNELS"] = True, "NO"
        yield
