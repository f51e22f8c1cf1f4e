"""Takes a snapshot and has the advisor judge it.

This brings in the scan and the advisor, most of the package, so the recorder imports it only when it first needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from jupyter_gpumem.advisor.advise import advise
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.rules import all_rules
from jupyter_gpumem.model.evidence import CopiedList, Snapshot
from jupyter_gpumem.model.findings import merge
from jupyter_gpumem.model.report import Cell, Finding, Usage
from jupyter_gpumem.probes.frames import Stack
from jupyter_gpumem.recording.live.run import Run
from jupyter_gpumem.recording.options import Options
from jupyter_gpumem.recording.snapshots.deleted_variables import with_deleted_variables
from jupyter_gpumem.recording.snapshots.roots import Workspace
from jupyter_gpumem.recording.snapshots.unread_nodes import with_estimates
from jupyter_gpumem.recording.state import State

Examination = tuple[Snapshot, list[Finding]]


class Examiner:
    def __init__(self, workspace: Workspace, options: Options, on_problem: Callable[[str, Exception], None]) -> None:
        self._workspace, self._options, self._on_problem = workspace, options, on_problem
        all_rules()  # so that importing them does not count against a scan's budget

    def during(self, run: Run, state: State, memory: Mapping[str, Usage], stack: Stack) -> Examination:
        levels = run.span.levels
        found = self._workspace.snapshot(budget_s=run.pacer.budget_s, thorough=False, first=run.names, running=stack)
        snapshot = self._completed(replace(found, levels=levels), run, state)
        return snapshot, self._advise(snapshot, run, state, run.cell(), memory)

    def after(
        self,
        run: Run,
        state: State,
        cell: Cell,
        memory: Mapping[str, Usage],
        budget_s: float,
        error: BaseException | None,
    ) -> Examination:
        namespace = self._workspace.namespace
        found = self._workspace.snapshot(budget_s=budget_s, thorough=run.inspected, first=run.names, error=error)
        snapshot = self._completed(replace(found, levels=run.span.levels), run, state)
        snapshot = with_deleted_variables(snapshot, state.snapshot, namespace, run.names)
        findings = self._advise(snapshot, run, state, cell, memory)
        if snapshot.truncated and state.snapshot:  # it may not have got as far as what an earlier scan found
            roots = {it.path: it.root.name for it in state.snapshot.holdings}
            untouched = namespace.keys() - run.names
            findings = merge([it for it in state.findings if roots.get(it.holder or "") in untouched], findings)
        return snapshot, findings

    def of_workers(
        self, copied: tuple[CopiedList, ...], run: Run, cell: Cell, memory: Mapping[str, Usage]
    ) -> list[Finding]:
        return self._advise(Snapshot(copied=copied, running=True), run, State(), cell, memory)

    def _completed(self, snapshot: Snapshot, run: Run, state: State) -> Snapshot:
        """With the sizes that only the counters' growth can give."""
        for reader in self._workspace.readers.loaded():
            snapshot = reader.with_hidden_memory(snapshot)
        return with_estimates(snapshot, state.snapshot, run.span)

    def _advise(
        self, snapshot: Snapshot, run: Run, state: State, cell: Cell, memory: Mapping[str, Usage]
    ) -> list[Finding]:
        sources = self._workspace.sources
        evidence = Evidence(
            snapshot,
            self._options.warn_above,
            sources.program,
            cell,
            memory,
            state.snapshot,
            seen_earlier=run.findings,
            cells=sources.cells,
            earlier=state.findings,
            is_asked=run.inspected and not snapshot.running,
        )
        return [it for it in advise(evidence, self._on_problem) if not self._options.ignores(it)]
