"""Sorts the large autograd graphs of a snapshot by cause, from what they are and what the source does with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from jupyter_gpumem.advisor.flow.fills import Keep
from jupyter_gpumem.advisor.flow.program import Program, Trace, locate
from jupyter_gpumem.advisor.flow.values import Backward, Computed, Data, Forward, GraphLeaf, Place, Turn, Value
from jupyter_gpumem.advisor.source.syntax import first_target
from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.holdings import GraphFacts, Holding, common_path
from jupyter_gpumem.model.paths import TEMPORARIES
from jupyter_gpumem.model.report import Location

Verdict = Literal[
    "needed",  # a backward pass goes through the holder, or will
    "beside-training",  # the forward pass is trained on, but not by way of the holder
    "unused",  # no backward pass touches it
]

MOST_OF_A_CASE = 0.75  # a holder with this share of the bytes can be named alone

_MOST_HOLDERS = 64
_LEAST_HOLDER_SHARE = 1 / 256  # of `warn_above`
_MINOR_SHARE = 0.5  # of the largest holder of a case
_UNKNOWN_DISTANCE = 99  # ranks a holder without a keep after those that have one


@dataclass(eq=False, kw_only=True)
class Member:
    index: int  # in Snapshot.holdings
    holding: Holding
    facts: GraphFacts
    graph_bytes: int
    trace: Trace | None = None
    keeps: list[Keep] = field(default_factory=list)
    verdict: Verdict = "unused"
    backward: Backward | None = None

    @property
    def piles_up(self) -> bool:
        """The source decides this. Where it does not show the store, the graph alone does."""
        return bool(self.keeps) or (self.trace is None and self.facts.is_pile)

    @property
    def forwards(self) -> list[Value]:
        """The calls of models that built its graph, or if there are none, the operations on weights. Latest first."""
        values = [value for value in self.trace.values if value.graph and value.place] if self.trace else []
        return [value for value in values if isinstance(value, Forward)] or list(
            filter(_is_operation_on_weights, values)
        )

    @property
    def origin(self) -> Place | None:
        """The statement that keeps it, or else the one that calls the model."""
        if self.keeps:
            return self.keeps[0].place
        places = [forward.place for forward in self.forwards if forward.place]
        if not places:
            return None
        latest_cell = places[0].top.code
        first = min(places, key=lambda place: (place.top.code is not latest_cell, place.stmt.lineno))
        return next((place for place in first.chain() if not place.scope.in_model), None)

    @property
    def turn(self) -> Turn | None:
        """A turn of the loop in which it piles up, or is made again and again."""
        if self.keeps:
            return self.keeps[0].turn
        return self.origin.turns[-1] if self.origin and self.origin.turns else None


@dataclass(eq=False)
class Case:
    """Holders whose graphs have one cause."""

    members: list[Member]  # the one to name comes first
    amounts: dict[str, int]  # by device

    @property
    def lead(self) -> Member:
        return self.members[0]

    @property
    def holders(self) -> frozenset[int]:
        return frozenset(member.index for member in self.members)

    @property
    def bytes(self) -> int:
        return sum(self.amounts.values())

    @property
    def holder(self) -> str | None:
        """Values in flight are named after the variable that they are on their way to."""
        if self.lead.holding.root.kind != "temporary":
            is_most = self.lead.graph_bytes >= MOST_OF_A_CASE * self.bytes
            return self.lead.holding.path if is_most else common_path([member.holding for member in self.members])
        statement = self.lead.origin.stmt if self.lead.origin else None
        return first_target(statement)

    @property
    def location(self) -> Location | None:
        lead = self.lead
        return locate(lead.origin, lead.keeps[0].node if lead.keeps else None) if lead.origin else None


def graph_cases(snapshot: Snapshot, warn_above: int, read_program: Callable[[], Program]) -> list[Case]:
    """Largest first. The source is read only if there is enough graph to be worth a finding."""
    members = _large_members(snapshot, warn_above)
    if not _is_worth_reading(members, snapshot, warn_above):
        return []
    program = read_program()
    groups: dict[object, list[Member]] = {}
    explained: set[int] = set()
    for member in members:
        if _is_inside_evaluation(member, program, snapshot):
            member.holding = replace(member.holding, root=TEMPORARIES, steps=())
        _judge(member, program, snapshot)
        if _is_filled_by_library(member):  # no edit to the source can reach that, so it is a `growing-container`
            explained.add(member.index)
        elif member.keeps or member.holding.root.kind != "temporary" or _is_one_evaluation(member):
            groups.setdefault((member.verdict, _cause(member)), []).append(member)

    in_training = {member.index for member in members if _is_in_training(member)}
    cases: list[Case] = []
    for group in sorted(groups.values(), key=_precedence):
        case = _case_of(group, snapshot, explained, in_training)
        if case.bytes >= warn_above:
            cases.append(case)
            explained |= case.holders
    return sorted(cases, key=lambda case: -case.bytes)


def _large_members(snapshot: Snapshot, warn_above: int) -> list[Member]:
    graph_bytes: Counter[int] = Counter()
    for part in snapshot.parts:
        if part.is_graph:
            graph_bytes.update(dict.fromkeys(part.holders, part.bytes))
    # Among equals the earlier variable comes first. The order of the parts follows addresses, which change each run.
    largest = sorted(graph_bytes, key=lambda index: (-graph_bytes[index], index))[:_MOST_HOLDERS]
    members = []
    for index in largest:
        holding, size = snapshot.holdings[index], graph_bytes[index]
        if holding.graph and size >= _LEAST_HOLDER_SHARE * warn_above and _has_a_name_in_the_source(holding):
            members.append(Member(index=index, holding=holding, facts=holding.graph, graph_bytes=size))
    return [member for member in members if not _is_the_failed_pass(member, snapshot)]


def _is_worth_reading(members: list[Member], snapshot: Snapshot, warn_above: int) -> bool:
    if not members or sum(snapshot.graph_amounts([member.index for member in members]).values()) < warn_above:
        return False
    return not (snapshot.running and all(_is_one_training_step(member.facts) for member in members))


def _cause(member: Member) -> object:
    """What the holders of one case have in common: a loop, or else a statement, or else a variable."""
    if turn := member.turn:
        return turn.loop
    if origin := member.origin:
        return origin.stmt
    return member.holding.root


def _is_in_training(member: Member) -> bool:
    return member.verdict == "needed" or (member.verdict == "beside-training" and not member.piles_up)


def _case_of(group: list[Member], snapshot: Snapshot, explained: set[int], in_training: set[int]) -> Case:
    # The step that is being trained on needs its graph, whoever else refers to it.
    excused: set[int] = set()
    if group[0].verdict != "needed":
        excused = in_training - {member.index for member in group if member.piles_up}
    amounts = snapshot.graph_amounts({member.index for member in group}, explained | excused)
    return Case(sorted(group, key=lambda member: _rank(member, group)), amounts)


def _is_operation_on_weights(value: Value) -> bool:
    return isinstance(value, Data) and any(isinstance(operand.objects[0], GraphLeaf) for operand in value.inputs)


def _is_inside_evaluation(member: Member, program: Program, snapshot: Snapshot) -> bool:
    """A layer's own variable is then only a stage of the result that the model's caller is waiting for."""
    root, facts = member.holding.root, member.facts
    is_in_layer = snapshot.running and root.kind == "local" and root.function == "forward"
    return (
        is_in_layer and facts.passes == 1 and facts.training is False and bool(program.running_passes(snapshot.stack))
    )


def _is_the_failed_pass(member: Member, snapshot: Snapshot) -> bool:
    root = member.holding.root
    return bool(snapshot.failure) and (root.kind, root.function, member.facts.passes) == ("traceback", "forward", 1)


def _is_filled_by_library(member: Member) -> bool:
    holding = member.holding
    is_hidden = bool(holding.steps) and member.facts.is_pile and not member.keeps and member.verdict != "needed"
    return holding.pile is not None and (holding.root.in_library or is_hidden)


def _is_one_evaluation(member: Member) -> bool:
    return member.verdict == "unused" and member.facts.training is False and bool(member.origin and not member.turn)


def _precedence(group: list[Member]) -> tuple[int, ...]:
    return not any(member.keeps for member in group), -group[0].graph_bytes, -group[0].holding.owned_graph_bytes


def _has_a_name_in_the_source(holding: Holding) -> bool:
    return not holding.root.is_pin or holding.root.function is not None


def _is_one_training_step(facts: GraphFacts) -> bool:
    return facts.passes == 1 and bool(facts.training) and facts.optimized and not facts.input_gradients


def _judge(member: Member, program: Program, snapshot: Snapshot) -> None:
    """Fills in the member's trace, keeps, verdict and backward pass."""
    trace = member.trace = _plausible_trace(member.holding, program, snapshot)
    if trace is None:
        member.verdict = "beside-training" if member.facts.spent else "unused"
        return
    member.keeps = _piling_keeps(member, trace, program)
    stores = [store for keep in member.keeps for store in keep.stores]
    member.backward = program.backward_of(stores or [trace.start])
    if member.backward:
        member.verdict = "needed"
        return
    computed = (value for value in trace.values if value.graph and isinstance(value, Computed))
    shared = program.backward_of(computed)
    if member.facts.spent or (shared and (not shared.supposed or not member.keeps)):
        member.verdict, member.backward = "beside-training", shared


def _plausible_trace(holding: Holding, program: Program, snapshot: Snapshot) -> Trace | None:
    trace = program.trace(holding, snapshot.stack)
    if trace is None or trace.start.graph:
        return trace
    if holding.root.kind == "temporary" or not program.may_build_graph(trace.values):
        return None  # those lines do store something, but not these tensors
    return trace


def _piling_keeps(member: Member, trace: Trace, program: Program) -> list[Keep]:
    facts = member.facts
    # A loop over a model's layers also repeats a store, so the graph must show more than one pass.
    if facts.passes != 1:
        keeps = list(trace.keeps)
    elif facts.input_gradients or (facts.tensors > 2 and member.holding.length):
        keeps = [keep for keep in trace.keeps if not keep.place.scope.in_model]
    else:
        keeps = []
    if not facts.spent:
        return keeps
    # A backward pass has been through this graph. If it uses some stores and not others, only the others pile up.
    return [keep for keep in keeps if not program.backward_of(keep.stores)] or keeps


def _rank(member: Member, group: list[Member]) -> tuple[object, ...]:
    """Of the holders with most of the graph, the variable that the keeping statement itself fills comes first."""
    is_minor = member.graph_bytes < _MINOR_SHARE * max(other.graph_bytes for other in group)
    root = member.holding.root
    distance = member.trace.distance if member.trace and member.keeps else _UNKNOWN_DISTANCE
    return (
        is_minor,
        root.kind == "temporary",
        distance,
        root.name == "self",
        -member.graph_bytes,
        len(member.holding.steps),
    )
