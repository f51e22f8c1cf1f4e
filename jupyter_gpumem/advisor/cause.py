"""Picks from the account of a failure the one finding that is why memory ran out, and a second that may be."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.account import Account, belongs_to_step
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import MeasuredStep, failed_step
from jupyter_gpumem.advisor.phrases import listed, named
from jupyter_gpumem.advisor.rule import GAPS, RESULT, UNEXPLAINED, Cause, Claim
from jupyter_gpumem.model.report import Finding
from jupyter_gpumem.model.sizes import format_size

_LAST_STRAW_SHARE = 1 / 10  # of what was taken; code that needs less than this has not filled the device
_RIVAL_SHARE = 1 / 3  # of an unsure cause's bytes, from which the code's own need is named beside it
_OTHERS_SHARE = 1 / 4  # of the device, above which other variables are a second possible cause
_NAMED_SHARE = 1 / 5  # of what those variables hold, above which one of them is named
_MOST_NAMED = 2
_UNSEEN_FACTOR = 4  # times what was seen of the step; an error that has freed more may hide a leak


class PossibleCause(NamedTuple):
    cause: Cause
    claim: Claim

    @property
    def finding(self) -> Finding:
        return self.claim.finding

    @property
    def bytes(self) -> int:
        return self.finding.bytes or 0

    @property
    def is_waste(self) -> bool:
        return self.finding.severity == "warning" or self.claim.is_waste

    @property
    def is_need(self) -> bool:
        """Whether the failed code itself needs this memory, for a model, a result, a cache or a step."""
        return self.claim.shortfall is not None and self.cause not in (UNEXPLAINED, GAPS)


class Suspects:
    """What the rules have claimed on the device that ran out. The more specific come first."""

    def __init__(self, candidates: Sequence[PossibleCause], device: str) -> None:
        here = [candidate for candidate in candidates if candidate.finding.device == device]
        in_use = [candidate for candidate in here if candidate.claim.shortfall is None]
        in_use.sort(key=lambda candidate: -candidate.bytes)
        self.waste = [candidate for candidate in in_use if candidate.is_waste]
        self.leak = _first_pile(self.waste)
        self.maybe_intended = [
            candidate for candidate in in_use if candidate.cause.piles_up or candidate.cause.is_last_resort
        ]
        self.unexplained = _first_with_cause(here, UNEXPLAINED)
        self.gaps = _first_with_cause(here, GAPS)
        self.needed = next((candidate for candidate in here if candidate.is_need), None)

    @property
    def without_holder(self) -> list[PossibleCause]:
        return [suspect for suspect in (self.unexplained, self.gaps) if suspect]


def _first_pile(candidates: Iterable[PossibleCause]) -> PossibleCause | None:
    return next((candidate for candidate in candidates if candidate.cause.piles_up), None)


def _first_with_cause(candidates: Iterable[PossibleCause], cause: Cause) -> PossibleCause | None:
    return next((candidate for candidate in candidates if candidate.cause is cause), None)


def pick_cause(account: Account, suspects: Suspects) -> PossibleCause | None:
    waste, needed = suspects.waste, suspects.needed
    lacking_bytes = _lacking_bytes(account, needed)
    # Waste without which the failed code would have had room.
    if waste and waste[0].bytes >= lacking_bytes:
        return waste[0]
    # A leak fills any device in the end.
    if suspects.leak and account.could_be_blamed(account.pile):
        return suspects.leak
    if suspect := _larger_than_step(account, suspects, lacking_bytes):
        return suspect
    # Gaps without which the whole step would probably have fitted.
    if suspects.gaps and suspects.gaps.claim.is_waste:
        return suspects.gaps
    # What the code itself needs, unless that is only the last straw.
    if needed and needed.bytes >= _LAST_STRAW_SHARE * account.taken:
        return needed
    if suspect := _large_enough_to_blame(account, suspects):
        return suspect
    # A small step is not to blame for a device that data has filled. The report then names the largest holders.
    is_mostly_data = account.data > account.taken / 2
    return None if is_mostly_data else needed


def _lacking_bytes(account: Account, needed: PossibleCause | None) -> int:
    """What the failed code would have needed on top. It counts as at least a tenth of what was taken."""
    shortfall = needed.claim.shortfall if needed else None
    return max(account.missing, shortfall or 0, account.taken // 10)


def _larger_than_step(account: Account, suspects: Suspects, lacking_bytes: int) -> PossibleCause | None:
    """A pile that may be intended, memory with no holder, or gaps, where that outweighs the step."""
    pile = _first_pile(suspects.maybe_intended)
    if pile and account.could_be_blamed(account.pile) and account.pile > max(account.step_so_far, lacking_bytes):
        return pile
    for suspect in suspects.without_holder:
        if account.could_be_blamed(suspect.bytes) and suspect.bytes > account.step_so_far:
            return suspect
    return None


def _large_enough_to_blame(account: Account, suspects: Suspects) -> PossibleCause | None:
    """Whatever has a quarter of the memory. All the waste counts as one suspect."""
    if suspects.waste and account.could_be_blamed(sum(suspect.bytes for suspect in suspects.waste)):
        return suspects.waste[0]
    others = [*suspects.maybe_intended, *suspects.without_holder]
    return next((other for other in others if account.could_be_blamed(other.bytes)), None)


def second_cause(evidence: Evidence, account: Account, suspects: Suspects, first: PossibleCause) -> str | None:
    """A sentence on another possible cause, where the account leaves one open."""
    needed = suspects.needed
    is_unsure = first not in [*suspects.waste, needed]
    if is_unsure and needed and needed.bytes >= _RIVAL_SHARE * first.bytes:
        return _as_second_cause(needed)
    if first is not needed or first.cause is RESULT:
        return None
    if other := _other_suspect(account, suspects):
        return _as_second_cause(other)
    if (step := failed_step(evidence)) is None:
        return None
    if step.others > _OTHERS_SHARE * account.limit and (holders := _largest_others(evidence, step)):
        return f"A second possible cause: other variables hold {format_size(step.others)}, above all {holders}."
    if _may_hide_a_leak(account, step):
        return f"A leak is possible too: the error freed {format_size(account.freed)} before it could be examined."
    if suspects.gaps and first.cause.name != "model":
        return _describe_gaps(evidence, suspects.gaps)
    return None


def _other_suspect(account: Account, suspects: Suspects) -> PossibleCause | None:
    for other in (*suspects.waste, suspects.unexplained, *suspects.maybe_intended):
        if other and account.could_be_blamed(other.bytes) and other.finding.holder != "sys.last_traceback":
            return other
    return None


def _as_second_cause(candidate: PossibleCause) -> str:
    message = candidate.finding.message
    return f"A second possible cause: {message[0].lower()}{message[1:]}."


def _largest_others(evidence: Evidence, step: MeasuredStep) -> str:
    """The holders that are neither the step nor the model at work."""
    kinds_at_work = {step.model.kind, *evidence.snapshot.optimizers} if step.model else set()
    others = (
        holding
        for holding in evidence.snapshot.holdings
        if holding.kind not in kinds_at_work and not belongs_to_step(evidence, holding)
    )
    largest = sorted(others, key=lambda holding: -holding.owned.get(step.device, 0))[:_MOST_NAMED]
    least_bytes = _NAMED_SHARE * step.others
    return listed([named(holding) for holding in largest if holding.owned.get(step.device, 0) > least_bytes])


def _may_hide_a_leak(account: Account, step: MeasuredStep) -> bool:
    if step.model and step.model.recurrent_width:
        return False  # the error frees a recurrent layer's whole graph, leak or not
    is_mostly_unseen = account.freed > _UNSEEN_FACTOR * (account.step + account.requested)
    return is_mostly_unseen and account.could_be_blamed(account.freed)


def _describe_gaps(evidence: Evidence, gaps: PossibleCause) -> str:
    text = f"A second possible cause: {format_size(gaps.bytes)} was lost to fragmentation."
    if evidence.snapshot.failure and evidence.snapshot.failure.can_expand_segments:
        text += " To avoid that, set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before CUDA starts."
    return text
