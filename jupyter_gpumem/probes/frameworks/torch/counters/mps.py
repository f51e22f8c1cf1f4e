"""The counters of torch's allocator on Apple's GPUs.

The first read starts Metal and the allocator, which then takes its watermarks from the environment for good. torch
cannot be asked whether that has happened, so nothing is read until a scan has met a tensor on the device.
"""

from __future__ import annotations

import math
import os
import sys
from contextlib import suppress
from typing import Any

import psutil

from jupyter_gpumem.model.report import Usage
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.probes.counters.reading import Backend, Reading
from jupyter_gpumem.probes.frameworks.torch.access import met_devices

_RATIO_SETTING = "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
_DEFAULT_RATIO = 1.7  # of Metal's recommended size; torch raises its out-of-memory error above that


def _started_mps() -> tuple[Any, str] | None:
    """The module, and the name that scans give its device."""
    mps = sys.modules.get("torch.mps")
    device = next((device for device in met_devices() if device.startswith("mps")), None) if mps else None
    return (mps, device) if mps and device and not mps._is_in_bad_fork() else None


def _peak() -> int | None:
    """Newer versions of torch count it. The older ones raise an error, or give no figure."""
    c = sys.modules["torch"]._C
    with suppress(AttributeError, RuntimeError, KeyError):
        if c._accelerator_getAccelerator().type == "mps" and c._accelerator_isAllocatorInitialized():
            return int(c._accelerator_getDeviceStats(0)["allocated_bytes"]["all"]["peak"]) or None
    return None


class TorchMps(Backend):
    name = "torch's MPS counters"

    def read(self) -> dict[str, Reading]:
        if (started := _started_mps()) is None:
            return {}
        mps, device = started
        return {device: Reading(mps.current_allocated_memory(), mps.driver_allocated_memory(), _peak())}

    def describe(self, device: str, reading: Reading, *, fresh: bool) -> Usage:
        ratio, source = _DEFAULT_RATIO, "device"
        with suppress(KeyError, ValueError):
            ratio, source = float(os.environ[_RATIO_SETTING]), _RATIO_SETTING
        allowed = ratio * sys.modules["torch.mps"].recommended_max_memory() if ratio > 0 else math.inf
        machine = psutil.virtual_memory().total
        rest = max(0, (reading.footprint or 0) - reading.level)
        return Usage(
            limit=round(min(allowed, machine)),
            limit_source=source if allowed < machine else "machine",
            reserved=reading.footprint,
            remark=f"{device}: tensors {format_size(reading.level)} + torch's cache and Metal's own buffers"
            f" {format_size(rest)}. On Apple silicon this is part of RAM, and counts there too.",
        )

    def empty_cache(self) -> None:
        if started := _started_mps():
            started[0].empty_cache()
