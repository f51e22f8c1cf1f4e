"""Runs the rules, and ranks what they find."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.account import account_of
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import describe_failure
from jupyter_gpumem.advisor.analyses.plan_line import plan_line
from jupyter_gpumem.advisor.cause import Candidate, Suspects, pick_cause, second_cause
from jupyter_gpumem.advisor.fixes.retry_offer import with_retry
from jupyter_gpumem.advisor.rule import Claim
from jupyter_gpumem.advisor.rules import all_rules
from jupyter_gpumem.model.findings import ranked
from jupyter_gpumem.model.report import Finding, OutOfMemory


@dataclass(frozen=True)
class Advice:
    findings: list[Finding]
    cause: Finding | None = None  # why memory ran out; it takes the place of a finding with the same key
    failure: OutOfMemory | None = None


def advise(
    evidence: Evidence, on_problem: Callable[[str, Exception], None], is_ignored: Callable[[Finding], bool]
) -> Advice:
    findings, explained, snapshot = evidence.findings, evidence.explained, evidence.snapshot
    causes = {rule.code: rule.cause for rule in all_rules()}
    passed = [Candidate(causes[finding.rule], Claim(finding)) for finding in evidence.seen_earlier]
    for candidate in passed:
        _note_pile(evidence, candidate)
    candidates: list[Candidate] = []
    for rule in all_rules():
        if snapshot.running and not rule.while_running:
            continue
        try:
            claims = [claim for claim in rule.check(evidence) if not claim.holders or not claim.holders <= explained]
        except Exception as error:
            on_problem(f"The rule {rule.code}", error)
            continue
        for claim in claims:
            explained |= claim.holders
            candidates.append(Candidate(rule.cause, claim))
            if claim.shortfall is None:
                _note_pile(evidence, candidates[-1])
                findings.append(replace(claim.finding, standing=False) if snapshot.running else claim.finding)
    found = ranked(finding for finding in findings if not is_ignored(finding))
    if snapshot.failure is None:
        return Advice(found)
    keys = {finding.key for finding in findings}
    candidates += [candidate for candidate in passed if candidate.claim.finding.key not in keys]
    try:
        return _after_failure(
            evidence, found, [candidate for candidate in candidates if not is_ignored(candidate.claim.finding)]
        )
    except Exception as error:
        on_problem("The post-mortem", error)
        return Advice(found)


def _note_pile(evidence: Evidence, candidate: Candidate) -> None:
    """A graph that has only earned a note may be the step's own."""
    if not candidate.cause.piles_up or evidence.snapshot.failure is None:
        return
    finding, holdings = candidate.claim.finding, evidence.snapshot.holdings
    holders = candidate.claim.holders or frozenset(at for at, holding in enumerate(holdings) if holding.path == finding.holder)
    has_graph = any(holdings[at].graph for at in holders)
    if finding.severity == "warning" or (holders and not has_graph):
        evidence.piles[finding.key] = (finding, holders)


def _after_failure(evidence: Evidence, found: list[Finding], candidates: list[Candidate]) -> Advice:
    failure = replace(describe_failure(evidence), plan=plan_line(evidence))
    if (account := account_of(evidence)) is None:
        return Advice(found, None, failure)
    failure = replace(failure, shares={} if evidence.snapshot.truncated else account.shares)
    suspects = Suspects(candidates, account.device)
    if (first := pick_cause(account, suspects)) is None:
        return Advice(found, None, failure)
    fixes = with_retry(evidence, first.claim.finding.fixes)
    cause = replace(first.claim.finding, severity="warning", cause=first.cause.name, fixes=fixes)
    return Advice(found, cause, replace(failure, other_cause=second_cause(evidence, account, suspects, first)))
