"""Training code stores or sums a tensor that is still tied to the autograd graph.

## Why it costs memory

A loss is one number, but it refers to the whole graph that computed it. `backward()` frees the tensors that the graph
saved, and only along the path that it takes. The graph's nodes stay, and so do the tensors of any side branch, any
input that asks for gradients, and everything if you pass `retain_graph=True`. A list or a running sum keeps all that
for every step.

## Example

```python
for batch in batches:
    loss = compute_loss(batch)
    loss.backward()
    optimizer.step()
    total += loss
```

## Fix

```python
    total += loss.detach()
```

`loss.item()` works too. It gives a Python number, and on a GPU it waits for the step to finish.

## When results change

They do not: the edit is offered only where no backward pass goes through the stored value.

## False alarms

A later cell may want gradients of the stored values, as in meta-learning with `retain_graph=True`.
"""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.graph_cases import Case
from jupyter_gpumem.advisor.fixes.detach import Detacher, first_keeps
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.phrases import holds_graph
from jupyter_gpumem.advisor.rule import Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.report import Finding, Fix

CODE = "missing-detach"

_SUGGESTION = "Store only the tensors that you need, each as `.detach()` or `.item()`"


def check(evidence: Evidence) -> Iterator[Claim]:
    for case in evidence.graph_cases:
        lead = case.lead
        if lead.verdict != "beside-training" or not lead.piles_up:
            continue
        keep = first_keeps(evidence.program, lead)[0] if lead.keeps else None
        finding = Finding(
            CODE,
            "warning",
            holds_graph(case, evidence.snapshot),
            "The value is stored while still tied to its graph, so what `backward()` leaves of each step piles up.",
            case.bytes,
            main_device(case.amounts),
            case.holder,
            locate(keep.place, keep.node) if keep else None,
            fixes=(_fix(case, evidence) if keep else Fix(_SUGGESTION, None, _condition(case)),),
        )
        yield Claim(finding, case.holders)


def _fix(case: Case, evidence: Evidence) -> Fix:
    reason = f"no backward pass goes through `{case.holder}`"
    draft = Draft(evidence.program, evidence.snapshot)
    detacher = Detacher(draft)
    try:
        for member in case.members:
            if member.keeps:
                detacher.cut(member)
        return draft.fix("Store the value without its graph, with `.detach()`", True, reason, case.holders)
    except CannotRewrite:
        return Fix(_SUGGESTION, True, reason)


def _condition(case: Case) -> str:
    return f"they stay the same unless a backward pass goes through `{case.holder}`"


RULE = Rule(CODE, check)
