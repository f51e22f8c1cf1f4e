"""The two sizes of `Dataset.map`: the rows that the function gets, and those whose results wait to be written."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.account import account_of
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import failed_step
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries.calls import running_call
from jupyter_gpumem.advisor.fixes.settings import set_argument
from jupyter_gpumem.advisor.proof.conditions import doubt
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import argument, is_call_of, last_name
from jupyter_gpumem.advisor.switches.row import BATCH, AppliedSwitch, Lowering, Switch
from jupyter_gpumem.model.facts.tasks import DatasetMap, task_of

_USUAL_SHARE = 8  # without a step to go by, the guess is this much smaller than what failed


def _set(draft: Draft, task: DatasetMap, name: str, size: int) -> None:
    def names_it(call: ast.Call) -> bool:
        """Of several in a chain, it is the one that applies the function that was running."""
        return is_call_of(call, task.method) and last_name(argument(call, 0, "function")) == task.function

    what = f"the call of `{task.method}`"
    try:
        call = running_call(draft.evidence, names_it, what)
    except CannotRewrite:
        call = running_call(draft.evidence, lambda node: is_call_of(node, task.method), what)
    set_argument(draft, call.node, call.place, name, size)


def _batch(evidence: Evidence) -> Lowering | None:
    task, step, account = task_of(evidence.facts.tasks, DatasetMap), failed_step(evidence), account_of(evidence)
    if task is None or task.batch is None or account is None:
        return None
    function = f"`{task.function}`" if task.function.isidentifier() else "the function"
    alone = doubt(
        f"they stay the same if {function} treats each row by itself, but padding to the longest row or joining rows"
        " depends on `batch_size`"
    )

    def to(size: int) -> AppliedSwitch:
        title = f"have `{task.method}` take {size:,} rows at a time"
        example = f"dataset.{task.method}(function, batched=True, batch_size={size})"
        return AppliedSwitch(
            title=title, edit=lambda draft: _set(draft, task, "batch_size", size), conditions=[alone], example=example
        )

    if step:
        most, guess = (task.batch * rows // step.batch for rows in (step.most, step.guess))
    else:  # at least the request that failed has to fit
        most = task.batch * account.limit // max(account.limit, account.requested, 1) or task.batch
        guess = most // _USUAL_SHARE
    most = min(task.batch - 1, max(1, most))
    return Lowering(name=BATCH, failed=task.batch, most=most, guess=max(1, min(guess, most)), to=to)


def _writer_batch(evidence: Evidence) -> Lowering | None:
    """Only results that come row by row wait. They do so as the function gave them, on the device too."""
    task = task_of(evidence.facts.tasks, DatasetMap)
    if task is None or task.waiting < 2:
        return None

    def to(size: int) -> AppliedSwitch:
        return AppliedSwitch(
            title=f"have `{task.method}` write its results after every {size:,} rows",
            edit=lambda draft: _set(draft, task, "writer_batch_size", size),
            example=f"dataset.{task.method}(function, writer_batch_size={size})",
        )

    guess = max(1, task.waiting // _USUAL_SHARE)
    return Lowering(
        name="number of rows between writes", failed=task.writer_batch, most=task.waiting - 1, guess=guess, to=to
    )


SWITCHES = (
    Switch(
        name="map-batch",
        library="datasets",
        written="dataset.map(function, batched=True, batch_size=100)",
        saves="what the function needs, in step with the rows that it gets",
        cost="The results stay the same if the function treats each row by itself.",
        keeps_results=None,
        order=18,
        helps=("batch", "result", "pile"),
        offer=_batch,
    ),
    Switch(
        name="writer-batch",
        library="datasets",
        written="dataset.map(function, writer_batch_size=100)",
        saves="the results that wait to be written",
        cost="The same rows are written, in smaller pieces.",
        keeps_results=True,
        order=10,
        helps=("result", "pile"),
        offer=_writer_batch,
    ),
)
