"""RAM and every device, behind one reading."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jupyter_gpumem.model.report import RAM, Usage
from jupyter_gpumem.probes.counters.imports import Imports
from jupyter_gpumem.probes.counters.limits import ram_limit
from jupyter_gpumem.probes.counters.nvml import Nvml
from jupyter_gpumem.probes.counters.ram import Ram
from jupyter_gpumem.probes.counters.reading import Backend, Peak, Reading
from jupyter_gpumem.probes.frameworks import all_backends


class Devices:
    def __init__(self, on_problem: Callable[[str, Exception], None] = lambda what, error: None) -> None:
        self._ram = Ram()
        self._imports = Imports()
        self._nvml = Nvml()
        self._backends = all_backends(self._nvml)
        self._backend_of: dict[str, Backend] = {}
        self._on_problem = on_problem
        self._pooled_bytes = 0  # of RAM, in a framework's pool that never shrinks
        self._stuck: dict[str, int] = {}  # what each allocator kept when it was last asked to hand all back

    @property
    def exact_cost_s(self) -> float:
        return self._ram.exact_cost_s

    def read(self, *, exact: bool = True) -> dict[str, Reading]:
        readings: dict[str, Reading] = {}
        cached_bytes = 0
        for backend in self._backends:
            try:
                found = backend.read()
                cached_bytes += backend.cached_ram_bytes()
            except Exception as error:
                self._on_problem(backend.name, error)
                continue
            readings.update(found)
            self._backend_of.update(dict.fromkeys(found, backend))
        self._pooled_bytes = cached_bytes
        gpu_bytes = sum(reading.footprint or 0 for reading in readings.values())
        try:
            ram = self._ram.read(exact=exact, cached_bytes=cached_bytes, gpu_bytes=gpu_bytes)
        except OSError as error:  # no file descriptor left, for one
            self._on_problem("The RAM counters", error)
            return readings
        ram = ram._replace(imported=self._imports.bytes_so_far(ram.level), heap_counts=self._ram.heap_counts)
        return {RAM: ram, **readings}

    def describe(
        self, device: str, reading: Reading, configured_limit: int | None, children: int = 0, *, fresh: bool = False
    ) -> Usage:
        """`children` are the bytes of RAM that child processes use."""
        returnable = self._returnable(device, reading)
        ram = partial(
            Usage,
            rss=reading.footprint,
            children=children or None,
            droppable=reading.droppable or None,
            returnable=returnable,
        )
        try:
            if device == RAM:
                limit = ram_limit(configured_limit, (reading.footprint or 0) + children)
                return ram(limit=limit.bytes, limit_source=limit.source)
            backend = self._backend_of[device]
            others = (other.reserves_the_card for other in list(self._backend_of.values()) if other is not backend)
            usage = backend.describe(device, reading, fresh=fresh)
            return replace(usage, shared_with=next(filter(None, others), None), returnable=returnable)
        except Exception as error:
            self._on_problem(f"The limit of {device}", error)
            return ram() if device == RAM else Usage(reserved=reading.footprint)

    def processes(self, device: str | None = None) -> dict[int, int | None] | None:
        """The GPU memory of each process, on one device or on all NVIDIA cards."""
        if device is None:
            return self._nvml.processes()
        return self._backend_of[device].processes(device) if device in self._backend_of else None

    def follow_peaks(self) -> None:
        """Until `followed_peaks`. Only for a cell whose report was asked for: it costs time for each allocation."""
        for backend in self._backends:
            backend.follow_peaks()

    def followed_peaks(self) -> dict[str, Peak]:
        return {device: peak for backend in self._backends for device, peak in backend.followed_peaks().items()}

    def take_history(self) -> bytes | None:
        return next(filter(None, (backend.take_history() for backend in self._backends)), None)

    def empty_caches(self) -> None:
        """Hand back what the allocators keep in reserve. Only on the user's request."""
        for backend in self._backends:
            backend.empty_cache()
        self._ram.trim()
        self._stuck = {device: self._kept(device, reading) for device, reading in self.read().items()}

    def _returnable(self, device: str, reading: Reading) -> int | None:
        if reading.footprint is None or (device == RAM and not self._ram.can_trim):
            return None
        return max(0, self._kept(device, reading) - self._stuck.get(device, 0))

    def _kept(self, device: str, reading: Reading) -> int:
        pooled_bytes = self._pooled_bytes if device == RAM else 0
        return max(0, (reading.footprint or 0) - reading.level - pooled_bytes)

    def close(self) -> None:
        self.followed_peaks()
        self._nvml.close()
