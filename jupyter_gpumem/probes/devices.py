"""RAM and every device, behind one reading."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from jupyter_gpumem.model.report import RAM, Usage
from jupyter_gpumem.probes.counters.limits import ram_limit
from jupyter_gpumem.probes.counters.nvml import Nvml
from jupyter_gpumem.probes.counters.ram import Ram
from jupyter_gpumem.probes.counters.reading import Reading
from jupyter_gpumem.probes.frameworks.tensorflow.counters import TensorFlowGpus
from jupyter_gpumem.probes.frameworks.torch.cuda import TorchCuda
from jupyter_gpumem.probes.frameworks.torch.mps import TorchMps


class Backend(Protocol):
    """The counters of one framework's devices. A backend imports no framework and starts no runtime."""

    name: str

    def read(self) -> dict[str, Reading]:
        """By device. Empty until the user's code has started the runtime. Called often, and from any thread."""

    def describe(self, device: str, reading: Reading, fresh: bool) -> Usage:
        """The limit and the other figures that do not come from readings over time."""

    def empty_cache(self) -> None: ...


class Devices:
    def __init__(self, on_problem: Callable[[str, Exception], None] = lambda what, error: None) -> None:
        self._ram = Ram()
        self._nvml = Nvml()
        self._backends: list[Backend] = [TorchCuda(self._nvml), TensorFlowGpus(self._nvml)]
        self._backends += [TorchCuda(self._nvml, "xpu"), TorchMps()]
        self._backend_of: dict[str, Backend] = {}
        self._on_problem = on_problem

    def read(self, exact: bool = True) -> dict[str, Reading]:
        readings = {}
        try:
            readings[RAM] = self._ram.read(exact)
        except OSError as error:  # no file descriptor left, for one
            self._on_problem("The RAM counters", error)
        for backend in self._backends:
            try:
                found = backend.read()
            except Exception as error:
                self._on_problem(backend.name, error)
                continue
            readings.update(found)
            self._backend_of.update(dict.fromkeys(found, backend))
        return readings

    def describe(self, device: str, reading: Reading, configured_limit: int | None, fresh: bool = False) -> Usage:
        try:
            if device != RAM:
                return self._backend_of[device].describe(device, reading, fresh)
            limit = ram_limit(configured_limit, reading.footprint)
            return Usage(limit=limit.bytes, limit_source=limit.source, rss=reading.footprint)
        except Exception as error:
            self._on_problem(f"The limit of {device}", error)
            return Usage(rss=reading.footprint) if device == RAM else Usage(reserved=reading.footprint)

    def empty_caches(self) -> None:
        """Hand back what the allocators keep in reserve. Only on the user's request."""
        for backend in self._backends:
            backend.empty_cache()
        self._ram.trim()

    def close(self) -> None:
        self._nvml.close()
