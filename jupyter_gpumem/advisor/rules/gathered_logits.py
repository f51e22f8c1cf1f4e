"""An evaluation keeps the whole output of every batch.

## Why it costs memory

With `compute_metrics`, transformers' `Trainer` collects the logits of the whole evaluation set on the device before it
calls that function. A language model has a score for each word of its vocabulary at each position, so a hundred short
texts can be several GiB. Each new batch is joined onto the rest, which for a moment takes twice as much. A smaller
evaluation batch does not help.

## Example

```python
def compute_metrics(result):
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}

Trainer(model=model, args=args, eval_dataset=data, compute_metrics=compute_metrics).evaluate()
```

## Fix

Reduce each batch as it comes, and take the `argmax` out of `compute_metrics`:

```python
Trainer(..., preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))
```

If the metrics need the whole logits, `eval_accumulation_steps=1` moves each batch to RAM. That is offered only where
they fit there.

## When results change

The metrics stay the same: where batches differ in length, the edit's `.clip(min=0)` turns their padding into the 0
that `argmax` gave there. `predict()` then gives the predicted ids in place of logits.

## False alarms

On a cell that succeeded, the size is that of the cell's peak, and the rule speaks only for a model with an output for
each word. A loop of your own that collects outputs is a [growing-container](growing-container.md).
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.program import location_of
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import is_call_of, nodes_of
from jupyter_gpumem.advisor.switches.table import fixes_for
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.facts.jobs import Evaluation
from jupyter_gpumem.model.facts.values import Trainer
from jupyter_gpumem.model.report import Finding, Severity
from jupyter_gpumem.model.sizes import format_size, on_device
from jupyter_gpumem.sizing.cards import FULL_SHARE
from jupyter_gpumem.sizing.steps import logit_bytes

CODE = "gathered-logits"

_WHY = (
    "The `Trainer` keeps the logits of every batch until the evaluation ends, and joins each new batch onto a copy of"
    " the rest. A smaller batch would not help."
)


def check(evidence: Evidence) -> Iterator[Claim]:
    if isinstance(job := evidence.facts.job, Evaluation):
        yield from _after_failure(evidence, job)
    elif evidence.snapshot.failure is None:
        yield from _after_peak(evidence)


def _after_failure(evidence: Evidence, job: Evaluation) -> Iterator[Claim]:
    device, gathered = evidence.failed_device or "", job.gathered
    usage = evidence.memory.get(device)
    if usage is None or not usage.limit or not gathered.shape or not gathered.shape[0]:
        return
    rows = max(job.rows or 0, gathered.shape[0])
    size, shape = gathered.bytes * rows // gathered.shape[0], [rows, *gathered.shape[1:]]
    missing = (usage.metered or 0) - gathered.bytes + 2 * size - FULL_SHARE * usage.limit
    if 10 * size < usage.limit or (job.rows and missing <= 0 and 4 * gathered.bytes < usage.limit):
        return
    amount = f"{'' if job.rows else 'at least '}{format_size(size)}"
    message = (
        f"The evaluation gathers logits of shape {shape}, which is {amount}, and twice that does not fit"
        f" {on_device(device)}"
    )
    fixes = tuple(fixes_for(evidence, "logits"))
    piles = {at: holding for at, holding in enumerate(evidence.snapshot.holdings) if holding.root.function == "evaluation_loop"}
    so_far = max(gathered.bytes, sum(pile.owned.get(device, 0) for pile in piles.values()))
    finding = Finding(CODE, "warning", message, _WHY, so_far, device, location=evidence.failed_line, fixes=fixes)
    shortfall = None if 4 * so_far >= usage.limit else max(1, round(missing))  # a small pile is yet to grow
    yield Claim(replace(finding, standing=False), frozenset(piles), shortfall=shortfall)


def _after_peak(evidence: Evidence) -> Iterator[Claim]:
    variables = evidence.facts.notebook
    trainers = {path: variable for path, variable in variables.items() if isinstance(variable, Trainer) and variable.gathers}
    parsed = parse(evidence.cells[-1].text) if trainers else None
    calls = nodes_of(ast.Call, parsed.tree) if parsed else []
    for call in (
        call for call in calls if is_call_of(call, "evaluate", "predict") and isinstance(call.func, ast.Attribute)
    ):
        trainer = trainers.get(ast.unparse(getattr(call.func, "value", call)))
        model = trainer and trainer.model
        if not model or not logit_bytes(model, 1) or any(is_call_of(call, "train") for call in calls):
            continue
        device = main_device(model.on)
        usage = evidence.memory.get(device)
        size = (usage.peak or 0) - (usage.after or 0) if usage else 0
        if size >= 2 * evidence.warn_above:
            fixes = tuple(fixes_for(evidence, "logits"))
            severity: Severity = "warning" if fixes[0].edits and size >= 4 * evidence.warn_above else "note"
            message = (
                f"The evaluation gathered all its logits, and took {format_size(size)} {on_device(device)} at its peak"
            )
            location = location_of(evidence.cells[-1], call.lineno)
            yield Claim(
                Finding(CODE, severity, message, _WHY, size, device, None, location, fixes=fixes, standing=False)
            )
            return


RULE = Rule(CODE, check, Cause("outputs", piles_up=True), order=68, while_running=False)
