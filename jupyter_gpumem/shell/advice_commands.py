"""`%gpumem fix` and `%gpumem explain`."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpumem.advisor.pages import rule_pages
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.render import html, text
from jupyter_gpumem.shell.command import Command, unknown, whole_number
from jupyter_gpumem.shell.show import show, show_lines

if TYPE_CHECKING:
    from jupyter_gpumem.shell.extension import Extension

_OUR_MAGIC = re.compile(r"\A\s*%%gpumem.*\n")


def fix(extension: Extension, arguments: list[str]) -> None:
    if len(arguments) > 1:
        raise UsageError("%gpumem fix takes at most the number of a finding, as in `%gpumem fix 2`.")
    number = whole_number("fix", arguments[0]) if arguments else 1
    findings = _last_findings(extension) or extension.recorder.inspect().findings
    if not findings:
        show_lines("There is no finding to fix.")
        return
    if number > len(findings):
        listing = ", ".join(f"{at} ({it.rule})" for at, it in enumerate(findings, 1))
        raise UsageError(f"%gpumem fix: there is no finding {number}. Choose from {listing}.")
    finding = findings[number - 1]
    source, lead = _new_cell(finding.fixes[0] if finding.fixes else Fix(""))
    if source is not None:
        extension.shell.set_next_input(source)
    shown = [replace(finding, why="")]
    lead = f"Finding {number} of {len(findings)}. " * (len(findings) > 1) + lead
    show(text.findings_text(shown, lead), html.findings_html(shown, lead))


def _last_findings(extension: Extension) -> tuple[Finding, ...]:
    """Those of the last report. A peak is in only one cell's report, so look past our own commands for it."""
    for report in reversed(extension.recorder.reports):
        if report.findings or not (report.cell.source or "").lstrip().startswith("%gpumem"):
            return report.findings
    return ()


def _new_cell(fix: Fix) -> tuple[str | None, str]:
    """Its source, and a sentence about it. A front end adds only one cell for each request."""
    if len(fix.edits) > 1:
        bodies = [_OUR_MAGIC.sub("", it.source) for it in fix.edits]
        if not any(it.lstrip().startswith("%%") for it in bodies):
            cells = [f"# cell [{it.execution_count}]\n{body}" for it, body in zip(fix.edits, bodies, strict=True)]
            return "\n\n".join(cells), "The corrected cells are in one new cell below. Nothing has been run."
    if fix.edits:
        edit = fix.edits[0]
        return edit.source, f"The corrected cell [{edit.execution_count}] is in a new cell below. Nothing has been run."
    if fix.diff:
        return None, "The code to change is in a file, which has been left as it is."
    if fix.run:
        return fix.run, "The code to run is in a new cell below. Nothing has been run."
    return None, "No safe rewrite is known for this code, so the fix is only a suggestion."


def explain(extension: Extension, arguments: list[str]) -> None:
    pages = rule_pages()
    if len(arguments) != 1:
        raise UsageError(f"%gpumem explain takes one rule: {', '.join(pages)}.")
    code = arguments[0].lower().replace("_", "-")
    if code not in pages:
        raise UsageError(f"%gpumem explain: {unknown('rule', arguments[0], list(pages))}")
    display({"text/plain": pages[code], "text/markdown": pages[code]}, raw=True)


FIX = Command("fix", "[N]", "Put the corrected code for finding N into a new cell", fix)
EXPLAIN = Command("explain", "RULE", "The rule's page", explain, complete=lambda extension: list(rule_pages()))
