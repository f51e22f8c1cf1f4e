"""Gathers the rows, and turns those that apply to a failure into fixes."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from jupyter_gpumem.advisor import switches
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import MeasuredStep, failed_step
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.retry import retry
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.phrases import sentence
from jupyter_gpumem.advisor.proof.conditions import Condition, suggest
from jupyter_gpumem.advisor.proof.switches import of_the_switch_itself
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.switches.row import (
    BATCH,
    PART,
    VALIDATION_BATCH,
    AppliedSwitch,
    LiveCode,
    Lowering,
    Need,
    Switch,
)
from jupyter_gpumem.advisor.trials import Size
from jupyter_gpumem.model.facts.tasks import is_batched_by_library
from jupyter_gpumem.model.report import Fix

_BATCHES = (BATCH, VALIDATION_BATCH, PART)


class _Refused(NamedTuple):
    row: Switch
    offer: AppliedSwitch | Lowering
    reason: CannotRewrite | None  # None for a change that never has an edit


@cache
def all_switches() -> tuple[Switch, ...]:
    """From the least change to the most."""
    found = pkgutil.walk_packages(switches.__path__, f"{switches.__name__}.")
    modules = (importlib.import_module(module.name) for module in found)
    rows = (row for module in modules for row in getattr(module, "SWITCHES", ()))
    return tuple(sorted(rows, key=lambda row: (row.order, row.name)))


def fixes_for(evidence: Evidence, need: Need) -> list[Fix]:
    """In the table's order, but first those with code that are likely to be enough, and last those in words."""
    offers = [(row, offer) for row in all_switches() if need in row.helps and (offer := row.offer(evidence))]
    likely: list[Fix] = []
    doubtful: list[Fix] = []
    refused: list[_Refused] = []
    lowered: set[str] = set()  # each number is lowered by one row only
    for row, offer in offers:
        if isinstance(offer, Lowering) and (offer.name in lowered or offer.most < offer.least):
            continue
        try:
            fix = _with_code(evidence, row, offer)
        except CannotRewrite as refusal:
            refused.append(_Refused(row, offer, refusal if _shown(offer).edit else None))
            continue
        if isinstance(offer, Lowering):
            lowered.add(offer.name)
        if _is_doubtful(evidence, offer, fix):
            doubtful.append(fix)
        else:
            likely.append(fix)
    if PART in lowered:
        lowered.add(BATCH)
    return [*likely, *doubtful, *_suggestions(evidence, refused, lowered)]


def _suggestions(evidence: Evidence, refused: list[_Refused], lowered: set[str]) -> list[Fix]:
    """For the rows whose edit cannot be written. `lowered` has the numbers that a fix lowers already, and grows."""
    fixes = []
    for row, offer, reason in refused:
        if _shown(offer).needs_edit or (isinstance(offer, Lowering) and offer.name in lowered):
            continue
        fixes.append(_in_words(evidence, row, offer, reason))
        if isinstance(offer, Lowering):
            lowered.add(offer.name)
    return fixes


def _is_doubtful(evidence: Evidence, offer: AppliedSwitch | Lowering, fix: Fix) -> bool:
    """Whether the fix would drop results, or by its own guess is not enough with any batch that a row can write."""
    step, trial = failed_step(evidence), evidence.trials.of(fix)
    if step is None:
        return False
    if isinstance(offer, Lowering):
        gives_fewer = not step.trains and step.setting is not None and step.setting.counts_results
        return offer.name == BATCH and gives_fewer
    if offer.batch is None:
        return False
    return offer.batch == 0 if trial and trial.size else offer.batch < step.batch


def suggested_batch(evidence: Evidence, step: MeasuredStep, fixes: Sequence[Fix]) -> int | None:
    """The number that the first of those fixes has in its edit, or else the one that their words have."""
    trial = evidence.trials.of(fixes[0]) if fixes else None
    if trial and trial.size and trial.size.name in _BATCHES:
        return trial.size.guess if trial.size.guess < trial.size.failed else None
    if trial or not step.most or is_batched_by_library(evidence.facts.tasks):
        return None
    return step.guess


def _shown(offer: AppliedSwitch | Lowering) -> AppliedSwitch:
    return offer.to(offer.guess) if isinstance(offer, Lowering) else offer


def _in_words(evidence: Evidence, row: Switch, offer: AppliedSwitch | Lowering, refusal: CannotRewrite | None) -> Fix:
    change = _shown(offer)
    fix = suggest(
        sentence(change.title),
        *(change.conditions or [_what_the_row_says(row)]),
        run=FREE if evidence.snapshot.failure else None,
        refusal=refusal,
        example=row.written if change.example is None else change.example,
    )
    return _called_a_guess(fix, offer) if isinstance(offer, Lowering) else fix


def _called_a_guess(fix: Fix, size: Size | Lowering) -> Fix:
    """Not for a smaller batch, which the finding's own message calls a guess."""
    if size.guess == size.failed or (size.name in _BATCHES and size.most < size.failed):
        return fix
    return replace(fix, remark=f"The {size.guess:,} is a guess. {fix.remark}".strip())


def _with_code(evidence: Evidence, row: Switch, offer: AppliedSwitch | Lowering) -> Fix:
    if isinstance(offer, Lowering):
        size = Size(
            name=offer.called or offer.name,
            failed=offer.failed,
            most=offer.most,
            guess=offer.guess,
            least=offer.least,
            fix_for=lambda number: _written(evidence, row, [offer.to(number)]),
        )
        return _called_a_guess(evidence.trials.sized(size), size)
    batch = _batch_to_lower(evidence) if offer.edit and offer.batch is not None else None
    if batch is None or offer.batch is None or batch.failed == 1:
        return _written(evidence, row, [offer])

    def with_batch(number: int) -> Fix:
        return _written(evidence, row, [offer, batch.to(number)] if number < batch.failed else [offer])

    # With the switch on, the failed run does not rule out even its own batch.
    guess = max(batch.least, min(offer.batch, batch.failed))
    size = Size(
        name=batch.name, failed=batch.failed, most=batch.failed, guess=guess, least=batch.least, fix_for=with_batch
    )
    return _called_a_guess(evidence.trials.sized(size), size)


def _batch_to_lower(evidence: Evidence) -> Lowering | None:
    """The first row for the batch size whose edit can be written."""
    for row in all_switches():
        offer = row.offer(evidence) if "batch" in row.helps else None
        if not isinstance(offer, Lowering) or offer.name not in _BATCHES:
            continue
        try:
            _edit(Draft(evidence), offer.to(offer.guess))
        except CannotRewrite:
            continue
        return offer
    return None


def _written(evidence: Evidence, row: Switch, changes: Sequence[AppliedSwitch]) -> Fix:
    """The first change is the row's own."""
    draft = Draft(evidence)
    live = _edit(draft, changes[0])
    if not draft.conditions:
        draft.conditions.append(_what_the_row_says(row))
    for other in changes[1:]:
        more = _edit(draft, other)
        live = replace(
            live,
            first=(*live.first, *more.first),
            undo=(*more.undo, *live.undo),
            changed=(*live.changed, *more.changed),
        )
    title = sentence(", and ".join(change.title for change in changes))
    return retry(draft, title, first=live.first, undo=live.undo, changed=live.changed, release=live.release)


def _edit(draft: Draft, change: AppliedSwitch) -> LiveCode:
    if change.edit is None:
        raise CannotRewrite("the source does not show what to change")
    draft.conditions += change.conditions
    return change.edit(draft) or LiveCode()


def _what_the_row_says(row: Switch) -> Condition:
    text = row.cost.rstrip(".")
    if text.split()[0].istitle():  # and not a name such as LoRA
        text = text[0].lower() + text[1:]
    return of_the_switch_itself(text, is_exact=row.keeps_results)
