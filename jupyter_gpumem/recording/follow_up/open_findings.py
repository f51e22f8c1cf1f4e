"""All findings of a kernel that the user may still act on, under numbers that stay the same."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import count

from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.model.evidence import Code, Snapshot
from jupyter_gpumem.model.findings import name_of, ranked
from jupyter_gpumem.model.report import Finding, FindingState, Followed, Report, Usage
from jupyter_gpumem.recording.follow_up.open_finding import OpenFinding
from jupyter_gpumem.recording.follow_up.same_cell import Change
from jupyter_gpumem.recording.follow_up.verdict import Verdict, held_bytes, is_held, verdict
from jupyter_gpumem.recording.options import Options
from jupyter_gpumem.recording.sources import Sources, file_code

_MOST_KEPT = 20  # of those that the latest report no longer has


class OpenFindings:
    def __init__(self, sources: Sources, options: Options, variables: Container[str]) -> None:
        self._sources, self._options, self._variables = sources, options, variables
        self._entries: dict[str, OpenFinding] = {}
        self.followed: tuple[Followed, ...] = ()  # the most useful first; safe to read from any thread
        self.wants_caches_emptied = False  # since the latest cell has ended a fix

    @property
    def warnings(self) -> int:
        """How many the user has neither mended nor dismissed."""
        return sum(one.state.needs_attention and one.finding.severity == "warning" for one in self.followed)

    def awaits(self, code: Code) -> bool:
        """Whether this cell will show if a change has helped, so that it deserves a full scan."""
        return any((whole := entry.whole_cell(code)) and entry.is_decided_by(whole) for entry in self._entries.values())

    def is_fresh(self, name: str) -> bool:
        return name in self._entries and self._entries[name].is_fresh

    def state_of(self, name: str) -> FindingState:
        return self._entries[name].state if name in self._entries else FindingState.GONE

    def choose(self, name: str, title: str, *, returns_memory: bool = False) -> None:
        if entry := self._entries.get(name):
            entry.choose(title)
            entry.returns_memory = returns_memory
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
        new = [finding for finding in report.findings if name_of(finding) not in self._entries]
        verdicts = []
        for name, entry in list(self._entries.items()):
            if deciding := self._note_cell(entry, code, report):
                again = _same_fault(entry.finding, report.findings, new)
                verdicts.append(self._decide(name, deciding, again, report, snapshot, faint))
        if told := [one for one in verdicts if one is not None]:
            resolved = tuple(one.outcome for one in told if one.is_resolved)
            unresolved = tuple(one.outcome for one in told if not one.is_resolved)
            report = replace(report, resolved=resolved, unresolved=unresolved)
        return self.number(report, snapshot)

    def number(self, report: Report, snapshot: Snapshot, *, is_asked: bool = False) -> Report:
        """Take the report's findings in. For a command, which `is_asked`, the advisor has written all fixes anew."""
        if not (self._entries or report.findings or self.followed):
            return report
        findings = tuple(self._take_in(finding, report, snapshot) for finding in report.findings)
        current = set(map(name_of, findings))
        for name, entry in list(self._entries.items()):
            _note_report(entry, report, snapshot, has_finding=name in current)
            if is_asked and name in current and not entry.is_under_way:
                entry.is_fresh = True
            if not _is_of_use(entry) or self._options.ignores(entry.finding):
                del self._entries[name]
        ended = [name for name, entry in self._entries.items() if not entry.is_current]
        for name in ended[:-_MOST_KEPT]:
            del self._entries[name]
        self._publish()
        return replace(report, findings=findings)

    def _note_cell(self, entry: OpenFinding, code: Code, report: Report) -> Code | None:
        """Gives the whole cell's code, if this run shows whether a change has helped."""
        if not is_own_command(code.text):
            entry.is_fresh = False
            if entry.has_done_all_steps:  # the user has seen that, and has gone on
                entry.chosen, entry.returns_memory = None, False
        whole = entry.whole_cell(code)
        if whole is None:
            entry.note_first_part(code)
            return None
        is_released = entry.is_left_over and name_of(entry.finding) not in map(name_of, report.findings)
        is_decided = is_released or entry.is_decided_by(whole)
        had_steps_left = entry.has_steps_left
        entry.note_run(whole, report, self._variables)
        if entry.returns_memory and had_steps_left and not entry.has_steps_left:
            self.wants_caches_emptied = True
        return whole if is_decided and report.cell.status in ("ok", "oom") else None

    def _decide(
        self,
        name: str,
        code: Code,
        again: Finding | None,
        report: Report,
        snapshot: Snapshot,
        faint: Callable[[], Sequence[Finding]],
    ) -> Verdict | None:
        """The finding's cell has run again. Gives the verdict, if the user is to be told of one."""
        from jupyter_gpumem.recording.follow_up.ways_around import may_have_got_round  # `%load_ext` does without it

        entry = self._entries[name]
        old = entry.finding
        has_file_changed = entry.file is not None and entry.file != file_code(entry.file.file or "")
        steps_stand_for_edit = old.cause is not None and entry.is_taken_up and not entry.has_steps_left
        if has_file_changed or steps_stand_for_edit:
            entry.note_change(Change.CODE)
        found = verdict(entry, again, report, snapshot, faint)
        if found and found.is_resolved and may_have_got_round(entry, code, report, self._sources.cells):
            return None
        is_wanted = old.severity == "warning" or entry.change == Change.OFFERED
        is_told = found is not None and is_wanted and (found.is_resolved or entry.resembles(code))
        if is_told and entry.returns_memory:
            self.wants_caches_emptied = True
        self._move_on(name, found, again, report, snapshot)
        return found if is_told else None

    def _move_on(
        self, name: str, found: Verdict | None, again: Finding | None, report: Report, snapshot: Snapshot
    ) -> None:
        entry, has_ended = self._entries[name], report.cell.status == "ok"
        if (found and found.outcome.caught_errors) or (report.truncated and not found and has_ended):
            return  # it is open until a run shows how it has ended
        if found and found.outcome.is_left_over:
            entry.chosen, entry.is_left_over = entry.fix.title, entry.change == Change.OFFERED
            entry.wait_for_release()
        elif again is not None and name_of(again) == name:
            again = replace(again, number=entry.finding.number)
            self._entries[name] = self._opened(again, report, snapshot, is_maker=True)
            self._entries[name].is_dismissed = entry.is_dismissed
        elif entry.change and (has_ended or again):  # what is known of it is about the old code
            del self._entries[name]

    def _take_in(self, finding: Finding, report: Report, snapshot: Snapshot) -> Finding:
        name = name_of(finding)
        entry = self._entries.get(name)
        finding = replace(finding, number=entry.finding.number if entry else self._free_number())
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

    def _free_number(self) -> int:
        taken = {entry.finding.number for entry in self._entries.values()}
        return next(number for number in count(1) if number not in taken)

    def _opened(self, finding: Finding, report: Report, snapshot: Snapshot, *, is_maker: bool = False) -> OpenFinding:
        """`is_maker` says that the report's cell is known to have made the memory."""
        cell, at = report.cell, finding.location
        is_users = cell.is_whole and bool(cell.execution_count) and not is_own_command(cell.source)
        is_maker = is_users and (is_maker or _has_made(report, finding))
        own = {at.execution_count if at else None, cell.execution_count if is_maker else None}
        of_fixes = [{*fix.rerun, *(edit.execution_count for edit in fix.edits)} for fix in finding.fixes]
        cells = self._cells_numbered(own.union(*of_fixes))
        deciding = self._cells_numbered(own.union(*of_fixes[:1]))
        return OpenFinding(
            finding=finding,
            cells=cells,
            last=deciding[max(deciding)] if deciding and not _is_held_by_ipython(finding, snapshot) else None,
            usage=_usage_for(finding, report) if is_maker else None,
            held_bytes=held_bytes(finding, snapshot),
            file=file_code(at.file) if at and at.file else None,
            stack=snapshot.stack if finding.cause and snapshot.failure else (),
        )

    def _cells_numbered(self, counts: Container[int | None]) -> dict[int, Code]:
        cells = self._sources.cells
        return {cell.execution_count: cell for cell in cells if cell.execution_count and cell.execution_count in counts}

    def _publish(self) -> None:
        entries = {id(entry.finding): entry for entry in reversed(self._entries.values())}
        in_order = [entries[id(finding)] for finding in ranked(entry.finding for entry in entries.values())]
        in_order.sort(key=lambda entry: not entry.is_current)
        self.followed = tuple(entry.followed(self._variables) for entry in in_order)


def _has_made(report: Report, finding: Finding) -> bool:
    usage = report.memory.get(finding.device)
    has_grown = usage is not None and 2 * (usage.change or 0) >= (finding.bytes or 0)
    return has_grown or not finding.standing or report.cell.status == "oom"


def _usage_for(finding: Finding, report: Report) -> Usage | None:
    """After running out, its peak includes what the cell asked for in vain."""
    usage, failure = report.memory.get(finding.device), report.out_of_memory
    if usage is None or failure is None or not finding.cause:
        return usage
    return replace(usage, peak=max(usage.peak or 0, (usage.after or 0) + (failure.requested_bytes or 0)))


def _note_report(entry: OpenFinding, report: Report, snapshot: Snapshot, *, has_finding: bool) -> None:
    # A peak is in only one cell's report, and the user's next command is likely to be about it.
    is_own = is_own_command(report.cell.source) or not report.cell.source
    entry.is_current = has_finding or (entry.is_current and is_own and not entry.finding.standing)
    if entry.is_current:
        entry.is_freed = False
    elif report.is_scanned:
        entry.is_freed = not (snapshot.truncated or is_held(entry.finding, snapshot) or _has_moved(entry, snapshot))


def _has_moved(entry: OpenFinding, snapshot: Snapshot) -> bool:
    """Whether its variable has gone, and another still has the memory, as after `kept = losses; del losses`."""
    deleted = (variable for variable in snapshot.deleted if variable.name == entry.variable)
    still_held = sum(size for variable in deleted for size in (*variable.kept.values(), *variable.likely.values()))
    return 2 * still_held >= (entry.finding.bytes or 1)


def _is_of_use(entry: OpenFinding) -> bool:
    if entry.is_current:
        return True
    if entry.last is None:  # no run can judge it, but the panel has yet to say what its steps have freed
        return entry.returns_memory and entry.chosen is not None
    return entry.finding.severity == "warning" or entry.is_taken_up


def _is_held_by_ipython(finding: Finding, snapshot: Snapshot) -> bool:
    """No edit frees that."""
    return any(holding.root.is_pin and holding.root.name == finding.holder for holding in snapshot.holdings)


def _same_fault(old: Finding, findings: Sequence[Finding], new: Sequence[Finding]) -> Finding | None:
    """It may have moved to another variable, or show under another rule. After running out, a note is no fault."""
    for finding in findings:
        if name_of(finding) == name_of(old) and (finding.severity == "warning" or not old.cause):
            return finding
    for finding in new:
        has_same_holder = finding.holder is not None and finding.holder == old.holder
        if finding.severity == "warning" and (finding.rule == old.rule or has_same_holder):
            return finding
    return None
