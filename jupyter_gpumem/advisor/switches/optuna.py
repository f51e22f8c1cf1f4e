"""Optuna's switch that collects the garbage of each trial."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.account import account_of
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.arguments import replace_node, set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries.calls import running_call
from jupyter_gpumem.advisor.proof.commands import has_no_finalizer
from jupyter_gpumem.advisor.source.syntax import PATHS, argument, is_call_of, root_name
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, LiveCode, Switch
from jupyter_gpumem.model.facts.tasks import Study, task_of


def _collection(evidence: Evidence) -> AppliedSwitch | None:
    """Only where garbage fills the device. A trial that is too large by itself gains nothing from it."""
    study, account = task_of(evidence.facts.tasks, Study), account_of(evidence)
    if study is None or account is None or study.collects or not study.finished:
        return None
    garbage = sum(cycle.amounts.get(account.device, 0) for cycle in evidence.snapshot.cycles if cycle.way == "objects")
    if not account.could_be_blamed(garbage):
        return None
    rest = "run only the trials that are left" if study.was_empty else "note that a second try adds all its trials anew"
    return AppliedSwitch(
        title=f"have Optuna collect each trial's garbage, and {rest}",
        edit=lambda draft: _collect_after_trials(draft, study),
        conditions=[has_no_finalizer(evidence)],
    )


def _collect_after_trials(draft: Draft, study: Study) -> LiveCode:
    call = running_call(draft.evidence, lambda node: is_call_of(node, "optimize"), "the call of `optimize`")
    rewrite, owner = draft.at(call.place), getattr(call.node.func, "value", None)
    set_keyword(rewrite, call.node, "gc_after_trial", "True")
    count = argument(call.node, 1, "n_trials")
    if study.was_empty and count and isinstance(owner, PATHS):
        finished = rewrite.fresh_name("finished", draft.program.record.notebook.variables)
        draft.need(call.place, "optuna")
        counted = f"sum(trial.state != optuna.trial.TrialState.FAIL for trial in {ast.unparse(owner)}.trials)"
        rewrite.insert_before(call.place.stmt, f"{finished} = {counted}")
        replace_node(rewrite, count, f"{rewrite.operand(count)} - {finished}")
    # The study has the finished trials, so it must not be made anew.
    return LiveCode(changed=[root_name(owner)])


SWITCHES = (
    Switch(
        name="gc-after-trial",
        library="Optuna",
        written="study.optimize(objective, gc_after_trial=True)",
        saves="the models of earlier trials that wait for the garbage collector",
        cost="Only objects that no code can reach are freed, which takes a moment after each trial.",
        keeps_results=True,
        order=10,
        helps=("pile",),
        offer=_collection,
    ),
)
