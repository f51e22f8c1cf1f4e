"""A model takes gradients, and nothing updates it.

## Why it costs memory

A teacher, a target network or a loss network only gives numbers to learn from. But `eval()` does not switch gradients
off. Its forward pass keeps its activations, and `backward()` fills a gradient for each of its weights that no
optimizer ever reads or clears.

## Example

```python
optimizer = torch.optim.Adam(student.parameters())
loss = F.mse_loss(student(x), teacher(x))
loss.backward()
```

## Fix

```python
teacher.requires_grad_(False)
```

Unlike `torch.no_grad()`, this still lets gradients flow through the model to its input, which a loss network needs.

## When results change

The other models train as before. If a later cell is to train this one, call `requires_grad_(True)` there first, or it
will not learn.

| The notebook | The fix |
|---|---|
| Takes gradients through this model alone, or copies it later | Has no edit: it would break that code. |
| Gives a padding mask to a `TransformerEncoder` in it | Says no. A frozen encoder gives zeros at padded positions. |
| Asks for `requires_grad` or `grad_fn` of it or its output | Says no, since the answer changes. |

## False alarms

A model that is in training mode may be about to get its own optimizer, so that gets only a note. Nothing is said if the
source touches the model's weights or their gradients, hooks any gradient, or hands the model to code that the advisor
cannot follow. Nor is it for a part of a model whose other part is trained.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import sharers
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.retry import retry
from jupyter_gpumem.advisor.fixes.steps import failed_cell
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.flow.values import Backward, Place
from jupyter_gpumem.advisor.phrases import function_of, named
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults
from jupyter_gpumem.advisor.proof.waste import freezing
from jupyter_gpumem.advisor.proof.waste.model_uses import trains_beside
from jupyter_gpumem.advisor.rule import WASTE, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.holdings import Holding, IdleModel
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "unfrozen-model"


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    claimed: set[int] = set()
    for idle in sorted(snapshot.idle_models, key=lambda idle: -idle.gradient_bytes - idle.graph_bytes):
        indices = _holdings_of(idle, snapshot)
        if not indices or not claimed.isdisjoint(indices):
            continue
        index = indices[0]
        holding = snapshot.holdings[index]
        earlier_sizes = _earlier_sizes(holding, evidence)
        size = max([idle.gradient_bytes + idle.graph_bytes, *earlier_sizes])
        is_large = size >= evidence.warn_above or earlier_sizes or _is_much_of_a_peak(idle, holding, evidence)
        if is_large and not _may_be_a_leak(idle, evidence) and (backward := trains_beside(holding, evidence)):
            claimed |= sharers(part for part in snapshot.parts if index in part.holders)
            yield Claim(_finding(index, idle, size, backward, evidence), is_waste=True)


def _holdings_of(idle: IdleModel, snapshot: Snapshot) -> list[int]:
    """The indices of the paths to the model. The best name comes first: a global one, with the fewest steps."""
    holdings = snapshot.holdings
    indices = [
        index
        for index, holding in enumerate(holdings)
        if holding.identity == idle.identity and holding.is_model and holding.root.kind not in ("output", "temporary")
    ]
    return sorted(indices, key=lambda index: (holdings[index].root.kind != "global", len(holdings[index].steps)))


def _earlier_sizes(holding: Holding, evidence: Evidence) -> list[int]:
    """The sizes in earlier findings about the model, whose scans may have seen activations that are gone by now."""
    findings = (*evidence.seen_earlier, *evidence.earlier)
    return [finding.bytes or 0 for finding in findings if finding.rule == CODE and finding.holder == holding.path]


def _is_much_of_a_peak(idle: IdleModel, holding: Holding, evidence: Evidence) -> bool:
    """Where no scan has caught its activations, its share of the weights stands in for its share of those."""
    usage = evidence.memory.get(idle.device)
    peak_bytes = (usage.peak or 0) - (usage.after or 0) if usage and idle.gradient_bytes else 0
    all_weight_bytes = holding.weight_bytes + evidence.snapshot.optimized_bytes
    return peak_bytes * holding.weight_bytes > evidence.warn_above * all_weight_bytes


def _may_be_a_leak(idle: IdleModel, evidence: Evidence) -> bool:
    """Graphs alone, with no gradients, may be what another rule has already warned about."""
    return not idle.gradient_bytes and any(finding.severity == "warning" for finding in evidence.findings)


def _finding(index: int, idle: IdleModel, size: int, backward: Backward, evidence: Evidence) -> Finding:
    holding = evidence.snapshot.holdings[index]
    candidates = evidence.program.candidates(holding, evidence.snapshot.stack)
    made = next((candidate.place for candidate in candidates if candidate.place), None)
    return Finding(
        CODE,
        "note" if idle.is_training or size < evidence.warn_above else "warning",
        f"{named(holding)} takes gradients though no optimizer updates it,"
        f" which costs at least {format_size(size)} {on_device(idle.device)}",
        why=f"Nothing reads those gradients, and `eval()` does not switch them off. That is {_costs(idle, size)}.",
        bytes=size,
        device=idle.device,
        holder=holding.path,
        location=locate(made) if made else locate(backward.place, backward.node),
        fixes=(_fix(index, made, backward.place, evidence),),
        standing=bool(idle.gradient_bytes),
        function=function_of(holding),
    )


def _costs(idle: IdleModel, size: int) -> str:
    if activation_bytes := size - idle.gradient_bytes:
        activations = f"at least {format_size(activation_bytes)} of activations in each step"
    else:
        activations = "its activations in each step, of which no scan has the size"
    if idle.gradient_bytes:
        return f"{format_size(idle.gradient_bytes)} of gradients, and {activations}"
    return activations


def _fix(index: int, made: Place | None, backward: Place, evidence: Evidence) -> Fix:
    """Freezes the model just before the training, since a copy that is made of a frozen model would not learn."""
    holding = evidence.snapshot.holdings[index]
    title, line = f"Freeze `{holding.path}` with `requires_grad_(False)`", f"{holding.path}.requires_grad_(False)"
    in_place = [f"{line}.zero_grad()"] if holding.root.kind == "global" else []
    place = _start_of_training(holding, made, backward)
    try:
        if place is None or holding.root.module:
            raise CannotRewrite("the source does not show where its training begins")
        conditions = freezing.conditions(holding, place, evidence)
        if isinstance(place.stmt, ast.Expr) and not place.turns and place.stmt is backward.stmt:
            raise CannotRewrite("its forward pass comes first")
        draft = Draft(evidence)
        draft.at(place).insert_before(place.stmt, line)
        if failed_cell(evidence):
            return retry(draft, title, *conditions, first=in_place)
        return draft.fix(title, *conditions, holders=[index], in_place=in_place)
    except WouldChangeResults as refusal:
        return offer(title, refusal=refusal)
    except CannotRewrite as refusal:
        condition = doubt(f"they stay the same unless code that is still to run needs a graph from `{holding.path}`")
        return offer(title, condition, run="\n".join(in_place) or None, refusal=refusal)


def _start_of_training(holding: Holding, made: Place | None, backward: Place) -> Place | None:
    """The outermost statement around the backward pass that is in the model's scope and begins after it is made."""
    for place in reversed(list(backward.chain())):
        function = place.scope.function.name if place.scope.function else None
        if function == holding.root.function and (made is None or made.moment < place.moment):
            return place
    return None


RULE = Rule(CODE, check, WASTE, order=85)
