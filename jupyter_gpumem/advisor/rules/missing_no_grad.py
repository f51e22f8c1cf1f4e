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
from jupyter_gpumem.advisor.analyses.graph_cases import Case, Member
from jupyter_gpumem.advisor.fixes.detach import detach_where_kept, store_gradients_too
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.no_grad import switch_off_gradients, wrap_statement
from jupyter_gpumem.advisor.fixes.retry import retry
from jupyter_gpumem.advisor.fixes.steps import freeing
from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.flow.values import Value, freeze, upstream
from jupyter_gpumem.advisor.phrases import graph_finding
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.proof.gradients import no_backward_is_due
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.unfinished_list import unfinished_list
from jupyter_gpumem.model.holdings import GraphFacts
from jupyter_gpumem.model.report import Fix

CODE = "missing-no-grad"

_MOST_PASSES_OF_A_STEP = 3
_TITLE = "Run the model under `torch.no_grad()`"
_WHY = "Each output keeps all the intermediate results of its forward pass, for a backward pass that never runs."
_WHY_IF_UNSURE = "It keeps the intermediate results of a forward pass, which only `backward()` needs."
_IF_NO_GRADIENTS = doubt("they stay the same if nothing in the block needs gradients")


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
        fixes = _fixes(case, evidence, is_certain=is_certain)
        why = _WHY if is_certain and fixes[0].keeps_results else _WHY_IF_UNSURE
        finding = graph_finding(CODE, "warning" if is_certain else "note", case, evidence.snapshot, why, fixes)
        yield Claim(finding, case.holders)


def _is_inference(case: Case, evidence: Evidence) -> bool:
    """Whether it is settled that no backward pass is to come, in the rest of the cell or in the next."""
    lead, program = case.lead, evidence.program
    if lead.trace is None or lead.origin is None:
        return False
    stores = [store for keep in lead.keeps for store in keep.stores] or [lead.trace.start]
    if _may_reach_unseen_code(stores, program) and evidence.is_unfinished(lead.holding):
        return False
    if lead.keeps:
        return not _may_be_one_training_step(lead.facts)
    if lead.turn and not lead.origin.scope.supposed:
        # Earlier turns were dropped without a backward. Beside training, such a pass is a teacher's or a generator's.
        return not program.backwards_in(lead.turn.loop) and _is_new_in_each_turn(lead)
    return _is_set_for_inference(case) and _shows_no_training(lead, evidence)


def _may_reach_unseen_code(stores: list[Value], program: Program) -> bool:
    return any((store.origin or store) in program.escaped for store in stores) or not program.record.complete


def _may_be_one_training_step(facts: GraphFacts) -> bool:
    """The next cell may well train on a few passes, or on the loss of steps that are chained by their state."""
    if not facts.training:
        return False
    if facts.chained and facts.scalar:
        return True
    return facts.optimized and 0 < (facts.passes or 0) <= _MOST_PASSES_OF_A_STEP


def _is_new_in_each_turn(lead: Member) -> bool:
    """A loop over a model's layers makes one pass in all. A loop over batches makes a new one in each turn."""
    if lead.facts.chained and lead.facts.passes != 1:
        return False
    keeps = lead.trace.keeps if lead.trace else []
    return not keeps or keeps[0].place.scope.in_model


def _is_set_for_inference(case: Case) -> bool:
    """Whether the model is in `eval()` mode, and no loss, hook or input hints that gradients are wanted."""
    facts = case.lead.facts
    if facts.training is not False or facts.hooked or facts.input_gradients:
        return False
    return not any(member.facts.scalar for member in case.members)


def _shows_no_training(lead: Member, evidence: Evidence) -> bool:
    """Whether the code reads an answer from the output, as with `argmax`, or else nothing is trained at all."""
    program = evidence.program
    is_read_out = any((forward.origin or forward) in program.read_out for forward in lead.forwards)
    if evidence.snapshot.running:  # the end of the cell will judge a graph that is still there
        variables = map(freeze, program.record.notebook.variables.values())
        return is_read_out and set(lead.forwards).isdisjoint(upstream(variables))
    if is_read_out:
        return True
    return not lead.facts.optimized and all(backward.supposed for backward in program.record.backwards)


def _fix_of_failed(evidence: Evidence, statement: ast.stmt) -> Fix:
    try:
        draft = Draft(evidence)
        wrap_statement(draft, statement)
        return retry(draft, _TITLE)
    except CannotRewrite as refusal:
        return offer(_TITLE, _IF_NO_GRADIENTS, refusal=refusal)


def _fixes(case: Case, evidence: Evidence, *, is_certain: bool) -> list[Fix]:
    """`no_grad` saves the most. Where it is not proved, `.detach()` comes first, since that touches nothing else."""
    name = f"`{case.holder}`" if case.holder else "these values"
    # For a note, each edit also depends on there being no sign of a backward pass to come.
    no_backward_due = [] if is_certain else [no_backward_is_due(name, case.lead)]
    try:
        draft = Draft(evidence)
        switch_off_gradients(draft, case.members, name)
        draft.conditions += no_backward_due
        fixes = [draft.fix(_TITLE, holders=case.holders)]
        if all(condition.holds for condition in draft.conditions if condition not in no_backward_due):
            return fixes
    except CannotRewrite as refusal:
        title = f"Compute {name} inside `with torch.no_grad():`, and leave any training outside that block"
        fixes = [offer(title, _IF_NO_GRADIENTS, run=freeing(evidence, case.holders), refusal=refusal)]
    try:
        draft = Draft(evidence)
        holders = detach_where_kept(draft, case.members, name)
        draft.conditions += no_backward_due
        fixes.insert(0, draft.fix("Keep the values without their graph, with `.detach()`", holders=holders))
    except WouldChangeResults as refusal:
        return fixes if fixes[0].edits else [store_gradients_too(refusal)]
    except CannotRewrite:
        pass
    return fixes


RULE = Rule(CODE, check, LEAK)
