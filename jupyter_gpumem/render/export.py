"""The whole history as one page that opens offline."""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Literal
from uuid import uuid4

from jupyter_gpumem.model.findings import new_findings
from jupyter_gpumem.model.report import Report
from jupyter_gpumem.model.sharing import shared, without_code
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

Source = Literal["whole", "findings", "none"]  # how much code a file of reports has

_OUR_PAGE = _HEAD[: _HEAD.index("<style>")]
_OUR_JSON = re.compile(r'\s*(\[\s*(\]\s*|\{\s*"format": \d+,\s*"cell": \{\s*"execution_count".*))?', re.DOTALL)
SNAPSHOT_MARK = "jupyter-gpumem snapshot"  # the first key of the dict in a pickle of ours
_OUR_SNAPSHOT = re.compile(f"\ufffd\x04.{{0,20}}{SNAPSHOT_MARK}", re.DOTALL)


def history_page(reports: Sequence[Report], source: Source = "findings") -> str:
    if not reports:
        return _HEAD + "<p>No cell has been recorded.</p>"
    cells = [report.cell.source if source == "whole" else None for report in reports]
    reports = [
        shared(report, title=True) if source == "whole" else _with_less_code(report, source) for report in reports
    ]
    chart = history_figure(reports).to_html(full_html=False, include_plotlyjs=True, config=CONFIG)
    parts = [_HEAD, chart, f"<noscript>{history_drawing(reports)}</noscript>", table_html(history_table(reports))]
    parts.append("<h2>Reports</h2>")
    for report, findings, cell in zip(reports, new_findings(reports), cells, strict=True):
        code = f"<pre>{escape(cell)}</pre>" if cell else ""
        title = escape(": ".join([f"Cell {cell_label(report.cell)}", *(finding.rule for finding in findings[:1])]))
        body = code + report_html(report)
        parts.append(f"<details{' open' if findings else ''}><summary>{title}</summary>{body}</details>")
    return "\n".join(parts)


def history_json(reports: Sequence[Report], source: Source = "findings") -> str:
    kept = reports if source == "whole" else [_with_less_code(report, source) for report in reports]
    return json.dumps([report.to_dict() for report in kept], indent=1) + "\n"


def _with_less_code(report: Report, source: Source) -> Report:
    """A file quotes only the lines of findings, unless it was asked to have whole cells."""
    report = without_code(report) if source == "none" else shared(report)
    return replace(
        report, lines=tuple(replace(line, location=replace(line.location, text=None)) for line in report.lines)
    )


def check_replaceable(path: Path) -> None:
    """Raises FileExistsError unless there is no such file, or it is empty or an earlier report."""
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            head = file.read(2 * len(_OUR_PAGE))
        if not (head.startswith(_OUR_PAGE) or _OUR_JSON.fullmatch(head) or _OUR_SNAPSHOT.match(head)):
            cause = "it exists, and is not a report of jupyter-gpumem. Choose another name, or add --force"
            raise FileExistsError(errno.EEXIST, cause)


def write_whole(path: Path, contents: str | bytes, *, force: bool = False) -> None:
    """Writes all of `contents` or raises OSError, in which case a file that was there is untouched."""
    path = Path(os.path.realpath(path))
    if not force:
        check_replaceable(path)
    draft = path.with_name(f".gpumem-{uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, draft)
            file.write(contents.encode(errors="replace") if isinstance(contents, str) else contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        if os.path.exists(draft):
            draft.unlink()
