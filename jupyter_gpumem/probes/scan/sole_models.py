"""The models that only IPython keeps: in its output cache, or in the last error's frames."""

from __future__ import annotations

from collections import defaultdict

from jupyter_gpumem.model.holdings import SoleModel
from jupyter_gpumem.model.paths import path_text
from jupyter_gpumem.probes.scan.ledger import Ledger, ModelState


def sole_models(ledger: Ledger, truncated: bool) -> list[tuple[SoleModel, object]]:
    """Each with the model itself. One whose weights are all part of another, or of the user's own, is none."""
    pinned = [it for it in ledger.met_models if it.root.is_pin]
    weights: defaultdict[ModelState, set[int]] = defaultdict(set)
    for address, states in ledger.models.items() if pinned else ():
        for state in states:
            weights[state].add(address)
    own = [it for it in ledger.met_models if not it.root.is_pin]
    seen, taken = {id(it.model) for it in own}, {address for it in own for address in weights[it]}
    found = []
    for state in sorted(pinned, key=lambda it: (-len(weights[it]), it.steps is None)):
        new = weights[state] - taken
        if id(state.model) not in seen and (new or (truncated and not weights[state])):
            path = None if state.steps is None else path_text(state.root, state.steps)
            size = sum(ledger.blocks[address][0] for address in new)
            found.append((SoleModel(state.kind, size, state.root, path), state.model))
            seen.add(id(state.model))
            taken |= new
    return found
