"""Turns snapshots into the figures of a report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from jupyter_gpumem.model.evidence import Snapshot, main_device
from jupyter_gpumem.model.paths import Root, path_text
from jupyter_gpumem.model.report import Breakdown, Holder, Usage
from jupyter_gpumem.model.sizes import MIB

if TYPE_CHECKING:
    from jupyter_gpumem.model.holdings import Holding

MOST_HOLDERS = 12

_SMALLEST_BYTES = MIB // 4


def holders(snapshot: Snapshot) -> list[Holder]:
    """Largest first. Each byte counts for one holder, and a variable's small parts count for the variable."""
    by_root: defaultdict[Root, list[Holding]] = defaultdict(list)
    for holding in snapshot.holdings:
        by_root[holding.root].append(holding)
    found = []
    for root, holdings in by_root.items():
        least = max(MIB, sum(holding.owned_bytes for holding in holdings) // 10)
        apart = [holding for holding in holdings if holding.steps and holding.owned_bytes >= least]
        rest = [holding for holding in holdings if not holding.steps or holding.owned_bytes < least]
        found += [_holder(holding.path, holding.kind, [holding], snapshot) for holding in apart]
        if rest:
            kind = next((holding.kind for holding in rest if not holding.steps), "")
            found.append(_holder(path_text(root, ()), kind, rest, snapshot))
    return sorted((holder for holder in found if holder.bytes >= _SMALLEST_BYTES), key=lambda holder: -holder.bytes)


def _holder(path: str, kind: str, holdings: list[Holding], snapshot: Snapshot) -> Holder:
    amounts: Counter[str] = Counter()
    for holding in holdings:
        amounts.update(holding.owned)
    is_known = snapshot.saved_bytes is not None or not any(holding.graph for holding in holdings)
    graph_bytes = sum(holding.owned_graph_bytes for holding in holdings) if is_known else None
    root = holdings[0].root
    is_variable = root.kind != "temporary" and (root.kind != "traceback" or root.function)
    return Holder(
        path,
        bytes=sum(amounts.values()),
        device=main_device(amounts),
        graph_bytes=graph_bytes,
        kind=kind if is_variable else "",
        function=root.function,
    )


def breakdown(snapshot: Snapshot, device: str, total: int | None) -> Breakdown:
    """With the rest of `total` as `other`."""
    parts = snapshot.breakdown.get(device, Breakdown())
    known = parts.parameters + (parts.gradients or 0) + parts.optimizer + (parts.activations or 0)
    return replace(parts, other=None if total is None else max(0, total - known))


def unexplained(snapshot: Snapshot, memory: Mapping[str, Usage]) -> dict[str, int | None]:
    reached = snapshot.reached
    return {
        device: None if usage.after is None else max(0, usage.after - reached.get(device, 0))
        for device, usage in memory.items()
    }
