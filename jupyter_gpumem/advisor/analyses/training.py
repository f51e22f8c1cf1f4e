"""Whether variables hold a model that has been trained. Not finding one shows nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.reads import Use


def trained_model(names: Collection[str], evidence: Evidence, history: Sequence[Use]) -> str | None:
    """The path of such a model in one of the variables."""
    snapshot = evidence.snapshot
    own = [holding for holding in snapshot.holdings if holding.root.name in names and holding.root.kind != "output"]
    has_state = any(it.kind in snapshot.optimizers and it.owned_bytes >= it.weight_bytes // 2 > 0 for it in own)
    models = [
        it
        for it in own
        if (it.is_model or it.has_model)
        and (it.is_fitted or it.gradient_mark or has_state or _a_cell_trained(it.root.name, evidence, history))
    ]
    return min(models, key=lambda it: len(it.steps)).path if models else None


def _a_cell_trained(name: str, evidence: Evidence, history: Sequence[Use]) -> bool:
    for use in reversed(history):
        if name in use.fitted or (name in use.read and use.count in evidence.trained_cells):
            return True
        if name in use.made:
            return False
    return False
