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

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.program import location_of
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import is_call_of, nodes_of
from jupyter_gpumem.advisor.switches.table import fixes_for
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.facts.jobs import Evaluation
from jupyter_gpumem.model.facts.values import Model, Trainer
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.report import Finding
from jupyter_gpumem.model.sizes import format_size, on_device
from jupyter_gpumem.sizing.cards import FULL_SHARE
from jupyter_gpumem.sizing.steps import logit_bytes

CODE = "gathered-logits"

_LEAST_SHARE = 1 / 10  # of the device, that the logits of the whole evaluation must take
_PILE_SHARE = 1 / 4  # of the device; logits that have gathered so far and take less are yet to grow
_NOTE_FACTOR = 2  # times `warn_above`, from which the peak of a cell that succeeded gets a note
_WARNING_FACTOR = 4  # and from which it gets a warning, if there is an edit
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
    full_bytes = gathered.bytes * rows // gathered.shape[0]
    if full_bytes < _LEAST_SHARE * usage.limit:
        return
    # Joining the last batch onto the rest takes the logits twice.
    missing_bytes = (usage.metered or 0) - gathered.bytes + 2 * full_bytes - FULL_SHARE * usage.limit
    would_fit = job.rows and missing_bytes <= 0
    if would_fit and gathered.bytes < _PILE_SHARE * usage.limit:
        return

    shape = [rows, *gathered.shape[1:]]
    amount = format_size(full_bytes) if job.rows else f"at least {format_size(full_bytes)}"
    piles = _held_by_evaluation_loop(evidence)
    bytes_so_far = max(gathered.bytes, sum(pile.owned.get(device, 0) for pile in piles.values()))
    finding = Finding(
        CODE,
        "warning",
        f"The evaluation gathers logits of shape {shape}, which is {amount}, and twice that does not fit"
        f" {on_device(device)}",
        why=_WHY,
        bytes=bytes_so_far,
        device=device,
        location=evidence.failed_line,
        fixes=tuple(fixes_for(evidence, "logits")),
        standing=False,
    )
    is_pile = bytes_so_far >= _PILE_SHARE * usage.limit
    yield Claim(finding, frozenset(piles), shortfall=None if is_pile else max(1, round(missing_bytes)))


def _held_by_evaluation_loop(evidence: Evidence) -> dict[int, Holding]:
    holdings = enumerate(evidence.snapshot.holdings)
    return {index: holding for index, holding in holdings if holding.root.function == "evaluation_loop"}


def _after_peak(evidence: Evidence) -> Iterator[Claim]:
    for call, model in _evaluations(evidence):
        device = main_device(model.on)
        usage = evidence.memory.get(device)
        size = (usage.peak or 0) - (usage.after or 0) if usage else 0
        if size < _NOTE_FACTOR * evidence.warn_above:
            continue
        fixes = tuple(fixes_for(evidence, "logits"))
        finding = Finding(
            CODE,
            "warning" if fixes[0].edits and size >= _WARNING_FACTOR * evidence.warn_above else "note",
            f"The evaluation gathered all its logits, and took {format_size(size)} {on_device(device)} at its peak",
            why=_WHY,
            bytes=size,
            device=device,
            location=location_of(evidence.cells[-1], call.lineno),
            fixes=fixes,
            standing=False,
        )
        yield Claim(finding)
        return


def _evaluations(evidence: Evidence) -> Iterator[tuple[ast.Call, Model]]:
    """Each call in this cell with which a `Trainer` gathers a language model's logits, and that model."""
    variables = evidence.facts.notebook.items()
    trainers = {path: variable for path, variable in variables if isinstance(variable, Trainer) and variable.gathers}
    if not trainers or (parsed := parse(evidence.cells[-1].text)) is None:
        return
    calls = nodes_of(ast.Call, parsed.tree)
    if any(is_call_of(call, "train") for call in calls):
        return  # the peak may be that of the training
    for call in calls:
        if is_call_of(call, "evaluate", "predict") and isinstance(call.func, ast.Attribute):
            trainer = trainers.get(ast.unparse(call.func.value))
            if trainer and trainer.model and logit_bytes(trainer.model, 1):
                yield call, trainer.model


RULE = Rule(CODE, check, Cause("outputs", piles_up=True), order=68, while_running=False)
