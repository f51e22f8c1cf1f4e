"""Sizes the parts of a graph that cannot be read, on old torch or beside a training thread, from the counters.

Other growth in the same cell can inflate the estimate. A graph from before `%load_ext` has no growth to be sized from,
so only its nodes count.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from jupyter_gpumem.model.evidence import Snapshot, total
from jupyter_gpumem.recording.span import Span

# An operation saves its inputs or its outputs, and an input can be the larger. Beyond this, growth has another cause.
_MOST_TIMES_THE_OUTPUTS = 2


def with_estimates(snapshot: Snapshot, last: Snapshot | None, span: Span) -> Snapshot:
    """The growth that no variable or import explains, shared out among the unread nodes.

    `saved_bytes` stays unknown.
    """
    if not snapshot.unread:
        return snapshot
    outputs = total(snapshot.unread)
    scale = {}
    for device, size in outputs.items():
        # The last snapshot's parts hold its own estimates, so what was unexplained then is no graph.
        before = _unexplained(last, device) if last else span.before_without_imports(device)
        grown = _unexplained(snapshot, device) - before
        scale[device] = min(max(0, grown) / max(1, size), _MOST_TIMES_THE_OUTPUTS)
    parts = [replace(part, bytes=round(part.bytes * scale[part.device])) for part in snapshot.unread]

    reach: Counter[int] = Counter()
    for part in parts:
        reach.update(dict.fromkeys(part.holders, part.bytes))
    holdings = list(snapshot.holdings)
    for part in parts:
        at = min(
            part.holders,
            key=lambda index: (holdings[index].root.is_pin, -reach[index], len(holdings[index].steps), index),
        )
        owner = holdings[at]
        owned = {**owner.owned, part.device: owner.owned.get(part.device, 0) + part.bytes}
        holdings[at] = replace(owner, owned=owned, owned_graph_bytes=owner.owned_graph_bytes + part.bytes)
    return replace(snapshot, holdings=tuple(holdings), parts=(*snapshot.parts, *parts))


def _unexplained(snapshot: Snapshot, device: str) -> int:
    return snapshot.levels_without_imports.get(device, 0) - total(snapshot.parts).get(device, 0)
