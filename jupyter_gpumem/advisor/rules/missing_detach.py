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

They stay the same if no backward pass goes through the stored value. A detached tensor has no `.grad`, so there is no
edit where the code reads that from the stored value. The fix says "unknown" and names the line where code that the
advisor cannot follow gets the value, or where `retain_grad()` keeps a gradient that nothing has read yet.

## False alarms

A later cell may want gradients of the stored values, as in meta-learning with `retain_graph=True`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.graph_cases import Case
from jupyter_gpumem.advisor.fixes.detach import detach_where_kept, first_keeps, store_gradients_too
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.steps import freeing
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.phrases import graph_finding
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule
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
        finding = graph_finding(CODE, "warning", case, evidence.snapshot, _WHY, [_fix(case, evidence)])
        yield Claim(replace(finding, location=locate(keep.place, keep.node) if keep else None), case.holders)


def _fix(case: Case, evidence: Evidence) -> Fix:
    try:
        if not case.lead.keeps:
            raise CannotRewrite("the source does not show the line that stores them")
        draft = Draft(evidence)
        holders = detach_where_kept(draft, case.members, f"`{case.holder}`" if case.holder else "these values")
        return draft.fix("Store the value without its graph, with `.detach()`", holders=holders)
    except WouldChangeResults as refusal:
        return store_gradients_too(refusal)
    except CannotRewrite as refusal:
        condition = doubt(f"they stay the same unless a backward pass goes through `{case.holder}`")
        return offer(_SUGGESTION, condition, run=freeing(evidence, case.holders), refusal=refusal)


RULE = Rule(CODE, check, LEAK)
