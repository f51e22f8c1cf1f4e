"""All findings of a kernel that the user may still act on, under numbers that stay the same."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import count

from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.model.evidence import Code, Snapshot
from jupyter_gpumem.model.findings import name_of, ranked
from jupyter_gpumem.model.report import Finding, Followed, Outcome, Report
from jupyter_gpumem.recording.follow_up.open_finding import OpenFinding
from jupyter_gpumem.recording.follow_up.same_cell import Change
from jupyter_gpumem.recording.follow_up.verdict import held_bytes, verdict
from jupyter_gpumem.recording.options import Options
from jupyter_gpumem.recording.sources import Sources, file_code

_MOST_KEPT = 20  # of those that the latest report no longer has


class OpenFindings:
    def __init__(self, sources: Sources, options: Options, variables: Container[str]) -> None:
        self._sources, self._options, self._variables = sources, options, variables
        self._entries: dict[str, OpenFinding] = {}
        self.followed: tuple[Followed, ...] = ()  # the most useful first; safe to read from any thread
        self.wants_caches_emptied = False  # by the latest cell's verdicts

    @property
    def warnings(self) -> int:
        """How many the user has neither mended nor dismissed."""
        shown = (it for it in self.followed if not it.is_dismissed and (it.is_current or not it.finding.standing))
        return sum(it.finding.severity == "warning" for it in shown)

    def awaits(self, code: Code) -> bool:
        """Whether this cell will show if a change has helped, so that it deserves a full scan."""
        return any(it.is_decided_by(code) for it in self._entries.values())

    def is_fresh(self, name: str) -> bool:
        return name in self._entries and self._entries[name].is_fresh

    def choose(self, name: str, title: str, returns_memory: bool = False) -> None:
        if entry := self._entries.get(name):
            entry.choose(title)
            entry.returns_memory, entry.is_dismissed = returns_memory, False
            self._publish()

    def dismiss(self, name: str) -> None:
        if entry := self._entries.get(name):
            entry.is_dismissed, entry.chosen = True, None
            self._publish()

    def close_causes(self, cell: Code) -> None:
        """A retry has changed that cell's code, so what was said of its failure is out of date."""
        for name, entry in list(self._entries.items()):
            if entry.stack and entry.stack[0].code.execution_count == cell.execution_count:
                del self._entries[name]
        self._publish()

    def bring_back(self) -> None:
        for entry in self._entries.values():
            entry.is_dismissed = False
        self._publish()

    def after_cell(
        self, code: Code, report: Report, snapshot: Snapshot, faint: Callable[[], Sequence[Finding]]
    ) -> Report:
        """The report, with its findings' numbers and with what the cell has resolved."""
        self.wants_caches_emptied = False
        is_own = is_own_command(code.text)
        outcomes: dict[bool, list[Outcome]] = {True: [], False: []}
        new = [finding for finding in report.findings if name_of(finding) not in self._entries]
        for name, entry in list(self._entries.items()):
            if entry.chosen and not entry.has_steps_left and not is_own and entry.is_under_way:
                entry.chosen = None  # the user has seen that all its steps are done
            is_released = entry.is_left_over and all(name_of(finding) != name for finding in report.findings)
            is_decided = is_released or entry.is_decided_by(code)
            entry.note_run(code, report.cell.status == "ok", self._variables)
            entry.is_fresh = entry.is_fresh and is_own
            if is_decided and report.cell.status in ("ok", "oom"):
                self._decide(name, code, report, new, snapshot, faint, outcomes)
        if outcomes[True] or outcomes[False]:
            report = replace(report, resolved=tuple(outcomes[True]), unresolved=tuple(outcomes[False]))
        return self.number(report, snapshot)

    def number(self, report: Report, snapshot: Snapshot, is_asked: bool = False) -> Report:
        """Take the report's findings in. For a command, which `is_asked`, the advisor has written all fixes anew."""
        if not (self._entries or report.findings or self.followed):
            return report
        findings = tuple(self._take_in(finding, report, snapshot) for finding in report.findings)
        current, is_own = set(map(name_of, findings)), is_own_command(report.cell.source) or not report.cell.source
        for name, entry in list(self._entries.items()):
            finding = entry.finding
            # A peak is in only one cell's report, and the user's next command is likely to be about it.
            entry.is_current = name in current or (entry.is_current and is_own and not finding.standing)
            entry.is_fresh |= is_asked and name in current and not entry.is_under_way
            can_be_mended = entry.last is not None and (finding.severity == "warning" or entry.is_taken_up)
            if not (entry.is_current or can_be_mended) or self._options.ignores(finding):
                del self._entries[name]
        for name in [name for name, it in self._entries.items() if not it.is_current][:-_MOST_KEPT]:
            del self._entries[name]
        self._publish()
        return replace(report, findings=findings)

    def _decide(
        self,
        name: str,
        code: Code,
        report: Report,
        new: list[Finding],
        snapshot: Snapshot,
        faint: Callable[[], Sequence[Finding]],
        outcomes: dict[bool, list[Outcome]],
    ) -> None:
        from jupyter_gpumem.recording.follow_up.ways_around import may_have_got_round  # `%load_ext` does without it

        entry = self._entries[name]
        old, again = entry.finding, _same_fault(entry.finding, report.findings, new)
        if entry.file and entry.file != file_code(entry.file.file or ""):
            entry.change = max(entry.change, Change.CODE)
        if old.cause and entry.is_taken_up and not entry.has_steps_left:  # its steps stand in for an earlier edit
            entry.change = max(entry.change, Change.CODE)
        found = verdict(entry, again, report, snapshot, faint)
        if found and found.is_resolved and may_have_got_round(entry, code, report, self._sources.cells):
            return
        is_wanted = old.severity == "warning" or entry.change == Change.OFFERED
        if found and is_wanted and (found.is_resolved or entry.resembles(code)):
            outcomes[found.is_resolved].append(found.outcome)
            self.wants_caches_emptied |= entry.returns_memory
        if (found and found.outcome.caught_errors) or (report.truncated and not found and report.cell.status == "ok"):
            return  # it is open until a run shows how it has ended
        if found and found.outcome.is_left_over:
            entry.chosen, entry.is_left_over = entry.fix.title, entry.change == Change.OFFERED
            entry.wait_for_release()
        elif again is not None and name_of(again) == name:
            self._entries[name] = self._opened(replace(again, number=old.number), report, snapshot, is_maker=True)
            self._entries[name].is_dismissed = entry.is_dismissed
        elif entry.change and (report.cell.status == "ok" or again):  # what is known of it is about the old code
            del self._entries[name]

    def _take_in(self, finding: Finding, report: Report, snapshot: Snapshot) -> Finding:
        name = name_of(finding)
        entry = self._entries.get(name)
        taken = {it.finding.number for it in self._entries.values()}
        number = entry.finding.number if entry else next(it for it in count(1) if it not in taken)
        finding = replace(finding, number=number)
        if entry is None or (not entry.is_current and not entry.is_under_way and not finding.cause):
            self._entries[name] = self._opened(finding, report, snapshot)
        elif report.is_scanned and not entry.is_under_way:
            fresh = self._opened(finding, report, snapshot)
            if finding.cause and report.cell.status == "oom" and fresh.last != entry.last:
                self._entries[name] = fresh
            else:
                entry.finding = finding
                if not report.truncated or (fresh.held_bytes or 0) > (entry.held_bytes or 0):
                    entry.held_bytes = fresh.held_bytes
                entry.cells |= fresh.cells
        return finding

    def _opened(self, finding: Finding, report: Report, snapshot: Snapshot, is_maker: bool = False) -> OpenFinding:
        """`is_maker` says that the report's cell is known to have made the memory."""
        cell, at, usage = report.cell, finding.location, report.memory.get(finding.device)
        has_grown = usage is not None and 2 * (usage.change or 0) >= (finding.bytes or 0)
        is_users = cell.is_whole and bool(cell.execution_count) and not is_own_command(cell.source)
        is_maker = is_users and (is_maker or has_grown or not finding.standing or cell.status == "oom")
        own = {at.execution_count if at else None, cell.execution_count if is_maker else None}
        counts = [{*fix.rerun, *(edit.execution_count for edit in fix.edits)} for fix in finding.fixes]
        first, wanted = own.union(*counts[:1]), own.union(*counts)
        cells = {n: cell for cell in self._sources.cells if (n := cell.execution_count) is not None and n in wanted}
        is_pin = any(
            holding.root.is_pin and holding.root.name == finding.holder for holding in snapshot.holdings
        )  # no edit frees it
        last = None if is_pin else max((cell for cell in cells if cell in first), default=None)
        if usage and finding.cause and (failure := report.out_of_memory):  # with what it asked for in vain
            usage = replace(usage, peak=max(usage.peak or 0, (usage.after or 0) + (failure.requested_bytes or 0)))
        return OpenFinding(
            finding,
            cells,
            last=None if last is None else cells[last],
            usage=usage if is_maker else None,
            held_bytes=held_bytes(finding, snapshot),
            file=file_code(at.file) if at and at.file else None,
            stack=snapshot.stack if finding.cause and snapshot.failure else (),
        )

    def _publish(self) -> None:
        entries = {id(it.finding): it for it in reversed(self._entries.values())}
        in_order = (entries[id(it)] for it in ranked(it.finding for it in entries.values()))
        self.followed = tuple(it.followed(self._variables) for it in sorted(in_order, key=lambda it: not it.is_current))


def _same_fault(old: Finding, findings: Sequence[Finding], new: Sequence[Finding]) -> Finding | None:
    """It may have moved to another variable, or show under another rule. After running out, a note is no fault."""
    same = (
        finding
        for finding in findings
        if name_of(finding) == name_of(old) and (finding.severity == "warning" or not old.cause)
    )
    moved = (
        it
        for it in new
        if it.severity == "warning" and (it.rule == old.rule or (it.holder is not None and it.holder == old.holder))
    )
    return next(same, None) or next(moved, None)
