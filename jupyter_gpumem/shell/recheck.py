"""Checks an edit again before it is used. "Keeps results" holds up to the last scan, and small cells get no scan."""

from __future__ import annotations

from dataclasses import replace

from jupyter_gpumem.model.findings import name_of
from jupyter_gpumem.model.report import Fix, Followed
from jupyter_gpumem.shell.command import Context


def checked_again(context: Context, followed: Followed) -> Followed | None:
    """The finding, with fixes that take all the cells so far into account. None if it has ended."""
    finding, findings = followed.finding, context.open_findings
    name = name_of(finding)
    if not any(map(_promises, finding.fixes)):
        return followed
    # Even a fresh finding can need a scan: `%gpumem unused` carries one over without reading the values again.
    if finding.standing and not (finding.cause and findings.is_fresh(name)):
        context.recorder.inspect()
    now = next((entry for entry in findings.followed if name_of(entry.finding) == name), None)
    if now is None or findings.is_fresh(name):
        return now
    fixes = (_out_of_date(fix) if _promises(fix) else fix for fix in now.finding.fixes)
    return replace(now, finding=replace(now.finding, fixes=tuple(fixes)))


def _promises(fix: Fix) -> bool:
    return bool(fix.keeps_results and (fix.edits or fix.diff))


def _out_of_date(fix: Fix) -> Fix:
    reason = f"the last check found that {fix.reason}, but it does not cover the cells that have run since the finding"
    return replace(fix, keeps_results=None, reason=reason)
