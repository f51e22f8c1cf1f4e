"""The shapes of pandas' frames and series. A walk sizes them through their arrays, and needs nothing from here."""

from __future__ import annotations

from jupyter_gpumem.model.facts.values import Array, Described
from jupyter_gpumem.probes.scan.reader import Describer, Reader

_USUAL_ITEM_BYTES = 8


class PandasReader(Reader):
    def describe(self, value: object, describer: Describer) -> Described | None:
        manager = describer.get(value, "_mgr") if describer.is_a(value, "pandas", "NDFrame") else None
        if manager is None:
            return None
        # The manager is pandas' own object, also in a subclass of the user's. It lists the columns first.
        return Array(tuple(map(len, manager.axes))[::-1], "object", _USUAL_ITEM_BYTES, library="pandas")


READER = PandasReader
