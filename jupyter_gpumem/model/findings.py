"""Lists of findings: their order, their union, and which of them are new. `Finding.key` says which are the same."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jupyter_gpumem.model.report import Edit, Finding, Report


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    def rank(finding: Finding) -> tuple[int, ...]:
        is_note = finding.severity == "note"
        return finding.cause is None, is_note, finding.is_minor, is_note and not finding.standing, -(finding.bytes or 0)

    return sorted(findings, key=rank)


def merge(kept: Iterable[Finding], others: Iterable[Finding]) -> list[Finding]:
    """`kept`, and those of `others` that add something. A fault seen during a cell and after it is listed once."""
    merged = list(kept)
    for finding in others:
        if not any(earlier.key == finding.key or _covers(earlier, finding) for earlier in merged):
            merged.append(finding)
    return ranked(merged)


def name_of(finding: Finding) -> str:
    """A name that no other finding of the kernel has, not even one about a like local of another function."""
    return f"{finding.key} {finding.function}"


def for_a_new_kernel(finding: Finding) -> Finding:
    """Once its own kernel has ended, there is nothing to release or to run again, and its number means nothing."""
    fixes = (
        replace(fix, run=None, remark="") if fix.edits or fix.diff or fix.preview else fix for fix in finding.fixes
    )
    return replace(finding, number=None, fixes=tuple(replace(fix, release=(), rerun=()) for fix in fixes))


def is_same_fault(one: Finding, other: Finding) -> bool:
    return one.key == other.key or (one.rule == other.rule and _covers(one, other))


def _covers(one: Finding, other: Finding) -> bool:
    """Two findings that send the user to one line, or to one edit, need only one mention."""
    if one.location is not None and one.location == other.location:
        return True
    if one.rule == other.rule and one.standing and not other.standing and _is_earlier_sight(one, other):
        return True
    edit = _first_edit(one)
    return one.rule == other.rule and edit is not None and edit == _first_edit(other)


def _first_edit(finding: Finding) -> tuple[tuple[Edit, ...], str | None] | None:
    """What its first fix changes in cells and in a file. None if that fix changes no code."""
    fix = finding.fixes[0] if finding.fixes else None
    return (fix.edits, fix.diff) if fix and (fix.edits or fix.diff) else None


def _is_earlier_sight(standing: Finding, peak: Finding) -> bool:
    """During a cell, the memory that stands at its end may have been seen under another name."""
    cells = {finding.location.execution_count if finding.location else None for finding in (standing, peak)}
    is_within = standing.device == peak.device and 0 < (peak.bytes or 0) <= 1.1 * (standing.bytes or 0)
    return is_within and len(cells) == 1 and None not in cells


class Announced:
    """The findings that the user has been shown, so that each is shown once.

    One is shown again if its memory was freed and has come back, or if what it says has changed: its severity, or the
    code that it points at. A peak is not, however often its cell runs.
    """

    def __init__(self) -> None:
        self._is_standing: dict[object, bool] = {}

    def add(self, report: Report) -> list[Finding]:
        """Gives the report's findings that are new."""
        new = [finding for finding in report.findings if _statement(finding) not in self._is_standing]
        self._is_standing = {said: False for said, stands in self._is_standing.items() if not stands}
        self._is_standing.update({_statement(finding): finding.standing for finding in report.findings})
        return new


def new_findings(reports: Sequence[Report]) -> list[list[Finding]]:
    """For each cell, the findings that arose in it. A report also lists those that still stand from before."""
    arisen: list[list[Finding]] = []
    standing: set[object] = set()
    for report in reports:
        arisen.append([finding for finding in report.findings if _statement(finding) not in standing])
        standing = {_statement(finding) for finding in report.findings if finding.standing}
    return arisen


def _statement(finding: Finding) -> object:
    return finding.key, finding.severity, finding.location and finding.location.text
