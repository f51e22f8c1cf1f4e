"""Before IPython's results are dropped: the models that a scan has missed, and what could not be looked through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jupyter_gpumem.model.holdings import SoleModel
from jupyter_gpumem.model.paths import Root, path_text
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.scan.kinds import Kinds
from jupyter_gpumem.probes.scan.models.buried import ModelSearch
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.scan.scanner import scan

_RESCUED = Root("(rescued)")


class _SearchedPin(NamedTuple):
    root: Root
    value: object
    candidates: list[object] | None  # what may be a model; None if the search did not finish


def rescue_the_rest(
    roots: Sequence[tuple[Root, object]], readers: Sequence[Reader], rescued: list[object], budget_s: float
) -> list[SoleModel]:
    """Adds to `rescued`, which has what the scan has found, and gives a record for each addition."""
    staying = [(root, value) for root, value in roots if not root.is_pin] + [(_RESCUED, value) for value in rescued]
    search = ModelSearch(readers, (value for _, value in staying), deadline=clock.thread_time() + budget_s)
    searched = _search_pins(roots, search)
    unread = [pin for pin in searched if pin.candidates is None]
    promising = [pin for pin in searched if pin.candidates]
    models: list[SoleModel] = []
    if promising:
        # Only a scan can tell an only copy from a model that is unfitted, or that a variable has too.
        candidates = [(pin.root, pin.candidates) for pin in promising]
        snapshot = scan([*staying, *candidates], readers, budget_s=budget_s, thorough=True, rescued=rescued)
        models += snapshot.sole_models
        unread += [pin for pin in promising if path_text(pin.root, ()) in snapshot.unfinished]
    kinds = Kinds()
    for root, value, _ in unread:
        rescued.append(value)
        models.append(
            SoleModel(kinds.of(value).name, bytes=0, root=root, path=root.name, is_sized=False, is_unread=True)
        )
    return models


def _search_pins(roots: Sequence[tuple[Root, object]], search: ModelSearch) -> list[_SearchedPin]:
    pins = [(root, value) for root, value in roots if root.is_pin and root.making != "part"]
    return [_SearchedPin(root, value, search.below(value)) for root, value in pins]
