"""The shapes of SciPy's sparse matrices. A walk sizes them through their arrays, and needs nothing from here."""

from __future__ import annotations

from dataclasses import replace

from jupyter_gpumem.model.facts.values import Array, Described
from jupyter_gpumem.probes.scan.reader import Describer, Reader


class ScipyReader(Reader):
    def describe(self, value: object, describer: Describer) -> Described | None:
        if not (describer.is_a(value, "scipy", "_spbase") or describer.is_a(value, "scipy", "spmatrix")):
            return None
        shape, data = describer.get(value, "_shape"), describer.describe(describer.get(value, "data"))
        if type(shape) is not tuple or not isinstance(data, Array):
            return None
        return replace(data, shape=tuple(map(int, shape)), library="scipy", is_sparse=True)


READER = ScipyReader
