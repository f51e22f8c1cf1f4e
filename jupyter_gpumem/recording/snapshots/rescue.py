"""Before IPython's results are dropped: the models that a scan has missed, and what could not be looked through."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.model.holdings import SoleModel
from jupyter_gpumem.model.paths import Root, path_text
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.scan.kinds import Kinds
from jupyter_gpumem.probes.scan.models.buried import ModelSearch
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.scan.scanner import scan

_RESCUED = Root("(rescued)")


def rescue_the_rest(
    roots: Sequence[tuple[Root, object]], readers: Sequence[Reader], rescued: list[object], budget_s: float
) -> list[SoleModel]:
    """Adds to `rescued`, which has what the scan has found, and gives a record for each addition."""
    staying = [(root, value) for root, value in roots if not root.is_pin] + [(_RESCUED, value) for value in rescued]
    search = ModelSearch(readers, (value for _, value in staying), deadline=clock.thread_time() + budget_s)
    pins = [(root, value) for root, value in roots if root.is_pin and root.making != "part"]
    searched = [(root, value, search.below(value)) for root, value in pins]
    unread = [(root, value) for root, value, found in searched if found is None]
    models: list[SoleModel] = []
    # Only a scan can tell an only copy from a model that is unfitted, or that a variable has too.
    if candidates := [(root, found) for root, _, found in searched if found]:
        snapshot = scan([*staying, *candidates], readers, budget_s=budget_s, thorough=True, rescued=rescued)
        models += snapshot.sole_models
        unread += [
            (root, value) for root, value, found in searched if found and path_text(root, ()) in snapshot.unfinished
        ]
    kinds = Kinds()
    for root, value in unread:
        rescued.append(value)
        models.append(SoleModel(kinds.of(value).name, 0, root, root.name, is_sized=False, is_unread=True))
    return models
