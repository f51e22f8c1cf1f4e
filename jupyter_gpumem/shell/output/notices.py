"""Decides what a cell shows without being asked: a new warning once, its end, an early warning, a post-mortem."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jupyter_gpumem.model.findings import Announced
from jupyter_gpumem.model.report import EarlyWarning, Followed, Report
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

    def after_cell(self, report: Report, asked: bool = False, now: bool = False) -> None:
        """With `now`, the report is of the present state, and the cell goes on."""
        early, outputs = None if now else self._take_early(), []
        try:
            outputs = self._outputs(report, asked, now, was_warned=early is not None and early.is_warning)
        finally:
            if early is not None and early.close(outputs):
                outputs = []
        if outputs:
            from jupyter_gpumem.shell.output.show import announce

            for output in outputs:
                announce(self._publisher, output)

    def _outputs(self, report: Report, asked: bool, now: bool, was_warned: bool) -> list[Output]:
        followed = self._open_findings.followed
        dismissed = [it.finding.number for it in followed if it.is_dismissed]
        new = [it for it in self._announced.add(report) if it.severity == "warning" and it.number not in dismissed]
        in_full = asked or report.out_of_memory is not None
        spilling = {device for device, it in report.memory.items() if it.spilled}
        spills, self._spilling = sorted(spilling - self._spilling), spilling
        problems = [problem for problem in report.problems if problem not in self._told]
        self._told.update(problems)
        has_caught = any(it.caught_errors for it in report.memory.values())
        has_outcomes = bool(report.resolved or report.unresolved)
        if not (has_caught or was_warned or in_full or new or spills or problems or has_outcomes):
            return []
        from jupyter_gpumem.render.wording import caught_errors, children_lines, headline, spill
        from jupyter_gpumem.shell.output.show import (
            answer_output,
            findings_output,
            lines_output,
            outcomes_output,
            report_output,
        )

        if in_full:
            return [report_output(report, now) if asked else answer_output(report, is_late=now)]
        if was_warned:
            new = [finding for finding in report.findings if finding.severity == "warning"]
        outputs = []
        if has_outcomes:
            outputs.append(outcomes_output(report, *_what_is_left(report, followed)))
            # The cell's new output has taken the place of the old, which had the warning.
            is_left_over = {(it.rule, it.holder): it.is_left_over for it in report.unresolved}
            new = [
                finding
                for finding in report.findings
                if not is_left_over.get((finding.rule, finding.holder), finding not in new)
            ]
        if new or was_warned:
            new = [shared_finding(it, report.typed_keys) for it in new]
            lead = " ".join([headline(shared(report)), *children_lines(report)]) if was_warned else ""
            outputs.append(findings_output(new, lead))
        lines = [
            *(spill(it, report.memory[it]) for it in spills),
            *(f"jupyter-gpumem: {problem}" for problem in problems),
        ]
        lines += [text for text, has_left_memory in caught_errors(report) if has_left_memory]
        return [*outputs, lines_output(*lines)] if lines else outputs


def _what_is_left(report: Report, followed: Iterable[Followed]) -> list[str]:
    from jupyter_gpumem.render.outcomes import RETURN_COMMAND, kept_memory
    from jupyter_gpumem.render.wording import next_steps

    waiting = [(it.rule, it.holder) for it in report.unresolved if it.is_left_over]
    lines = [
        next_steps(replace(fix, remark=""), it.finding.number)
        for it in followed
        if (it.finding.rule, it.finding.holder) in waiting
        for fix in shared_finding(it.finding, report.typed_keys).fixes
        if fix.title == it.chosen
    ]
    kept = kept_memory(report.memory) if report.resolved else ""
    return [*filter(None, lines), *[f"{kept} {RETURN_COMMAND}"] * bool(kept)]
