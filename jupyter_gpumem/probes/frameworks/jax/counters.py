"""The counters of JAX's allocators. `jax.devices()` would start the runtime, so only one that has started is read."""

from __future__ import annotations

import sys
from typing import Any

from jupyter_gpumem.model.report import RAM, Usage
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.probes.counters.nvml import Nvml
from jupyter_gpumem.probes.counters.reading import Backend, Reading


def device_name(device: Any) -> str:
    return RAM if device.platform == "cpu" else f"jax:{device.id}"


def backends(nvml: Nvml) -> list[Backend]:
    return [JaxCounters()]


def _statistics() -> dict[str, dict[str, int]]:
    clients = list(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {}).values())
    devices = (device for client in clients if client.platform != "cpu" for device in client.local_devices())
    return {device_name(device): found for device in devices if (found := device.memory_stats())}


class JaxCounters(Backend):
    name = "JAX's counters"
    reserves_the_card = "JAX"

    def read(self) -> dict[str, Reading]:
        return {
            device: Reading(stats["bytes_in_use"], high_water=stats.get("peak_bytes_in_use"))
            for device, stats in _statistics().items()
        }

    def describe(self, device: str, reading: Reading, *, fresh: bool) -> Usage:
        remark = (
            f"{device}: arrays take {format_size(reading.level)}. `nvidia-smi` shows more, because JAX reserves most of"
            " the card when it starts, unless `XLA_PYTHON_CLIENT_PREALLOCATE` is `false`."
        )
        return Usage(limit=_statistics()[device].get("bytes_limit"), limit_source="device", remark=remark)

    def empty_cache(self) -> None:
        """JAX never gives reserved memory back."""
