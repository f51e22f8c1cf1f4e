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
from jupyter_gpumem.model.holdings import Holding, IdleModel
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "unfrozen-model"


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot, taken = evidence.snapshot, set[int]()
    for idle in sorted(snapshot.idle_models, key=lambda idle: -idle.gradient_bytes - idle.graph_bytes):
        names = [(at, holding) for at, holding in enumerate(snapshot.holdings) if holding.identity == idle.identity and _is_named(holding)]
        if not names or not taken.isdisjoint(at for at, _ in names):
            continue
        at, holding = min(names, key=lambda entry: (entry[1].root.kind != "global", len(entry[1].steps)))
        earlier = (*evidence.seen_earlier, *evidence.earlier)
        seen = [finding.bytes or 0 for finding in earlier if (finding.rule, finding.holder) == (CODE, holding.path)]
        size = max([idle.gradient_bytes + idle.graph_bytes, *seen])
        is_large = size >= evidence.warn_above or bool(seen) or _is_much_of_a_peak(idle, holding, evidence)
        is_a_leak = not idle.gradient_bytes and any(finding.severity == "warning" for finding in evidence.findings)
        if is_large and not is_a_leak and (backward := trains_beside(holding, evidence)):
            taken.update(other for part in snapshot.parts if at in part.holders for other in part.holders)
            yield Claim(_finding(at, idle, size, backward, evidence), is_waste=True)


def _is_much_of_a_peak(idle: IdleModel, holding: Holding, evidence: Evidence) -> bool:
    """Where no scan has caught its activations, its share of the weights stands in for its share of those."""
    usage = evidence.memory.get(idle.device)
    peak = (usage.peak or 0) - (usage.after or 0) if usage and idle.gradient_bytes else 0
    return peak * holding.weight_bytes > evidence.warn_above * (
        holding.weight_bytes + evidence.snapshot.optimized_bytes
    )


def _is_named(holding: Holding) -> bool:
    return holding.is_model and holding.root.kind != "output" and holding.root.kind != "temporary"


def _finding(at: int, idle: IdleModel, size: int, backward: Backward, evidence: Evidence) -> Finding:
    holding, program = evidence.snapshot.holdings[at], evidence.program
    made = next(
        (candidate for candidate in program.candidates(holding, evidence.snapshot.stack) if candidate.place), None
    )
    activations = size - idle.gradient_bytes
    shares = [f"{format_size(idle.gradient_bytes)} of gradients"] * bool(idle.gradient_bytes)
    shares += (
        [f"at least {format_size(activations)} of activations in each step"]
        if activations
        else ["its activations in each step, of which no scan has the size"]
    )
    return Finding(
        CODE,
        "note" if idle.is_training or size < evidence.warn_above else "warning",
        f"{named(holding)} takes gradients though no optimizer updates it,"
        f" which costs at least {format_size(size)} {on_device(idle.device)}",
        f"Nothing reads those gradients, and `eval()` does not switch them off. That is {', and '.join(shares)}.",
        size,
        idle.device,
        holding.path,
        locate(made.place) if made and made.place else locate(backward.place, backward.node),
        fixes=(_fix(at, backward.place, evidence),),
        standing=bool(idle.gradient_bytes),
        function=function_of(holding),
    )


def _fix(at: int, backward: Place, evidence: Evidence) -> Fix:
    """Just before the training, since a copy that is made of the model after its freezing would not learn."""
    holding = evidence.snapshot.holdings[at]
    title, line = f"Freeze `{holding.path}` with `requires_grad_(False)`", f"{holding.path}.requires_grad_(False)"
    in_place = [f"{line}.zero_grad()"] * (holding.root.kind == "global")
    chain = [around for around in backward.chain() if (around.scope.function and around.scope.function.name) == holding.root.function]
    stores = [
        candidate.place
        for candidate in evidence.program.candidates(holding, evidence.snapshot.stack)
        if candidate.place
    ]
    place = next((around for around in reversed(chain) if all(store.moment < around.moment for store in stores[:1])), None)
    try:
        if place is None or holding.root.module:
            raise CannotRewrite("the source does not show where its training begins")
        conditions = freezing.conditions(holding, place, evidence)
        if isinstance(place.stmt, ast.Expr) and not place.turns and place.stmt is backward.stmt:
            raise CannotRewrite("its forward pass comes first")
        (draft := Draft(evidence)).at(place).insert_before(place.stmt, line)
        if failed_cell(evidence):
            return retry(draft, title, *conditions, first=in_place)
        return draft.fix(title, *conditions, holders=[at], in_place=in_place)
    except WouldChangeResults as refusal:
        return offer(title, refusal=refusal)
    except CannotRewrite as refusal:
        condition = doubt(f"they stay the same unless code that is still to run needs a graph from `{holding.path}`")
        return offer(title, condition, run="\n".join(in_place) or None, refusal=refusal)


RULE = Rule(CODE, check, WASTE, order=85)
