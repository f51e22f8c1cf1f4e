"""A whole snapshot: a scan, with what only the counters and the snapshot before it can add."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.probes.frames import Stack
from jupyter_gpumem.recording.snapshots.deleted_variables import with_deleted_variables
from jupyter_gpumem.recording.snapshots.roots import Workspace
from jupyter_gpumem.recording.snapshots.unread_nodes import with_estimates
from jupyter_gpumem.recording.span import Span


def capture(
    workspace: Workspace,
    span: Span,
    previous: Snapshot | None,
    mentioned: Collection[str],
    *,
    budget_s: float,
    thorough: bool = False,
    running: Stack = (),
    enclosing: Stack = (),
    error: BaseException | None = None,
) -> Snapshot:
    """`mentioned` are the words of the cell, and `running` its frames if it has not ended."""
    levels = span.levels
    found = workspace.scan(
        budget_s=budget_s,
        thorough=thorough,
        first=mentioned,
        running=running,
        enclosing=enclosing,
        error=error,
        in_use=span.in_use,
    )
    snapshot = replace(found, levels=levels)
    for reader in workspace.readers.loaded():
        snapshot = reader.with_hidden_memory(snapshot)
    snapshot = with_estimates(snapshot, previous, span)
    return snapshot if running else with_deleted_variables(snapshot, previous, workspace.namespace, mentioned)
