"""The counters of TensorFlow's allocators.

Every public call that lists or measures a device starts the runtime, which takes the whole card and fixes the
user's settings for good. So the eager context is read directly, and only once the user's code has started it.
"""

from __future__ import annotations

import ctypes
import os
import sys
import uuid
from functools import cache
from typing import Any

from jupyter_gpumem.model.report import Usage
from jupyter_gpumem.model.sizes import MIB, format_size
from jupyter_gpumem.probes.counters.nvml import Nvml
from jupyter_gpumem.probes.counters.reading import Backend, Reading


def _started_context() -> Any:
    context: Any = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    return context if getattr(context, "_initialized", False) and context._context_handle is not None else None


@cache
def _card_uuid(ordinal: int) -> str:
    """From the driver, which TensorFlow has loaded. NVML numbers the cards in another order."""
    try:
        driver, device, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
        failed = driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid(raw, device)
    except (OSError, AttributeError):
        return ""
    return "" if failed else str(uuid.UUID(bytes=raw.raw))


def backends(nvml: Nvml) -> list[Backend]:
    return [TensorFlowCounters(nvml)]


class TensorFlowCounters(Backend):
    name = "TensorFlow's counters"
    reserves_the_card = "TensorFlow"

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._has_pool = True
        self._pool_peak_bytes = 0  # our own, since the user may reset TensorFlow's

    def read(self) -> dict[str, Reading]:
        context = _started_context()
        readings = {}
        for index in range(context.num_gpus() if context else 0):
            info = context.get_memory_info(f"GPU:{index}")
            readings[f"gpu:{index}"] = Reading(info["current"], high_water=info["peak"])
        return readings

    def describe(self, device: str, reading: Reading, *, fresh: bool) -> Usage:
        context = _started_context()
        # One card can be split into several logical devices, each with a limit of its own.
        logical = [
            (ordinal, physical, part)
            for ordinal, physical in enumerate(context.list_physical_devices("GPU"))
            if physical in context.get_visible_devices("GPU")
            for part in context.get_logical_device_configuration(physical) or [None]
        ]
        ordinal, physical, part = logical[int(device.partition(":")[2])]
        card = self._nvml.card(_card_uuid(ordinal))
        capped = part is not None and part.memory_limit
        grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true" or context.get_memory_growth(physical)
        others = None if card.used is None or card.ours is None else max(0, card.used - card.ours)
        limit = None if card.total is None else card.total - (others or 0)
        remark = None
        if not capped and not grows and card.used is not None and card.used > 2 * reading.level:
            remark = (
                f"`nvidia-smi` shows {format_size(card.used)} in use because TensorFlow reserves nearly the whole card"
                f" when it starts. Tensors take {format_size(reading.level)} of that. To reserve only what is needed,"
                " call `tf.config.experimental.set_memory_growth(gpu, True)` before the first operation."
            )
        return Usage(
            limit=round(part.memory_limit * MIB) if capped else limit,
            limit_source="memory_limit" if capped else "device",
            device_used=card.used,
            device_total=card.total,
            other_processes=others,
            remark=remark,
        )

    def empty_cache(self) -> None:
        """TensorFlow never gives reserved memory back."""

    def cached_ram_bytes(self) -> int:
        """With oneDNN, TensorFlow takes large CPU tensors from a pool that never shrinks."""
        if not self._has_pool or (context := _started_context()) is None:
            return 0
        try:
            info = context.get_memory_info("CPU:0")
        except ValueError:  # without oneDNN, freed tensors go straight back to malloc
            self._has_pool = False
            return 0
        self._pool_peak_bytes = max(self._pool_peak_bytes, info["peak"])
        return max(0, self._pool_peak_bytes - int(info["current"]))
