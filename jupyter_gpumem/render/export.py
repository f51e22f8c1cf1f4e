"""The whole history as one page that opens offline."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from uuid import uuid4

from jupyter_gpumem.model.findings import new_findings
from jupyter_gpumem.model.report import Finding, Report
from jupyter_gpumem.render.charts.bundle import CONFIG
from jupyter_gpumem.render.charts.history import history_drawing, history_figure
from jupyter_gpumem.render.history import history_table
from jupyter_gpumem.render.html import report_html, table_html
from jupyter_gpumem.render.labels import cell_label

# The policy makes "offline" a fact: the browser refuses every request that the page might make.
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<title>Memory history</title>
<style>
:root { color-scheme: light dark; font: 14px/1.5 system-ui, sans-serif }
body { max-width: 1000px; margin: 24px auto; padding: 0 16px }
body > details { margin: 6px 0 }
body > details > summary { cursor: pointer; font-weight: 600 }
body > details > pre { padding: 8px; background: #8882; overflow-x: auto }
</style>
<body>
<h1>Memory history</h1>
"""
_NAME = re.compile(r"%?[\w.:]+(\(\))?")


def history_page(reports: Sequence[Report], source: bool = True) -> str:
    if not reports:
        return _HEAD + "<p>No cell has been recorded.</p>"
    if not source:
        reports = [without_source(report) for report in reports]
    chart = history_figure(reports).to_html(full_html=False, include_plotlyjs=True, config=CONFIG)
    parts = [_HEAD, chart, f"<noscript>{history_drawing(reports)}</noscript>", table_html(history_table(reports))]
    parts.append("<h2>Reports</h2>")
    for report, findings in zip(reports, new_findings(reports), strict=True):
        code = f"<pre>{escape(report.cell.source)}</pre>" if report.cell.source else ""
        title = escape(": ".join([f"Cell {cell_label(report.cell)}", *(one.rule for one in findings[:1])]))
        body = code + report_html(report)
        parts.append(f"<details{' open' if findings else ''}><summary>{title}</summary>{body}</details>")
    return "\n".join(parts)


def without_source(report: Report) -> Report:
    """The figures, names and advice, with no code."""
    findings = tuple(_finding_without_source(finding) for finding in report.findings)
    return replace(report, cell=replace(report.cell, source=None), findings=findings)


def _finding_without_source(finding: Finding) -> Finding:
    holders = (finding.holder, *finding.other_holders)

    def names_only(sentence: str) -> str:
        """A sentence may quote a piece of the user's code."""
        return re.sub(
            r"`([^`]+)`",
            lambda quoted: quoted[0] if quoted[1] in holders or _NAME.fullmatch(quoted[1]) else "`…`",
            sentence,
        )

    fixes = tuple(
        replace(fix, title=names_only(fix.title), reason=names_only(fix.reason), edits=(), diff=None, run=None)
        for fix in finding.fixes
    )
    location = finding.location and replace(finding.location, text=None)
    message, why = names_only(finding.message), names_only(finding.why)
    return replace(finding, message=message, why=why, location=location, fixes=fixes)


def write_whole(path: Path, text: str) -> None:
    """Writes all of `text` or raises OSError, in which case a file that was there is untouched."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".gpumem-{uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            if path.is_file():
                shutil.copymode(path, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        if os.path.exists(draft):
            draft.unlink()
