"""Which other variables keep a leak's graphs, and which of those are part of the leak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.fills import item_stores
from jupyter_gpumem.advisor.flow.program import Program, Trace
from jupyter_gpumem.advisor.flow.values import Forward, GraphLeaf, Place, Stored, Turn, Value, freeze, upstream
from jupyter_gpumem.model.holdings import Holding

# Any two passes through one model share the nodes of its weights, and a loop's last value shares one pass of many.
_LEAST_SHARE = 0.25
_MOST_OWN_SHARE = 0.01  # of a graph that the source does not explain, for it to count as a copy of the leak
_USES_OF_WEIGHTS = (Forward, GraphLeaf)


class Sharers(NamedTuple):
    leaked: list[Holding]  # the holders, and what was computed from them alone, as `torch.cat(outs)` is
    spared: list[tuple[Holding, int]]  # the others that keep much of their graphs, with those bytes, largest first


def sharers_of(evidence: Evidence, holders: Collection[int]) -> Sharers:
    snapshot = evidence.snapshot
    if snapshot.running:
        return Sharers([], [])
    shared, own = Counter[int](), Counter[int]()
    for part in snapshot.parts:
        if part.is_graph:
            counter = own if part.holders.isdisjoint(holders) else shared
            counter.update(dict.fromkeys(part.holders, part.bytes))
    least_bytes = _LEAST_SHARE * sum(snapshot.graph_amounts(holders).values())
    core = _without_additions(evidence, holders)
    leaked, spared = set(core), []
    for index, size in shared.most_common():
        holding = snapshot.holdings[index]
        is_failed_step = holding.root.kind == "traceback"
        if index in core or (size < least_bytes and not is_failed_step):
            continue
        if holding.root.is_pin or _follows_from(evidence, holding, core, own_share=own[index] / size):
            leaked.add(index)
        elif holding.root.kind in ("global", "module"):
            spared.append((holding, size))
    return Sharers([snapshot.holdings[index] for index in sorted(leaked)], spared)


def unrelated_item(evidence: Evidence, holding: Holding) -> Place | None:
    """The line that put a tensor with a graph of its own into a leaking container, and gave it no other name."""
    program = evidence.program
    trace = program.trace(holding) if holding.graph else None
    if trace is None or not trace.keeps:
        return None
    filled = [freeze(store) for keep in trace.keeps for store in keep.stores]
    passes = {value.node for value in upstream(filled, trace.follow) if isinstance(value, _USES_OF_WEIGHTS)}
    turns = _turns([trace])
    for item in _unnamed_items(program, trace.start.origin or trace.start):
        used = _passes(upstream([freeze(item)], trace.follow))
        if any(_is_added(one_pass, passes, turns) and one_pass not in program.trained for one_pass in used):
            return item.place or trace.start.place
    return None


def _unnamed_items(program: Program, container: Value) -> list[Value]:
    """Its items that have a graph and are in no variable: those that it was made with, and those stored later."""
    named = {target for value in program.record.notebook.variables.values() for target in value.objects}
    items = [*(member for target in container.objects for member in target.members), *item_stores(container)]
    return [item for item in items if item.graph and not named.issuperset(item.objects)]


def _without_additions(evidence: Evidence, holders: Collection[int]) -> Collection[int]:
    """A finding also counts `torch.stack(scores).mean() + penalty`, which has a graph that is no part of the leak."""
    holdings = evidence.snapshot.holdings
    traces: dict[int, Trace] = {}
    for index in holders:
        trace = evidence.program.trace(holdings[index]) if holdings[index].graph else None
        if trace and trace.keeps:
            traces[index] = trace
    if not traces:
        return holders
    nearest = min(traces.values(), key=lambda trace: trace.distance)
    passes = {one_pass.node for one_pass in _passes(nearest.values)}
    turns = _turns(traces.values())
    adding = {
        index
        for index, trace in traces.items()
        if trace.distance > nearest.distance and _added_passes(trace, passes, turns)
    }
    return [index for index in holders if index not in adding]


def _added_passes(trace: Trace, passes: Collection[object], turns: Collection[Turn]) -> list[Value]:
    return [one_pass for one_pass in _passes(trace.values) if _is_added(one_pass, passes, turns)]


def _is_added(value: Value, passes: Collection[object], turns: Collection[Turn]) -> bool:
    """Whether a use of weights is none of the leak's own `passes`, and lies outside its loops."""
    place = value.place
    return value.node not in passes and place is not None and not any(place.is_in(turn.loop) for turn in turns)


def _follows_from(evidence: Evidence, other: Holding, holders: Collection[int], own_share: float) -> bool:
    """Whether it was made with the holders or from them, and has been through no weights outside their loop."""
    program, holdings = evidence.program, evidence.snapshot.holdings
    trace = program.trace(other)
    leak_traces = [leak for index in holders if (leak := program.trace(holdings[index]))]
    if trace is None or not leak_traces:
        return own_share <= _MOST_OWN_SHARE
    passes = {one_pass.node for leak in leak_traces for one_pass in _passes(leak.values)}
    turns = _turns(leak_traces)
    # A step's loss comes after the loop over time that makes the state, and has had its backward pass.
    outer_turns = [outer for turn in turns for outer in turn.place.turns]
    for one_pass in _added_passes(trace, passes, turns):
        if one_pass not in program.trained or _is_added(one_pass, (), outer_turns):
            return False
    # What the leak's loop only started from, such as an encoder's features, is older than that loop.
    stored_at = max(
        (value.place.moment for value in trace.values if isinstance(value, Stored) and value.place), default=0
    )
    return stored_at >= _start_moment(leak_traces)


def _start_moment(traces: list[Trace]) -> int:
    """When a leak began: with its first loop, or if it has none, with the latest pass of one of its holders."""
    starts = [turn.place for turn in _turns(traces)]
    if not starts:
        starts = [one_pass.place for trace in traces for one_pass in _passes(trace.values)[:1] if one_pass.place]
    return min((start.moment for start in starts), default=0)


def _turns(traces: Iterable[Trace]) -> list[Turn]:
    """A turn of each loop that fills the holders."""
    return [keep.turn for trace in traces for keep in trace.keeps if keep.turn]


def _passes(values: list[Value]) -> list[Value]:
    """The calls of models, and the uses of weights, that built a graph."""
    return [value for value in values if value.graph and isinstance(value, _USES_OF_WEIGHTS)]
