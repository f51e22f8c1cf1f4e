"""Whether a cell that has ended is worth a scan, and for how long. Most cells get none."""

from __future__ import annotations

from collections.abc import Mapping

from jupyter_gpumem.model.evidence import Amounts, Snapshot
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.report import Cell, Usage
from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.probes.frameworks.torch.access import loaded_torch
from jupyter_gpumem.recording.live.run import Run

FULL_BUDGET_S = 2.2
_QUICK_BUDGET_S = 0.04
_SHARE_OF_CELL = 0.01  # a long cell pays for a longer scan


def budget_s(
    run: Run, cell: Cell, memory: Mapping[str, Usage], *, moved_bytes: int, names_holder: bool, warn_above: int
) -> float:
    """In CPU seconds. 0 if nothing has happened that a scan could show."""
    if run.inspected and moved_bytes < MIB and cell.status == "ok":  # a command in it has just had one
        return 0
    if run.thorough or run.is_awaited or cell.status == "oom" or moved_bytes >= warn_above:
        return FULL_BUDGET_S
    may_differ = (
        names_holder
        or cell.status != "ok"
        or run.latest is not None
        or moved_bytes >= max(MIB, warn_above // 8)
        or _has_built_a_graph(run)
        or has_peaked(memory, warn_above)
    )
    return _QUICK_BUDGET_S + _SHARE_OF_CELL * (cell.seconds or 0) if may_differ else 0


def moved_bytes(run: Run, levels_at_last_scan: Amounts | None) -> int:
    """The most by which any device has risen or fallen since the last scan."""
    span = run.span
    since = levels_at_last_scan or {device: span.before(device) for device in span.latest}
    return max((abs(level - since.get(device, 0)) for device, level in span.levels.items()), default=0)


def has_peaked(memory: Mapping[str, Usage], warn_above: int) -> bool:
    """Whether much memory came and went again."""
    return any((usage.peak or 0) - (usage.after or 0) >= warn_above for usage in memory.values())


def names_holder(run: Run, last: Snapshot | None, namespace: Mapping[str, object]) -> bool:
    """Whether the cell may have let go of something large, or tried to."""
    deletes = "del" in run.names
    tries_to_free = not run.names.isdisjoint(("collect", "empty_cache"))
    for holding in last.holdings if last else ():
        is_large = bool(holding.graph) or holding.owned_bytes >= MIB
        is_named = holding.root.name in run.names or (tries_to_free and holding.root.is_pin)
        if (is_named and (is_large or deletes)) or _is_replaced(holding, namespace, is_large=is_large):
            return True
    return False


def graph_clock() -> int | None:
    torch = loaded_torch()
    return torch.graph_clock() if torch else None


def _has_built_a_graph(run: Run) -> bool:
    now = graph_clock()
    return bool(now) and now != run.graph_clock


def _is_replaced(holding: Holding, namespace: Mapping[str, object], *, is_large: bool) -> bool:
    """A function may delete or replace a variable, and then the cell does not name it."""
    if holding.root.kind != "global":
        return False
    value = namespace.get(holding.root.name)
    return value is None or (is_large and not holding.steps and id(value) != holding.identity)
