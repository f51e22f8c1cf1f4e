"""The history of all cells as a table."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.model.findings import new_findings
from jupyter_gpumem.model.report import RAM, Report
from jupyter_gpumem.model.sizes import device_label, format_change
from jupyter_gpumem.render.labels import cell_label, clip, first_line
from jupyter_gpumem.render.wording import Table, format_peak


def history_table(reports: Sequence[Report]) -> Table:
    devices = devices_of(reports)
    figures = [f"{device_label(device)} {what}" for device in devices for what in ("change", "peak")]
    has_code = any(report.cell.source for report in reports)
    rows = []
    for report, findings in zip(reports, new_findings(reports), strict=True):
        usages = [report.memory.get(device) for device in devices]
        pairs = [(format_change(usage.change), format_peak(usage)) if usage else ("", "") for usage in usages]
        notes = [f"{one.rule} (`{one.holder}`)" if one.holder else one.rule for one in findings]
        if report.cell.status != "ok":
            notes.append("out of memory" if report.cell.status == "oom" else report.cell.status)
        code = clip(first_line(report.cell), 50).replace("`", "'")
        row = (cell_label(report.cell), *(text for pair in pairs for text in pair), ", ".join(notes))
        rows.append(row + (code and f"`{code}`",) * has_code)
    return Table(("Cell", *figures, "Findings") + ("Code",) * has_code, rows, tuple(range(1, len(figures) + 1)))


def devices_of(reports: Sequence[Report]) -> list[str]:
    """The devices that were ever used, and then RAM."""
    used = {device for report in reports for device, usage in report.memory.items() if usage.peak}
    return [*sorted(used - {RAM}), RAM]
