"""A bare `%gpumem`: memory as it is now."""

from __future__ import annotations

from jupyter_gpumem.model.report import Finding
from jupyter_gpumem.render.wording.phrases import where
from jupyter_gpumem.shell.command import Command, Context
from jupyter_gpumem.shell.output.show import show_lines, show_report


def run(context: Context, arguments: list[str]) -> None:
    report = context.recorder.inspect()
    context.notices.mark_shown(report)
    show_report(report, now=True)
    listed = [finding.number for finding in report.findings]
    earlier = [entry.finding for entry in context.open_findings.followed if entry.finding.number not in listed]
    if lines := [_earlier(finding) for finding in earlier if finding.severity == "warning" and not finding.standing]:
        show_lines(*lines)


def _earlier(finding: Finding) -> str:
    place = f" in {where(finding.location)}" if finding.location and not finding.location.file else ""
    return (
        f"Finding {finding.number} ({finding.rule}{place}) is about a peak that has passed, and that comes back when"
        f" the code runs again. `%gpumem fix {finding.number}` has its fix."
    )


COMMAND = Command(name="", usage="", summary="Memory now, its largest holders and the open findings", run=run)
