"""Runs the rules, and ranks what they find."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.rules import all_rules
from jupyter_gpumem.model.findings import ranked
from jupyter_gpumem.model.report import Finding


def advise(evidence: Evidence, on_problem: Callable[[str, Exception], None]) -> list[Finding]:
    findings, explained = evidence.findings, evidence.explained
    for rule in all_rules():
        if evidence.snapshot.running and not rule.while_running:
            continue
        try:
            claims = [it for it in rule.check(evidence) if not it.holders or not it.holders <= explained]
        except Exception as error:
            on_problem(f"The rule {rule.code}", error)
            continue
        for claim in claims:
            explained |= claim.holders
            findings.append(replace(claim.finding, standing=False) if evidence.snapshot.running else claim.finding)
    return ranked(findings)
