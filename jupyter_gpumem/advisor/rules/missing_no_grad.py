"""Outputs are kept with their autograd graphs, and no backward pass ever uses them.

## Why it costs memory

Unless it is told otherwise, torch saves the intermediate results of every forward pass, in case you call `backward()`.
They live as long as the output does, or anything computed from it. An embedding of 3 KiB can keep 70 MiB alive.
`model.eval()` does not switch this off, and neither does `.cpu()`.

## Example

```python
vectors = []
for batch in batches:
    vectors.append(model(batch))
```

## Fix

```python
vectors = []
with torch.no_grad():
    for batch in batches:
        vectors.append(model(batch))
```

If the loop also trains, only the statements that evaluate are wrapped. Where even those may need gradients, the fix is
`.detach()` on the value that is kept.

## When results change

The numbers stay the same, to rounding. You can no longer call `backward()` on them, so there is no edit if the code
reads their `.grad` or puts a hook on them. If it only asks whether they have a graph, the fix says "no" and names that
line. A note says "unknown" where the run shows a sign that `backward()` is due, and names the sign.

## False alarms

The advisor cannot read a cell that you have not run yet. If a later cell calls `backward()` on these outputs, they are
needed. The graph of a single forward pass is therefore only a note, unless the model is in `eval()` mode and either
nothing trains it or the code reads an answer from the output, as with `argmax` or `.item()`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.graph_cases import Case
from jupyter_gpumem.advisor.fixes.detach import detach_where_kept, store_gradients_too
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.no_grad import switch_off_gradients, wrap_statement
from jupyter_gpumem.advisor.fixes.retry import retry
from jupyter_gpumem.advisor.fixes.steps import freeing
from jupyter_gpumem.advisor.flow.values import freeze, upstream
from jupyter_gpumem.advisor.phrases import graph_finding
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.proof.gradients import no_backward_is_due
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.unfinished_list import unfinished_list
from jupyter_gpumem.model.report import Fix

CODE = "missing-no-grad"

_FEW = 3
_TITLE = "Run the model under `torch.no_grad()`"
_WHY = "Each output keeps all the intermediate results of its forward pass, for a backward pass that never runs."
_WHY_IF_UNSURE = "It keeps the intermediate results of a forward pass, which only `backward()` needs."


def check(evidence: Evidence) -> Iterator[Claim]:
    if (lost := unfinished_list(evidence)) and lost.items == "unused graphs":
        why = "Each item keeps all the intermediate results of its forward pass, and no code so far runs backward."
        yield Claim(lost.finding(CODE, why, _fix_of_failed(evidence, lost.stop.statement)))
    for case in evidence.graph_cases:
        if case.lead.verdict != "unused":
            continue
        is_certain = _is_inference(case, evidence)
        if not is_certain and evidence.snapshot.running:
            continue
        fixes = _fixes(case, evidence, is_certain)
        why = _WHY if is_certain and fixes[0].keeps_results else _WHY_IF_UNSURE
        finding = graph_finding(CODE, "warning" if is_certain else "note", case, evidence.snapshot, why, fixes)
        yield Claim(finding, case.holders)


def _is_inference(case: Case, evidence: Evidence) -> bool:
    """Whether it is settled that no backward is to come, in the rest of the cell or in the next."""
    lead, facts, program = case.lead, case.lead.facts, evidence.program
    if lead.trace is None or lead.origin is None:
        return False
    held = [store for keep in lead.keeps for store in keep.stores] or [lead.trace.start]
    handed_on = any((store.origin or store) in program.escaped for store in held)
    if (handed_on or not program.record.complete) and evidence.is_unfinished(lead.holding):
        return False
    set_for_inference = facts.training is False and not (facts.scalar or facts.hooked or facts.input_gradients)
    if lead.keeps:
        # The next cell may well train on a few passes, or on the loss of steps that are chained by their state.
        is_one_step = (facts.chained and facts.scalar) or (facts.optimized and (facts.passes or _FEW + 1) <= _FEW)
        return not (is_one_step and facts.training)
    if lead.turn and not lead.origin.scope.supposed:
        # Earlier turns were dropped without a backward. Beside training, such a pass is a teacher's or a generator's.
        return (
            not program.backwards_in(lead.turn.loop) and (facts.passes == 1 or not facts.chained) and _is_rebuilt(case)
        )
    if not set_for_inference or any(member.facts.scalar for member in case.members):
        return False
    is_read_out = any((forward.origin or forward) in program.read_out for forward in lead.forwards)
    if evidence.snapshot.running:  # the end of the cell will judge a graph that is still there
        variables = map(freeze, program.record.notebook.variables.values())
        return is_read_out and set(lead.forwards).isdisjoint(upstream(variables))
    return is_read_out or not (facts.optimized or any(not backward.supposed for backward in program.record.backwards))


def _is_rebuilt(case: Case) -> bool:
    """A loop over a model's layers makes one pass in all. A loop over batches makes a new one in each turn."""
    return not (case.lead.trace and case.lead.trace.keeps and not case.lead.trace.keeps[0].place.scope.in_model)


def _fix_of_failed(evidence: Evidence, statement: ast.stmt) -> Fix:
    try:
        draft = Draft(evidence)
        wrap_statement(draft, statement)
        return retry(draft, _TITLE)
    except CannotRewrite as refusal:
        return offer(_TITLE, doubt("they stay the same if nothing in the block needs gradients"), refusal=refusal)


def _fixes(case: Case, evidence: Evidence, is_certain: bool) -> list[Fix]:
    """`no_grad` saves the most. Where it is not proved, `.detach()` comes first, since that touches nothing else."""
    name = f"`{case.holder}`" if case.holder else "these values"
    is_due = [] if is_certain else [no_backward_is_due(name, case.lead)]
    try:
        draft = Draft(evidence)
        switch_off_gradients(draft, case.members, name)
        draft.conditions += is_due
        fixes = [draft.fix(_TITLE, holders=case.holders)]
        if all(condition.holds for condition in draft.conditions if condition not in is_due):
            return fixes
    except CannotRewrite as refusal:
        title = f"Compute {name} inside `with torch.no_grad():`, and leave any training outside that block"
        condition = doubt("they stay the same if nothing in the block needs gradients")
        fixes = [offer(title, condition, run=freeing(evidence, case.holders), refusal=refusal)]
    try:
        draft = Draft(evidence)
        holders = detach_where_kept(draft, case.members, name)
        draft.conditions += is_due
        fixes.insert(0, draft.fix("Keep the values without their graph, with `.detach()`", holders=holders))
    except WouldChangeResults as refusal:
        return fixes if fixes[0].edits else [store_gradients_too(refusal)]
    except CannotRewrite:
        pass
    return fixes


RULE = Rule(CODE, check, LEAK)
