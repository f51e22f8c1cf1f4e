"""Sizes JAX's arrays. It neither waits for one nor copies one."""

from __future__ import annotations

import sys
from typing import Any

from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.probes.frameworks.jax.counters import device_name
from jupyter_gpumem.probes.scan.kinds import Form, Kind, LibraryType
from jupyter_gpumem.probes.scan.position import Position
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.scan.walk import Walk


class JaxReader(Reader):
    def types(self) -> list[LibraryType]:
        array = getattr(sys.modules.get("jax._src.array"), "ArrayImpl", None)
        return [LibraryType(array, Form.ARRAY, _array)] if array else []


def _array(walk: Walk, array: Any, kind: Kind, position: Position) -> None:
    if array.is_deleted():  # it was donated to a jitted function
        return
    position.tally.arrays += 1
    devices = array.sharding.addressable_devices
    size = array.on_device_size_in_bytes() // len(array.sharding.device_set)
    for device in devices:
        name = device_name(device)
        if size and name == RAM and len(devices) == 1 and array.is_ready():  # NumPy may have the same bytes
            walk.ledger.hold(position.tally, (array.unsafe_buffer_pointer(), size, RAM), position.role)
        else:
            walk.ledger.hold_scattered(position.tally, hash((id(array), device.id)), size, name, position.role)


READER = JaxReader
