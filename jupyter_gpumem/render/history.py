"""The history of all cells as a table."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.model.findings import new_findings
from jupyter_gpumem.model.report import RAM, Finding, Report
from jupyter_gpumem.model.sharing import cell_title
from jupyter_gpumem.model.sizes import device_label, format_change
from jupyter_gpumem.render.labels import cell_label, clip
from jupyter_gpumem.render.wording.phrases import format_peak
from jupyter_gpumem.render.wording.tables import Table


def history_table(reports: Sequence[Report]) -> Table:
    devices = devices_of(reports)
    figures = [f"{device_label(device)} {what}" for device in devices for what in ("change", "peak")]
    has_code = any(report.cell.source for report in reports)
    header = ["Cell", *figures, "Findings"]
    if has_code:
        header.append("Code")
    rows = []
    for report, findings in zip(reports, new_findings(reports), strict=True):
        row = [cell_label(report.cell)]
        for device in devices:
            usage = report.memory.get(device)
            row += [format_change(usage.change), format_peak(usage)] if usage else ["", ""]
        row.append(_notes(report, findings))
        if has_code:
            code = clip(cell_title(report.cell), 50).replace("`", "'")
            row.append(f"`{code}`" if code else "")
        rows.append(tuple(row))
    return Table(tuple(header), rows, numeric=tuple(range(1, len(figures) + 1)))


def _notes(report: Report, findings: Sequence[Finding]) -> str:
    notes = [f"{finding.rule} (`{finding.holder}`)" if finding.holder else finding.rule for finding in findings]
    if report.cell.status != "ok":
        notes.append("out of memory" if report.cell.status == "oom" else report.cell.status)
    return ", ".join(notes)


def devices_of(reports: Sequence[Report]) -> list[str]:
    """The devices that were ever used, and then RAM."""
    used = {device for report in reports for device, usage in report.memory.items() if usage.peak}
    return [*sorted(used - {RAM}), RAM]
