"""All that is particular to one library, in a module or a folder with that library's import name.

A module defines `READER`, the class with which a scan reads the library's objects. A folder has that in `reader.py`,
and its devices' counters in `counters.py`. Both are found by being there, and neither imports the library.
"""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from jupyter_gpumem.probes.counters.nvml import Nvml
from jupyter_gpumem.probes.counters.reading import Backend
from jupyter_gpumem.probes.user_code import is_imported

if TYPE_CHECKING:  # `%load_ext` does without the scan
    from jupyter_gpumem.probes.scan.reader import Reader

_OLD_NAMES = {"lightning": "pytorch_lightning"}


def all_backends(nvml: Nvml) -> list[Backend]:
    counters = (import_module(f"{__name__}.{library.name}.counters") for library in _libraries() if library.ispkg)
    return [backend for module in counters for backend in module.backends(nvml)]


class Readers:
    """The readers of one recording. A reader may remember figures from one snapshot to the next."""

    def __init__(self) -> None:
        self._made: dict[str, Reader] = {}

    def loaded(self) -> list[Reader]:
        """One for each library that the user has imported."""
        libraries = [
            library
            for library in _libraries()
            if is_imported(library.name) or is_imported(_OLD_NAMES.get(library.name, ""))
        ]
        for library in libraries:
            if library.name not in self._made:
                name = f"{library.name}.reader" if library.ispkg else library.name
                module = import_module(f"{__name__}.{name}")
                self._made[library.name] = module.READER()
        return [self._made[library.name] for library in libraries]


@cache
def _libraries() -> tuple[pkgutil.ModuleInfo, ...]:
    return tuple(pkgutil.iter_modules(__path__))
