"""Decides what a cell shows without being asked: a new warning once, an early warning, a post-mortem."""

from __future__ import annotations

from uuid import uuid4

from jupyter_gpumem.model.findings import Announced
from jupyter_gpumem.model.report import EarlyWarning, Report


class Notices:
    def __init__(self) -> None:
        self._announced = Announced()
        self._early: str | None = None  # the display id of the running cell's early warning

    def mark_shown(self, report: Report) -> None:
        self._announced.add(report)

    def warn_early(self, warning: EarlyWarning) -> None:
        from jupyter_gpumem.render.wording import early_warning_sentence
        from jupyter_gpumem.shell.show import show_findings

        is_update, self._early = self._early is not None, self._early or uuid4().hex
        show_findings(
            [warning.finding] if warning.finding else [], early_warning_sentence(warning), self._early, is_update
        )

    def after_cell(self, report: Report, asked: bool = False, now: bool = False) -> None:
        new = [it for it in self._announced.add(report) if it.severity == "warning"]
        in_full = asked or report.out_of_memory is not None
        early, self._early = self._early, None
        if not (early or in_full or new or report.problems):
            return
        from jupyter_gpumem.render.wording import headline
        from jupyter_gpumem.shell.show import show_findings, show_lines, show_report

        if early is not None:
            # If the cell cleared its output, the early warning is gone, and an update of it would not show.
            stays = not in_full and "clear_output" not in (report.cell.source or "")
            findings = [it for it in report.findings if it.severity == "warning" and stays]
            lead = "" if in_full else headline(report)
            show_findings(findings, lead, early, update=True)
            new = [] if stays else new
        if in_full:
            show_report(report, now)
            return
        if new:
            show_findings(new)
        if report.problems:
            show_lines(*(f"jupyter-gpumem: {problem}" for problem in report.problems))
