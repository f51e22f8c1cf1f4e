"""The order of findings, and when two are one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jupyter_gpumem.model.report import Finding, Report


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(
        findings, key=lambda it: (it.severity != "warning", it.severity == "note" and not it.standing, -(it.bytes or 0))
    )


def merge(kept: Iterable[Finding], others: Iterable[Finding]) -> list[Finding]:
    """`kept`, and those of `others` that have another cause. A fault seen during a cell and after it is one."""
    merged = list(kept)
    for finding in others:
        if not any(same_cause(finding, it) for it in merged):
            merged.append(finding)
    return ranked(merged)


def same_cause(one: Finding, other: Finding) -> bool:
    if one.location is not None and one.location == other.location:
        return True
    if one.rule != other.rule:
        return False
    edits = [[(fix.edits, fix.diff) for fix in it.fixes[:1] if fix.edits or fix.diff] for it in (one, other)]
    return one.holder == other.holder or (bool(edits[0]) and edits[0] == edits[1])


def new_findings(reports: Sequence[Report]) -> list[list[Finding]]:
    """For each cell, the findings that arose in it. A report also lists those that still stand from before."""
    arisen, standing = [], set()
    for report in reports:
        keyed = {(one.rule, one.holder, one.location): one for one in report.findings}
        arisen.append([finding for key, finding in keyed.items() if key not in standing])
        standing = {key for key, finding in keyed.items() if finding.standing}
    return arisen
