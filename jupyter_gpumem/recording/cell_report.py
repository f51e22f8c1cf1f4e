"""Puts a cell's counters, snapshots and findings together as its report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jupyter_gpumem.model.evidence import Failure, Snapshot
from jupyter_gpumem.model.report import (
    RAM,
    Cell,
    Children,
    Finding,
    GraphSize,
    Holder,
    Line,
    OutOfMemory,
    Report,
    Usage,
)
from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.recording.live.run import Run, larger
from jupyter_gpumem.recording.snapshots.summary import breakdown, unexplained


def cell_report(
    run: Run,
    last: Snapshot | None,
    *,
    cell: Cell,
    memory: Mapping[str, Usage],
    holders: tuple[Holder, ...],
    findings: Sequence[Finding],
    problems: tuple[str, ...],
    failure: OutOfMemory | None,
    children: Children | None = None,
    typed_keys: tuple[str, ...] = (),
    lines: tuple[Line, ...] = (),
) -> Report:
    snapshot = last or Snapshot()
    was_scanned = last is not None and snapshot.nodes is not None
    peaks = {device: _near_peak(device, usage, run, last) for device, usage in memory.items()}
    return Report(
        cell=cell,
        memory=memory,
        graph=GraphSize(snapshot.nodes, snapshot.saved_bytes, larger(snapshot.saved_bytes, run.peak_saved_bytes)),
        breakdown={
            device: breakdown(snapshot, device, memory[device].after) if was_scanned else None for device in memory
        },
        breakdown_at_peak={
            device: breakdown(seen, device, memory[device].peak) if seen else None for device, seen in peaks.items()
        },
        activations=snapshot.activations,
        activations_at_peak={
            device: seen.activations[device] for device, seen in peaks.items() if seen and device in seen.activations
        },
        holders=holders,
        lines=lines,
        unexplained=unexplained(snapshot, memory) if was_scanned else {},
        unexplained_change=snapshot.unexplained_growth if run.was_scanned else {},
        truncated=snapshot.truncated,
        unreadable=snapshot.unreadable,
        findings=tuple(findings),
        problems=problems,
        children=children,
        typed_keys=typed_keys,
        out_of_memory=failure,
        is_scanned=run.was_scanned,
    )


def _near_peak(device: str, usage: Usage, run: Run, last: Snapshot | None) -> Snapshot | None:
    """The snapshot that came closest to the cell's peak, if it saw at least half of the rise."""
    scans = [
        scan for scan in (last, run.highest.get(device)) if scan and scan.nodes is not None and device in scan.levels
    ]
    best = max(scans, key=lambda scan: scan.levels[device], default=None)
    if best is None or usage.peak is None:
        return None
    missed_bytes = usage.peak - best.levels[device]
    return best if missed_bytes <= max(8 * MIB, (usage.rise or 0) // 2) else None


def out_of_memory(snapshot: Snapshot, findings: Sequence[Finding], described: OutOfMemory | None) -> OutOfMemory:
    """`described` is what the advisor has found out about the request."""
    failure = snapshot.failure or Failure(RAM)
    first = next((finding for finding in findings if finding.cause), None)
    return replace(
        described or OutOfMemory(),
        device=failure.device or (first.device if first else None),
        requested_bytes=failure.requested_bytes,
        cause=first.cause if first else None,
        is_certain=failure.is_certain,
        only_in_traceback=tuple(dict.fromkeys(holding.path for holding in snapshot.lost_with_traceback())),
    )
