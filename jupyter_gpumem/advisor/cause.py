"""Picks from the account of a failure the one finding that is why memory ran out, and a second that may be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.account import Account, belongs_to_step
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import Step, failed_step
from jupyter_gpumem.advisor.phrases import listed, named
from jupyter_gpumem.advisor.rule import GAPS, RESULT, UNEXPLAINED, Cause, Claim
from jupyter_gpumem.model.sizes import format_size


class Candidate(NamedTuple):
    cause: Cause
    claim: Claim

    @property
    def bytes(self) -> int:
        return self.claim.finding.bytes or 0


class Suspects:
    """What the rules have claimed on the device that ran out. The more specific come first."""

    def __init__(self, candidates: Sequence[Candidate], device: str) -> None:
        here = [candidate for candidate in candidates if candidate.claim.finding.device == device]
        held = sorted((candidate for candidate in here if candidate.claim.shortfall is None), key=lambda candidate: -candidate.bytes)
        self.waste = [candidate for candidate in held if candidate.claim.finding.severity == "warning" or candidate.claim.is_waste]
        self.leak = next((candidate for candidate in self.waste if candidate.cause.piles_up), None)
        self.maybe_intended = [candidate for candidate in held if candidate.cause.piles_up or candidate.cause.is_last_resort]
        self.unexplained = next((candidate for candidate in here if candidate.cause is UNEXPLAINED), None)
        self.gaps = next((candidate for candidate in here if candidate.cause is GAPS), None)
        needs = (candidate for candidate in here if candidate.claim.shortfall is not None and candidate.cause not in (UNEXPLAINED, GAPS))
        self.needed = next(needs, None)  # by the failed code itself: a model, a result, a cache or a step


def pick_cause(account: Account, suspects: Suspects) -> Candidate | None:
    waste, needed = suspects.waste, suspects.needed
    lacking = max(account.missing, (needed and needed.claim.shortfall) or 0, account.taken // 10)
    # Waste without which the failed code would have had room.
    if waste and waste[0].bytes >= lacking:
        return waste[0]
    # A leak fills any device in the end.
    if suspects.leak and account.could_be_blamed(account.pile):
        return suspects.leak
    # A pile that may be intended, memory with no holder, or gaps, where that outweighs the step.
    pile = next((suspect for suspect in suspects.maybe_intended if suspect.cause.piles_up), None)
    if pile and account.could_be_blamed(account.pile) and account.pile > max(account.step_so_far, lacking):
        return pile
    for suspect in filter(None, [suspects.unexplained, suspects.gaps]):
        if account.could_be_blamed(suspect.bytes) and suspect.bytes > account.step_so_far:
            return suspect
    # Gaps without which the whole step would probably have fitted.
    if suspects.gaps and suspects.gaps.claim.is_waste:
        return suspects.gaps
    # What the code itself needs, unless that is only the last straw.
    if needed and 10 * needed.bytes >= account.taken:
        return needed
    # Whatever else has a quarter of the memory.
    if waste and account.could_be_blamed(sum(suspect.bytes for suspect in waste)):
        return waste[0]
    others = [*suspects.maybe_intended, *filter(None, [suspects.unexplained, suspects.gaps])]
    if other := next((suspect for suspect in others if account.could_be_blamed(suspect.bytes)), None):
        return other
    # A small step is not to blame for a device that data has filled. The report then names the largest holders.
    return None if 2 * account.data > account.taken else needed


def second_cause(evidence: Evidence, account: Account, suspects: Suspects, first: Candidate) -> str | None:
    """In words, where the account leaves one open."""
    is_unsure = first not in [*suspects.waste, suspects.needed]
    if is_unsure and suspects.needed and 3 * suspects.needed.bytes >= first.bytes:
        return _also(suspects.needed)
    if first is not suspects.needed or first.cause is RESULT:
        return None
    for other in [*suspects.waste, *filter(None, [suspects.unexplained]), *suspects.maybe_intended]:
        if account.could_be_blamed(other.bytes) and other.claim.finding.holder != "sys.last_traceback":
            return _also(other)
    if (step := failed_step(evidence)) is None:
        return None
    if 4 * step.others > account.limit and (holders := _largest_others(evidence, step)):
        return f"A second possible cause: other variables hold {format_size(step.others)}, above all {holders}."
    is_recurrent = bool(step.model and step.model.recurrent_width)  # such a layer takes its whole graph with it
    is_mostly_unseen = account.freed > 4 * (account.step + account.requested)
    if is_mostly_unseen and account.could_be_blamed(account.freed) and not is_recurrent:
        return f"A leak is possible too: the error freed {format_size(account.freed)} before it could be examined."
    if suspects.gaps and first.cause.name != "model":
        text = f"A second possible cause: {format_size(suspects.gaps.bytes)} was lost to fragmentation."
        if evidence.snapshot.failure and evidence.snapshot.failure.can_expand_segments:
            text += " To avoid that, set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before CUDA starts."
        return text
    return None


def _also(candidate: Candidate) -> str:
    message = candidate.claim.finding.message
    return f"A second possible cause: {message[0].lower()}{message[1:]}."


def _largest_others(evidence: Evidence, step: Step) -> str:
    """The holders that are neither the step nor the model at work."""
    own = {step.model.kind, *evidence.snapshot.optimizers} if step.model else set()
    others = (
        holding
        for holding in evidence.snapshot.holdings
        if holding.kind not in own and not belongs_to_step(evidence, holding)
    )
    largest = sorted(others, key=lambda holding: -holding.owned.get(step.device, 0))[:2]
    return listed([named(holding) for holding in largest if 5 * holding.owned.get(step.device, 0) > step.others])
