"""What becomes of the findings that stood before a scan that was cut short. Not seeing one does not end it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.findings import merge
from jupyter_gpumem.model.paths import is_within, path_text
from jupyter_gpumem.model.report import Finding

_LEAST_FALL = 1 / 3  # of a finding's bytes, as for a verdict


def with_earlier_findings(
    found: Sequence[Finding],
    earlier: Sequence[Finding],
    previous: Snapshot,
    partial: Snapshot,
    untouched: Collection[str],
    *,
    is_asked: bool,
) -> list[Finding]:
    """`found` are those of the `partial` scan, and `untouched` the variables that the cell does not mention."""
    kept = [finding for finding in earlier if not _has_ended(finding, previous, partial, untouched)]
    if is_asked:  # a rerun may follow, and what showed that to be safe is out of date
        kept = [_no_longer_lossless(finding) for finding in kept]
    # The earlier scan saw more. But a cell that mentions the holder may be a new run of the one that a fix would edit.
    unchanged = [finding for finding in kept if _variable(finding) in untouched or _is_seen_in_part(finding, found)]
    return merge(merge(unchanged, found), kept)


def _no_longer_lossless(finding: Finding) -> Finding:
    return replace(finding, fixes=tuple(replace(fix, is_lossless=False) for fix in finding.fixes))


def _has_ended(finding: Finding, previous: Snapshot, partial: Snapshot, untouched: Collection[str]) -> bool:
    """One sign is not enough: a cell can print a leaking list, or free something else."""
    fall = previous.levels.get(finding.device, 0) - partial.levels.get(finding.device, 0)
    has_fallen = fall >= _LEAST_FALL * (finding.bytes or 0)
    is_mentioned = _variable(finding) not in untouched
    return sum((has_fallen, is_mentioned, _is_seen_to_be_empty(finding, partial))) >= 2


def _is_seen_to_be_empty(finding: Finding, partial: Snapshot) -> bool:
    """Whether the holder's variable was read to its end, and reaches little. A failed scan has read nothing."""
    holder = _path(finding)
    if holder is None or partial.nodes is None or any(is_within(holder, root) for root in partial.unfinished):
        return False
    own = {at for at, holding in enumerate(partial.holdings) if is_within(holder, path_text(holding.root, ()))}
    reached = sum(part.bytes for part in partial.parts if not part.holders.isdisjoint(own))
    return 2 * reached < (finding.bytes or 0)


def _is_seen_in_part(finding: Finding, found: Sequence[Finding]) -> bool:
    """Whether the partial scan has the same fault at the same line, and less of its memory."""
    same = (other for other in found if other.key == finding.key and other.location == finding.location)
    return any((other.bytes or 0) < (finding.bytes or 0) for other in same)


def _path(finding: Finding) -> str | None:
    """A cycle is named after its class, and no variable leads to it."""
    return None if finding.rule == "reference-cycle" else finding.holder


def _variable(finding: Finding) -> str | None:
    name = re.match(r"\w+", _path(finding) or "")
    return name[0] if name and not finding.function else None
