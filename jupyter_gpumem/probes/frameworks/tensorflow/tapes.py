"""Sizes what TensorFlow keeps where no walk can follow: a live GradientTape, and a forward pass without one.

The size is how much the memory that no variable or import explains has grown since the last snapshot that had neither.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from jupyter_gpumem.model.evidence import Snapshot, main_device, total
from jupyter_gpumem.model.facts.jobs import Call
from jupyter_gpumem.model.holdings import Holding, Part
from jupyter_gpumem.model.paths import TEMPORARIES
from jupyter_gpumem.model.report import RAM, Breakdown


class Tapes:
    """It sees snapshots only once TensorFlow is imported, so what the import takes never counts for a tape."""

    def __init__(self) -> None:
        self._levels: Counter[str] | None = None
        self._reached: Counter[str] = Counter()
        self._settled: dict[int, int] = {}  # by identity, the size of a tape that has outlived its cell
        self._input: tuple[int, ...] | None = None  # of this cell's latest forward pass

    def sized(self, snapshot: Snapshot) -> Snapshot:
        tapes = [at for at, holding in enumerate(snapshot.holdings) if holding.has_tape]
        forward = _keras_call(snapshot)
        shape = forward.inputs[0].shape if forward else self._input
        self._input = shape if snapshot.running else None
        levels, reached = Counter(snapshot.levels_without_imports), Counter(total(snapshot.parts))
        if snapshot.truncated:
            reached |= self._reached
        if not (tapes or forward) or (self._levels is None and snapshot.running):
            # Later growth is measured from here.
            self._levels, self._reached, self._settled = levels, reached, {}
            return snapshot
        if self._levels is None:
            return replace(snapshot, saved_bytes=None) if tapes else snapshot
        device = _device_of_weights(snapshot)
        size = ((levels + self._reached) - (self._levels + reached))[device]
        if not tapes:
            return _with_values_in_flight(snapshot, device, size)
        identity = snapshot.holdings[tapes[0]].identity
        size = min(size, self._settled.get(identity, size))
        if not snapshot.running:
            self._settled = {identity: size}
        return replace(_with_tape(snapshot, tapes, device, size), first_input=snapshot.first_input or shape)


def _keras_call(snapshot: Snapshot) -> Call | None:
    call = snapshot.facts.outermost if snapshot.facts else None
    return call if call and call.model.library == "keras" else None


def _device_of_weights(snapshot: Snapshot) -> str:
    return main_device({device: parts.parameters for device, parts in snapshot.breakdown.items() if device != RAM})


def _with_values_in_flight(snapshot: Snapshot, device: str, size: int) -> Snapshot:
    in_flight = Holding(TEMPORARIES, steps=(), kind="", identity=0, length=None, owned={device: size})
    part = Part(frozenset([len(snapshot.holdings)]), device, size, is_graph=False)
    return replace(snapshot, holdings=(*snapshot.holdings, in_flight), parts=(*snapshot.parts, part))


def _with_tape(snapshot: Snapshot, tapes: list[int], device: str, size: int) -> Snapshot:
    """Of several tapes, none can be told from the others, so the first is given all."""
    holdings, parts = list(snapshot.holdings), snapshot.breakdown.get(device, Breakdown())
    first = holdings[tapes[0]]
    owned = {**first.owned, device: first.owned.get(device, 0) + size}
    holdings[tapes[0]] = replace(first, owned=owned, owned_graph_bytes=size)
    return replace(
        snapshot,
        holdings=tuple(holdings),
        parts=(*snapshot.parts, Part(frozenset(tapes), device, size, is_graph=True)),
        saved_bytes=(snapshot.saved_bytes or 0) + size,
        breakdown={**snapshot.breakdown, device: replace(parts, activations=(parts.activations or 0) + size)},
    )
