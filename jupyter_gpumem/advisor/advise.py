"""Runs the rules, and ranks what they find."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import describe_failure
from jupyter_gpumem.advisor.analyses.plan_line import plan_line
from jupyter_gpumem.advisor.cause import Candidate, pick_cause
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
    candidates: list[Candidate] = []
    for rule in all_rules():
        if snapshot.running and not rule.while_running:
            continue
        try:
            claims = [it for it in rule.check(evidence) if not it.holders or not it.holders <= explained]
        except Exception as error:
            on_problem(f"The rule {rule.code}", error)
            continue
        for claim in claims:
            explained |= claim.holders
            candidates.append(Candidate(rule.cause, claim))
            if claim.shortfall is None:
                findings.append(replace(claim.finding, standing=False) if snapshot.running else claim.finding)
    found = ranked(it for it in findings if not is_ignored(it))
    if snapshot.failure is None:
        return Advice(found)
    causes, keys = {it.code: it.cause for it in all_rules()}, {it.key for it in findings}
    candidates += [Candidate(causes[it.rule], Claim(it)) for it in evidence.seen_earlier if it.key not in keys]
    try:
        cause = pick_cause(evidence, [it for it in candidates if not is_ignored(it.claim.finding)])
        return Advice(found, cause, replace(describe_failure(evidence), plan=plan_line(evidence)))
    except Exception as error:
        on_problem("The post-mortem", error)
        return Advice(found)
