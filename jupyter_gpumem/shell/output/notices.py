"""Decides what a cell shows without being asked: a new warning once, its end, an early warning, a post-mortem."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jupyter_gpumem.model.findings import Announced
from jupyter_gpumem.model.report import EarlyWarning, Finding, Followed, Report
from jupyter_gpumem.model.sharing import shared, shared_finding
from jupyter_gpumem.recording.follow_up.open_findings import OpenFindings

if TYPE_CHECKING:  # `%load_ext` does without these
    from jupyter_gpumem.shell.output.early_notice import EarlyNotice
    from jupyter_gpumem.shell.output.show import Output


class Notices:
    def __init__(
        self, publisher: Any, open_findings: OpenFindings, contained: Callable[[str], AbstractContextManager[None]]
    ) -> None:
        self._announced, self._open_findings, self._contained = Announced(), open_findings, contained
        self._publisher = publisher
        self._early: EarlyNotice | None = None  # of the running cell
        self._warning: tuple[EarlyWarning, Output] | None = None  # the latest that it was given
        self._cell_context: Context | None = None  # while a cell runs; it tells the kernel whose output this is
        self._early_lock = threading.Lock()
        self._spilling: set[str] = set()
        self._told: set[str] = set()  # the problems

    def begin_cell(self, publisher: Any) -> None:
        """`publisher` is the shell's, before the cell's `%%capture` can swap it."""
        self.close()
        self._publisher, self._cell_context = publisher, copy_context()

    def close(self) -> None:
        if early := self._take_early():
            early.close()

    def mark_shown(self, report: Report) -> None:
        self._announced.add(report)

    def warn_early(self, warning: EarlyWarning | None, typed_keys: Container[str]) -> None:
        """From any thread, after each sample and scan of the running cell."""
        if warning is None and self._early is None:
            return
        from jupyter_gpumem.shell.output.early_notice import EarlyNotice
        from jupyter_gpumem.shell.output.show import early_output

        latest = self._warning
        if warning is None:
            latest = None
        elif latest is None or latest[0] is not warning:
            latest = self._warning = (warning, early_output(warning, typed_keys))
        with self._early_lock:
            if (context := self._cell_context) is None:
                return
            early = self._early = self._early or context.copy().run(EarlyNotice, self._publisher, self._contained)
        context.copy().run(early.show, latest[1] if latest else None)

    def _take_early(self) -> EarlyNotice | None:
        with self._early_lock:
            early, self._early, self._warning, self._cell_context = self._early, None, None, None
        return early

    def after_cell(self, report: Report, *, asked: bool = False, now: bool = False) -> None:
        """With `now`, the report is of the present state, and the cell goes on."""
        early = None if now else self._take_early()
        outputs = []
        try:
            was_warned = early is not None and early.is_warning
            outputs = self._outputs(report, asked=asked, now=now, was_warned=was_warned)
        finally:
            if early is not None and early.close(outputs):
                outputs = []
        if outputs:
            from jupyter_gpumem.shell.output.show import announce

            for output in outputs:
                announce(self._publisher, output)

    def _outputs(self, report: Report, *, asked: bool, now: bool, was_warned: bool) -> list[Output]:
        followed = self._open_findings.followed
        warnings = self._take_new_warnings(report, followed)
        spills = self._take_new_spills(report)
        problems = self._take_new_problems(report)
        in_full = asked or report.out_of_memory is not None
        has_caught = any(usage.caught_errors for usage in report.memory.values())
        has_outcomes = bool(report.resolved or report.unresolved)
        if not any((has_caught, was_warned, in_full, warnings, spills, problems, has_outcomes)):
            return []
        from jupyter_gpumem.shell.output.show import answer_output, report_output

        if in_full:
            return [report_output(report, now=now) if asked else answer_output(report, is_late=now)]
        about_findings = _about_findings(report, warnings, followed, was_warned=was_warned)
        return [*about_findings, *_about_troubles(report, spills, problems)]

    def _take_new_warnings(self, report: Report, followed: Iterable[Followed]) -> list[Finding]:
        dismissed = [entry.finding.number for entry in followed if entry.is_dismissed]
        new = self._announced.add(report)
        return [finding for finding in new if finding.severity == "warning" and finding.number not in dismissed]

    def _take_new_spills(self, report: Report) -> list[str]:
        """The devices that have begun to spill into RAM."""
        before = self._spilling
        self._spilling = {device for device, usage in report.memory.items() if usage.spilled}
        return sorted(self._spilling - before)

    def _take_new_problems(self, report: Report) -> list[str]:
        problems = [problem for problem in report.problems if problem not in self._told]
        self._told.update(problems)
        return problems


def _about_findings(
    report: Report, new_warnings: list[Finding], followed: Iterable[Followed], *, was_warned: bool
) -> list[Output]:
    from jupyter_gpumem.render.wording.headline import report_headline
    from jupyter_gpumem.render.wording.remarks import children_lines
    from jupyter_gpumem.shell.output.show import findings_output, outcomes_output

    findings = new_warnings
    if was_warned:
        findings = [finding for finding in report.findings if finding.severity == "warning"]
    outputs = []
    if report.resolved or report.unresolved:
        outputs.append(outcomes_output(report, *_what_is_left(report, followed)))
        findings = _with_unresolved(findings, report)
    if findings or was_warned:
        shown = [shared_finding(finding, report.typed_keys) for finding in findings]
        lead = " ".join([report_headline(shared(report)), *children_lines(report)]) if was_warned else ""
        outputs.append(findings_output(shown, lead))
    return outputs


def _with_unresolved(findings: list[Finding], report: Report) -> list[Finding]:
    """A finding that a change has not mended is shown again, since the rerun has wiped the output that had it.

    One whose memory is only left over from the old code is not shown.
    """
    outcomes = {(outcome.rule, outcome.holder): outcome for outcome in report.unresolved}

    def is_shown(finding: Finding) -> bool:
        outcome = outcomes.get((finding.rule, finding.holder))
        return finding in findings if outcome is None else not outcome.is_left_over

    return list(filter(is_shown, report.findings))


def _about_troubles(report: Report, spills: list[str], problems: list[str]) -> list[Output]:
    from jupyter_gpumem.render.wording.remarks import caught_errors, spill
    from jupyter_gpumem.shell.output.show import lines_output

    lines = [spill(device, report.memory[device]) for device in spills]
    lines += [f"jupyter-gpumem: {problem}" for problem in problems]
    lines += [text for text, has_left_memory in caught_errors(report) if has_left_memory]
    return [lines_output(*lines)] if lines else []


def _what_is_left(report: Report, followed: Iterable[Followed]) -> list[str]:
    """The steps that would release what the old code has left behind, and what the allocator keeps."""
    from jupyter_gpumem.render.outcomes import RETURN_COMMAND, kept_memory
    from jupyter_gpumem.render.wording.fixes import next_steps

    left_over = [(outcome.rule, outcome.holder) for outcome in report.unresolved if outcome.is_left_over]
    lines = []
    for entry in followed:
        finding = entry.finding
        if (finding.rule, finding.holder) not in left_over:
            continue
        for fix in shared_finding(finding, report.typed_keys).fixes:
            if fix.title == entry.chosen and (steps := next_steps(replace(fix, remark=""), finding.number)):
                lines.append(steps)
    if report.resolved and (kept := kept_memory(report.memory)):
        lines.append(f"{kept} {RETURN_COMMAND}")
    return lines
