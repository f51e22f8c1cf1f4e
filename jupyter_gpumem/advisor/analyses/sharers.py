"""Which other variables keep a leak's graphs, and which of those are part of the leak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.fills import item_stores
from jupyter_gpumem.advisor.flow.program import Trace
from jupyter_gpumem.advisor.flow.values import Place, Turn, Value, freeze, upstream
from jupyter_gpumem.model.holdings import Holding

# Any two passes through one model share the nodes of its weights, and a loop's last value shares one pass of many.
_LEAST_SHARE = 0.25
_MOST_OWN_SHARE = 0.01  # of a graph that the source does not explain, for it to count as a copy of the leak


class Sharers(NamedTuple):
    leaked: list[Holding]  # the holders, and what was computed from them alone, as `torch.cat(outs)` is
    spared: list[tuple[Holding, int]]  # the others that keep much of their graphs, with those bytes, largest first


def sharers_of(evidence: Evidence, holders: Collection[int]) -> Sharers:
    snapshot = evidence.snapshot
    if snapshot.running:
        return Sharers([], [])
    shared, own = Counter[int](), Counter[int]()
    for part in (part for part in snapshot.parts if part.is_graph):
        (own if part.holders.isdisjoint(holders) else shared).update(dict.fromkeys(part.holders, part.bytes))
    least_bytes = _LEAST_SHARE * sum(snapshot.graph_amounts(holders).values())
    core = _without_additions(evidence, holders)
    leaked, spared = set(core), []
    for at, size in shared.most_common():
        holding = snapshot.holdings[at]
        is_failed_step = holding.root.kind == "traceback"
        if at in core or (size < least_bytes and not is_failed_step):
            continue
        if holding.root.is_pin or _follows_from(evidence, holding, core, own_share=own[at] / size):
            leaked.add(at)
        elif holding.root.kind in ("global", "module"):
            spared.append((holding, size))
    return Sharers([snapshot.holdings[at] for at in sorted(leaked)], spared)


def unrelated_item(evidence: Evidence, holding: Holding) -> Place | None:
    """The line that put a tensor with a graph of its own into a leaking container, and gave it no other name."""
    program = evidence.program
    trace = program.trace(holding) if holding.graph else None
    if trace is None or not trace.keeps:
        return None
    filled = [freeze(store) for keep in trace.keeps for store in keep.stores]
    passes = {value.node for value in upstream(filled, trace.follow) if value.op in ("forward", "leaf")}
    turns = [keep.turn for keep in trace.keeps if keep.turn]
    named = {target for value in program.record.notebook.variables.values() for target in value.objects}
    for item in _items(trace.start.origin or trace.start):
        if not item.graph or named.issuperset(item.objects):
            continue
        used = (
            value for value in upstream([freeze(item)], trace.follow) if value.graph and value.op in ("forward", "leaf")
        )
        if any(_is_added(value, passes, turns) and value not in program.trained for value in used):
            return item.place or trace.start.place
    return None


def _items(container: Value) -> list[Value]:
    """Those that it was made with, and those that were stored later."""
    return [*(member for target in container.objects for member in target.members), *item_stores(container)]


def _without_additions(evidence: Evidence, holders: Collection[int]) -> Collection[int]:
    """A finding also counts `torch.stack(scores).mean() + penalty`, which has a graph that is no part of the leak."""
    holdings = evidence.snapshot.holdings
    traced = {at: evidence.program.trace(holdings[at]) for at in holders if holdings[at].graph}
    traces = {at: trace for at, trace in traced.items() if trace and trace.keeps}
    nearest = min(traces.values(), key=lambda trace: trace.distance, default=None)
    if nearest is None:
        return holders
    turns = [keep.turn for trace in traces.values() for keep in trace.keeps if keep.turn]
    passes = {one_pass.node for one_pass in _passes(nearest)}
    further = {at: trace for at, trace in traces.items() if trace.distance > nearest.distance}
    adding = {
        at for at, trace in further.items() if any(_is_added(one_pass, passes, turns) for one_pass in _passes(trace))
    }
    return [at for at in holders if at not in adding]


def _is_added(value: Value, passes: Collection[object], turns: Collection[Turn]) -> bool:
    """Whether a use of weights is none of the leak's own `passes`, and lies outside its loops."""
    place = value.place
    return value.node not in passes and place is not None and not any(place.is_in(turn.loop) for turn in turns)


def _follows_from(evidence: Evidence, other: Holding, holders: Collection[int], own_share: float) -> bool:
    """Whether it was made with the holders or from them, and has been through no weights outside their loop."""
    program, holdings = evidence.program, evidence.snapshot.holdings
    trace = program.trace(other)
    traces = [found for at in holders if (found := program.trace(holdings[at]))]
    if trace is None or not traces:
        return own_share <= _MOST_OWN_SHARE
    passes = {one_pass.node for found in traces for one_pass in _passes(found)}
    turns = [keep.turn for found in traces for keep in found.keeps if keep.turn]
    added = [one_pass for one_pass in _passes(trace) if _is_added(one_pass, passes, turns)]
    # A step's loss comes after the loop over time that makes the state, and has had its backward pass.
    outer_turns = [outer for turn in turns for outer in turn.place.turns]
    if any(one_pass not in program.trained or _is_added(one_pass, (), outer_turns) for one_pass in added):
        return False
    # What the leak's loop only started from, such as an encoder's features, is older than that loop.
    loops = [turn.place for turn in turns]
    starts = loops or [one_pass.place for found in traces for one_pass in _passes(found)[:1] if one_pass.place]
    stored = max((value.place.moment for value in trace.values if value.op == "store" and value.place), default=0)
    return stored >= min((start.moment for start in starts), default=0)


def _passes(trace: Trace) -> list[Value]:
    """The calls of models, and the uses of weights, that gave it its graph. Latest first."""
    return [value for value in trace.values if value.graph and value.op in ("forward", "leaf")]
