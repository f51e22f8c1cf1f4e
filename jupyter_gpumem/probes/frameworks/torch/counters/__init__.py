"""The kinds of device whose counters torch has."""

from __future__ import annotations

from jupyter_gpumem.probes.counters.nvml import Nvml
from jupyter_gpumem.probes.counters.reading import Backend
from jupyter_gpumem.probes.frameworks.torch.counters.cuda import TorchCuda
from jupyter_gpumem.probes.frameworks.torch.counters.mps import TorchMps


def backends(nvml: Nvml) -> list[Backend]:
    return [TorchCuda(nvml), TorchCuda(nvml, "xpu"), TorchMps()]
