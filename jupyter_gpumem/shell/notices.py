"""Decides what a cell shows without being asked: a new warning once, an early warning, a post-mortem."""

from __future__ import annotations

from uuid import uuid4

from jupyter_gpumem.model.report import EarlyWarning, Finding, Report


class Notices:
    def __init__(self) -> None:
        self._shown: dict[object, bool] = {}  # each warning that the user has seen, and whether it stood
        self._early: str | None = None  # the display id of the running cell's early warning

    def mark_shown(self, report: Report) -> None:
        # A warning that went away and comes back is new again.
        self._shown = {key: stood for key, stood in self._shown.items() if not stood}
        self._shown.update({_key(it): it.standing for it in report.findings if it.severity == "warning"})

    def warn_early(self, warning: EarlyWarning) -> None:
        from jupyter_gpumem.render.wording import early_warning_sentence
        from jupyter_gpumem.shell.show import show_findings

        is_update, self._early = self._early is not None, self._early or uuid4().hex
        show_findings(
            [warning.finding] if warning.finding else [], early_warning_sentence(warning), self._early, is_update
        )

    def after_cell(self, report: Report, asked: bool = False, now: bool = False) -> None:
        news = [it for it in report.findings if it.severity == "warning" and _key(it) not in self._shown]
        self.mark_shown(report)
        in_full = asked or report.out_of_memory is not None
        early, self._early = self._early, None
        if not (early or in_full or news or report.problems):
            return
        from jupyter_gpumem.render.wording import headline
        from jupyter_gpumem.shell.show import show_findings, show_lines, show_report

        if early is not None:
            # If the cell cleared its output, the early warning is gone, and an update of it would not show.
            stays = not in_full and "clear_output" not in (report.cell.source or "")
            findings = [it for it in report.findings if it.severity == "warning" and stays]
            lead = "" if in_full else headline(report)
            show_findings(findings, lead, early, update=True)
            news = [] if stays else news
        if in_full:
            show_report(report, now)
            return
        if news:
            show_findings(news)
        if report.problems:
            show_lines(*(f"jupyter-gpumem: {problem}" for problem in report.problems))


def _key(finding: Finding) -> object:
    """Stays the same when a cell is run again, or the holder is renamed on its way out of a function."""
    return finding.rule, finding.location.text if finding.location else finding.holder
