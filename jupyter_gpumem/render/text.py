"""Reports as plain text."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.model.diff import changes_of
from jupyter_gpumem.model.report import Finding, Fix, Report
from jupyter_gpumem.model.sharing import shared
from jupyter_gpumem.render import wording
from jupyter_gpumem.render.outcomes import outcome_lines
from jupyter_gpumem.render.post_mortem import post_mortem


def report_text(report: Report, now: bool = False) -> str:
    """With `now` it tells the present state and not a cell's change."""
    report = shared(report, plan=True)
    sections = ["\n".join(line for _, line in outcome_lines(report))]
    sections += [wording.headline(report, now), "\n".join(post_mortem(report)), *map(finding_text, report.findings)]
    sections += [*map(table_text, wording.tables(report, now)), "\n".join(wording.remarks(report, now))]
    return "\n\n".join(filter(None, sections))


def findings_text(findings: Sequence[Finding], lead: str = "") -> str:
    return "\n\n".join(filter(None, [lead, *map(finding_text, findings)]))


def finding_text(finding: Finding) -> str:
    lines = [
        f"{finding.severity}[{finding.rule}]: {finding.message}" + f" (finding {finding.number})" * bool(finding.number)
    ]
    if (location := finding.location) is not None:
        lines.append(f" --> {wording.where(location)}")
        if location.text:
            lines.append(f"{location.line:>4} | {location.text}")
    if finding.why:
        lines.append("why: " + finding.why.replace("\n", "\n     "))
    for at, fix in enumerate(finding.fixes):
        lines += _fix_lines(fix, in_full=at == 0)
    return "\n".join(lines)


def _fix_lines(fix: Fix, in_full: bool) -> list[str]:
    if not in_full:
        return [f"also: {fix.title}. Keeps results: {wording.keeps_results(fix)}."]
    lines = [f"fix: {fix.title}."]
    for name, changes in changes_of(fix):
        lines += [f"  in {name}:", *(f"  {line.mark} {line.text}".rstrip() for line in changes)]
    lines += [f"    {it}" for it in fix.example.splitlines()]
    if steps := wording.next_steps(fix):
        lines += [f"then: {steps}", *(f"    {it}" for it in wording.code_to_run(fix).splitlines())]
    return [*lines, f"keeps results: {wording.keeps_results(fix)}"]


def parts_text(parts: Sequence[str | wording.Table]) -> str:
    return "\n".join(it if isinstance(it, str) else f"\n{table_text(it)}\n" for it in parts).strip("\n")


def table_text(table: wording.Table) -> str:
    rows = [table.header, *([cell.replace("`", "") for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    fitted = (
        (
            cell.rjust(width) if at in table.numeric else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join("  ".join(cells).rstrip() for cells in fitted)
