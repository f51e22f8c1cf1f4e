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
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.graph_cases import Case
from jupyter_gpumem.advisor.fixes.detach import Detacher, first_keeps
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.phrases import graph_finding
from jupyter_gpumem.advisor.rule import Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.model.report import Fix

CODE = "missing-detach"

_WHY = "The value is stored while still tied to its graph, so what `backward()` leaves of each step piles up."
_SUGGESTION = "Store only the tensors that you need, each as `.detach()` or `.item()`"


def check(evidence: Evidence) -> Iterator[Claim]:
    for case in evidence.graph_cases:
        lead = case.lead
        if lead.verdict != "beside-training" or not lead.piles_up:
            continue
        keep = first_keeps(evidence.program, lead)[0] if lead.keeps else None
        fix = _fix(case, evidence) if keep else Fix(_SUGGESTION, None, _condition(case))
        finding = graph_finding(CODE, "warning", case, evidence.snapshot, _WHY, [fix])
        yield Claim(replace(finding, location=locate(keep.place, keep.node) if keep else None), case.holders)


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
