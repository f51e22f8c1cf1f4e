"""What shows that training has taken place: in a cell, or of the model in a variable."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.reads import CellUse
from jupyter_gpumem.advisor.flow.effects import first_of
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.holdings import Holding


def has_optimizer_state(evidence: Evidence) -> bool:
    return any(breakdown.optimizer for breakdown in evidence.snapshot.breakdown.values())


def is_before_first_step(evidence: Evidence) -> bool:
    """Every optimizer is one that keeps state, and none has any."""
    snapshot = evidence.snapshot
    keeps_state = bool(snapshot.optimizers) and all("Adam" in optimizer for optimizer in snapshot.optimizers)
    return keeps_state and not snapshot.truncated and not has_optimizer_state(evidence)


def may_have_trained(evidence: Evidence, cell: Code) -> bool:
    """Weights or gradients changed while it ran, or its code has a training step, which it may not have reached."""
    if cell.execution_count in evidence.trained_cells:
        return True
    return first_of(evidence.program.effects.of_cells([cell]), "step") is not None


def has_trained(evidence: Evidence, cell: Code) -> bool:
    """Like `may_have_trained`, but a step in the code counts only if some optimizer has taken one."""
    is_seen = cell.execution_count in evidence.trained_cells
    return is_seen or (has_optimizer_state(evidence) and may_have_trained(evidence, cell))


def trained_model(names: Collection[str], evidence: Evidence, history: Sequence[CellUse]) -> str | None:
    """The path of a trained model in one of the variables. Not finding one shows nothing."""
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


def _a_cell_trained(name: str, evidence: Evidence, history: Sequence[CellUse]) -> bool:
    for use in reversed(history):
        if name in use.fitted or (name in use.read and use.count in evidence.trained_cells):
            return True
        if name in use.made:
            return False
    return False
