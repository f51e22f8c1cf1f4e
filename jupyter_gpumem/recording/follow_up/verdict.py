"""Whether a change has ended a finding. Where the figures show neither, there is no verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.paths import is_within
from jupyter_gpumem.model.report import Finding, Outcome, Report, Usage
from jupyter_gpumem.recording.follow_up.open_finding import OpenFinding
from jupyter_gpumem.recording.follow_up.same_cell import Change, bound_names


class Verdict(NamedTuple):
    is_resolved: bool
    outcome: Outcome


def held_bytes(finding: Finding, snapshot: Snapshot) -> int | None:
    """None if it has no holder, or one that has gone by the cell's end."""
    if not finding.holder or not finding.standing:
        return None
    own = {at for at, it in enumerate(snapshot.holdings) if is_within(it.path, finding.holder)}
    data = sum(it.owned_bytes - it.owned_graph_bytes for it in (snapshot.holdings[at] for at in own))
    return data + sum(snapshot.graph_amounts(own).values())  # also a graph that counts for another holder


def verdict(
    entry: OpenFinding,
    again: Finding | None,
    report: Report,
    snapshot: Snapshot,
    faint: Callable[[], Sequence[Finding]],
) -> Verdict | None:
    """`again` is the same fault in this report. `faint` gives the findings that are too small to be reported."""
    old = entry.finding
    usage = report.memory.get(old.device, Usage())
    if again is not None:
        is_seen = not report.truncated or not again.standing or is_held(again, snapshot)
        is_tried = entry.change >= Change.CODE and entry.is_tried
        return _still_there(entry, again, report, snapshot) if is_tried and is_seen else None
    if report.cell.status != "ok" or not report.is_scanned:
        return None
    if report.truncated and old.cause in (None, "leak"):  # for another cause, that the cell ends is the evidence
        return None
    is_about_size = old.suggested_batch is not None or old.cause not in (None, "leak")
    if entry.change < (Change.NUMBERS if is_about_size else Change.CODE):
        return None
    outcome = Outcome(old.rule, old.holder, None, usage.peak, old.device, "limit", usage.peak_exact)
    if caught_errors := sum(it.caught_errors or 0 for it in report.memory.values()):
        return Verdict(False, replace(outcome, caught_errors=caught_errors))
    if entry.change < Change.OFFERED and not is_about_size and any(it.key == old.key for it in faint()):
        return None
    if old.cause:
        return Verdict(True, replace(outcome, bytes_before=entry.usage.peak if entry.usage else None))
    before: int | None
    if entry.held_bytes and 2 * entry.held_bytes >= (old.bytes or 0):
        before, after = entry.held_bytes, held_bytes(old, snapshot) or 0
        outcome = replace(outcome, measure="holder", is_exact=True)
    else:
        before, after = _taken(old, entry.usage) if entry.usage else old.bytes, _taken(old, usage)
        outcome = replace(outcome, measure="peak")
    if before is None:
        return None
    outcome = replace(outcome, bytes_before=before, bytes_after=after)
    if 3 * (before - after) >= min(before, old.bytes or before) > 0:
        return Verdict(True, outcome)
    # A scan can miss a peak, but the counters show that it is as high as before.
    is_as_high = outcome.measure == "peak" and after >= 0.9 * before > 0
    return Verdict(False, outcome) if is_as_high and entry.is_tried else None


def is_held(finding: Finding, snapshot: Snapshot) -> bool:
    return 2 * (held_bytes(finding, snapshot) or 0) >= (finding.bytes or 1)


def _taken(finding: Finding, usage: Usage) -> int:
    """By one cell. For a peak, what stays afterwards, such as a first import, is no part of it."""
    floor = usage.before or 0 if finding.standing else max(usage.before or 0, usage.after or 0)
    return max(0, (usage.peak or 0) - floor)


def _still_there(entry: OpenFinding, again: Finding, report: Report, snapshot: Snapshot) -> Verdict:
    old, usage = entry.finding, report.memory.get(again.device, Usage())
    if report.cell.status == "oom":
        peak = entry.usage.peak if entry.usage else None
        return Verdict(False, Outcome(again.rule, again.holder, peak, usage.peak, again.device, "limit"))
    if not (held := held_bytes(again, snapshot)) or 2 * held < (again.bytes or 0):
        before, after = _taken(old, entry.usage) if entry.usage else old.bytes, _taken(again, usage)
        return Verdict(False, Outcome(again.rule, again.holder, before, after, again.device, "peak", usage.peak_exact))
    before = entry.held_bytes or old.bytes
    is_made_anew = again.holder != old.holder or entry.variable in bound_names(report.cell.source or "")
    is_left_over = not is_made_anew and abs(held - (before or 0)) <= held // 20
    return Verdict(False, Outcome(again.rule, again.holder, before, held, again.device, is_left_over=is_left_over))
