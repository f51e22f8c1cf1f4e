"""Whether variables hold a model that has been trained. Not finding one shows nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.reads import Use
from jupyter_gpumem.model.holdings import Holding


def trained_model(names: Collection[str], evidence: Evidence, history: Sequence[Use]) -> str | None:
    """The path of such a model in one of the variables."""
    snapshot = evidence.snapshot
    own = [holding for holding in snapshot.holdings if holding.root.name in names and holding.root.kind != "output"]
    optimizers = (holding for holding in own if holding.kind in snapshot.optimizers)
    has_state = any(optimizer.owned_bytes >= optimizer.weight_bytes // 2 > 0 for optimizer in optimizers)

    def is_trained(model: Holding) -> bool:
        if model.is_fitted or model.gradient_mark or has_state:
            return True
        return _a_cell_trained(model.root.name, evidence, history)

    models = [holding for holding in own if (holding.is_model or holding.has_model) and is_trained(holding)]
    return min(models, key=lambda model: len(model.steps)).path if models else None


def _a_cell_trained(name: str, evidence: Evidence, history: Sequence[Use]) -> bool:
    for use in reversed(history):
        if name in use.fitted or (name in use.read and use.count in evidence.trained_cells):
            return True
        if name in use.made:
            return False
    return False
