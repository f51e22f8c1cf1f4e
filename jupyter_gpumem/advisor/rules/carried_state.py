"""State passes from one training step to the next with its whole history.

## Why it costs memory

A hidden state that goes into the next step ties that step's graph to all those before it. torch then complains about
"backward through the graph a second time", and `retain_graph=True` silences it. From then on no step's activations are
ever freed, and each backward pass goes through all of them. A loss that is summed, never reset and given to
`backward()` on every step does the same.

## Example

```python
for x, y in batches:
    out, hidden = rnn(x, hidden)
    criterion(out, y).backward(retain_graph=True)
    optimizer.step()
```

## Fix

Cut the state from its history at the edge of the step. This is truncated backpropagation through time.

```python
    criterion(out, y).backward()
    hidden = hidden.detach()
    optimizer.step()
```

## When results change

They do. The state keeps its values, but gradients no longer flow into earlier steps. The exception is an input that the
loop itself optimises with `torch.autograd.grad(loss, x)`: no gradient ever went beyond `x`.

## False alarms

State that is passed on within one step, with one backward pass at its end, is not reported. Nor is state that the loop
detaches every few steps. If the optimizer steps only after the whole loop, the history may be intended, so the finding
is a note.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.graph_cases import Case
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.truncate import Carried, detach_at_edge
from jupyter_gpumem.advisor.flow.program import Program, locate
from jupyter_gpumem.advisor.flow.values import Backward, Place, Turn, Value, upstream
from jupyter_gpumem.advisor.phrases import function_of
from jupyter_gpumem.advisor.proof.conditions import change, offer
from jupyter_gpumem.advisor.proof.gradients import stops_at_state
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import is_switched_on, last_name, walk
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "carried-state"

_FEWEST_SPENT_PASSES = 4
_FEWEST_NODES = 12
_MOST_BACKWARDS = 16
_TRUNCATES = "gradients no longer flow into earlier steps, which is what most training loops intend"


@dataclass(frozen=True)
class Edge:
    """Where one training step ends and the next begins."""

    backward: Backward
    turn: Turn | None  # None when each run of the cell is a step
    states: list[Carried]
    shares_more: bool  # the step also uses a graph that was built before the loop

    @property
    def wanted(self) -> list[ast.expr]:
        """The `x` of `torch.autograd.grad(loss, x)`, which stops there: what lies behind is never used or freed."""
        match self.backward.node:
            case ast.Call(args=[_, wanted, *_]) as call if last_name(call) == "grad":
                return wanted.elts if isinstance(wanted, (ast.List, ast.Tuple)) else [wanted]
        return []

    @property
    def optimizes_state(self) -> bool:
        names = {last_name(node) for node in walk(self.wanted) if isinstance(node, (ast.Name, ast.Attribute))}
        return all(state.name in names for state in self.states)


def check(evidence: Evidence) -> Iterator[Claim]:
    cases = [case for case in evidence.graph_cases if case.lead.verdict == "needed"]
    for backward in evidence.program.record.backwards[: -_MOST_BACKWARDS - 1 : -1] if cases else ():
        edge = _edge(backward, evidence.program)
        own = [case for case in cases if edge and _is_behind(edge, case) and _piles_up(edge, case, evidence.program)]
        if edge and own:
            cases = [case for case in cases if case not in own]
            yield _claim(edge, own, evidence)


def _edge(backward: Backward, program: Program) -> Edge | None:
    place = backward.place
    for depth in range(len(place.turns), -1, -1):
        turn = place.turns[depth - 1] if depth else None
        is_in_step = partial(_is_in_step, backward=place, depth=depth)
        inside = upstream(backward.roots, is_in_step)
        older = dict.fromkeys(
            source.origin or source for value in inside for source in value.inputs if source.graph and not is_in_step(source)
        )
        stores = [value for value in older if value.op == "store" and value.place and _is_repeated(value.place, place, turn)]
        if stores:
            others = (source for value in older if value not in stores for source in value.objects)
            states = {state.name: state for state in reversed([Carried.of(store, program) for store in stores])}
            return Edge(backward, turn, list(states.values())[::-1], any(other.op != "leaf" for other in others))
    return None


def _is_in_step(value: Value, backward: Place, depth: int) -> bool:
    """Whether it has a graph and belongs to the turn in which `backward` runs, `depth` loops down."""
    place = value.place
    if not value.graph or place is None:
        return value.graph
    # A list made before the loop is no state itself, but its items may be.
    if value.origin is not None and not _is_repeated(place, backward, backward.turns[depth - 1] if depth else None):
        return True
    steps = [[(turn.loop, turn.number) for turn in at.turns[:depth]] for at in (place, backward)]
    return place.top.code is backward.top.code and steps[0] == steps[1]


def _is_repeated(earlier: Place, backward: Place, turn: Turn | None) -> bool:
    if turn is not None:
        return earlier.is_in(turn.loop)
    return ast.unparse(earlier.top.stmt) in map(ast.unparse, backward.top.block)


def _is_behind(edge: Edge, case: Case) -> bool:
    nodes = {state.store.node for state in edge.states}
    return any(
        value.op == "store" and value.node in nodes
        for member in case.members
        if member.trace
        for value in member.trace.values
    )


def _piles_up(edge: Edge, case: Case, program: Program) -> bool:
    backwards = program.backwards_in(edge.turn.loop) if edge.turn else [edge.backward]
    keywords = (keyword.arg for backward in backwards for keyword in getattr(backward.node, "keywords", ()))
    if "create_graph" in keywords or any(_is_truncated(state, edge) for state in edge.states):
        return False
    facts, turn = case.lead.facts, case.lead.turn
    if (
        case.lead.keeps
        and turn
        and edge.turn
        and turn.place.is_in(edge.turn.loop)
        and facts.repeated_share > 0.5
        and not facts.chained
    ):
        return False  # the memory is that of many passes within one step
    if edge.optimizes_state:
        return facts.nodes >= _FEWEST_NODES
    if facts.passes == 1:
        return False
    has_run_before = facts.spent and (facts.passes or 0) >= _FEWEST_SPENT_PASSES and not edge.backward.supposed
    return (
        has_run_before
        or any(is_switched_on(backward.node, "retain_graph") for backward in backwards)
        or (edge.backward.supposed and facts.chained and _retained_somewhere(program))
    )


def _retained_somewhere(program: Program) -> bool:
    return any(is_switched_on(call.node, "retain_graph") for call in program.record.calls)


def _is_truncated(state: Carried, edge: Edge) -> bool:
    """Whether the loop cuts or resets it now and then."""
    if edge.turn is None:
        return False
    loop = edge.turn.loop
    resets = [store for store in state.siblings if store.place and store.place.is_in(loop) and not store.graph]
    inner = (place for place in edge.backward.place.chain() if place.is_in(loop))
    is_occasional = any(isinstance(place.stmt, ast.If) for place in inner)

    def is_cut_from_state(reset: Value) -> bool:
        return any(source.graph and (source.origin or source) in state.siblings for source in upstream([reset], lambda _: True))

    return any(is_occasional or is_cut_from_state(reset) for reset in resets)


def _claim(edge: Edge, cases: list[Case], evidence: Evidence) -> Claim:
    snapshot, state = evidence.snapshot, edge.states[0]
    members = [member for case in cases for member in case.members]
    names = {state.name for state in edge.states}
    lead = next((member for member in members if Carried.name_of(member.holding) in names), members[0])
    state = next((carried for carried in edge.states if carried.name == Carried.name_of(lead.holding)), state)
    amounts = snapshot.graph_amounts([member.index for member in members])
    size, device = sum(amounts.values()), main_device(amounts)
    holder = lead.holding.path if lead.holding.root.kind != "temporary" else state.name
    steps = [call.place for call in evidence.program.record.calls if last_name(call.node) == "step"]
    in_loop = [step for step in steps if edge.turn is None or step.is_in(edge.turn.loop)]
    is_intended = not in_loop and any(step.top.code is edge.backward.place.top.code for step in steps)
    verb = "held at least" if snapshot.running else "holds"
    finding = Finding(
        CODE,
        "note" if is_intended else "warning",
        f"`{holder}` {verb} {format_size(size)} of autograd graph {on_device(device)}, from every step so far",
        f"`{state.name}` goes into the next {'step' if edge.turn else 'run'} with its graph, so none is ever freed.",
        size,
        device,
        holder,
        locate(state.place, state.store.node),
        fixes=(_fix(edge, cases, evidence),),
        function=function_of(lead.holding),
    )
    return Claim(finding, frozenset(member.index for member in members))


def _fix(edge: Edge, cases: list[Case], evidence: Evidence) -> Fix:
    names = ", ".join(f"`{state.name}`" for state in edge.states)
    title = f"Detach {names} at the end of each step"
    holders, call = [at for case in cases for at in case.holders], ".detach()"
    condition = change(_TRUNCATES)
    try:
        draft, in_place = Draft(evidence), None
        if edge.optimizes_state:
            call = ".detach().requires_grad_()"
            # `torch.autograd.grad(loss, [x, weight])` does go through earlier steps, for the sake of `weight`.
            if set(map(last_name, edge.wanted)) <= {state.name for state in edge.states}:
                condition = stops_at_state(evidence, names, edge.backward, [state.store for state in edge.states])
            in_place = [f"{state.name} = {state.name}{call}" for state in edge.states if isinstance(state.target, ast.Name)]
        detach_at_edge(draft, edge.backward, edge.turn, edge.states, call, may_free=not edge.shares_more)
        return draft.fix(title, condition, holders=holders, in_place=in_place)
    except CannotRewrite as refusal:
        title += ", with `.detach()` on each of its tensors, and drop `retain_graph=True`"
        return offer(title, change(_TRUNCATES), refusal=refusal)


RULE = Rule(CODE, check, LEAK, order=20)
