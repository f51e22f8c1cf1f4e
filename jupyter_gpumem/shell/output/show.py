"""Puts things below the running cell, as HTML with a plain-text form."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import partial
from html import escape
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.display import display

from jupyter_gpumem.model.masking import masked_sentence
from jupyter_gpumem.model.report import EarlyWarning, Finding, Fix, Report
from jupyter_gpumem.model.sharing import shared, shared_finding
from jupyter_gpumem.render import early_warning, html, text
from jupyter_gpumem.render.outcomes import outcome_lines
from jupyter_gpumem.render.post_mortem.answer import answer_to
from jupyter_gpumem.render.wording.fixes import fix_hint
from jupyter_gpumem.render.wording.tables import Table

Output = dict[str, str]  # by media type


def announce(publisher: Any, output: Output, display_id: str | None = None, *, update: bool = False) -> None:
    """For what the user did not ask for, which must not land in output that they capture or redirect."""
    if type(publisher) is not DisplayPublisher:
        publisher.publish(output, transient={"display_id": display_id} if display_id else None, update=update)
    elif output["text/plain"]:  # in a terminal it would print to `sys.stdout`, which may be a file of theirs
        print(output["text/plain"], file=sys.__stdout__, flush=True)


def lines_output(*lines: str) -> Output:
    return _output("\n".join(lines), html.page(*map(html.paragraph, lines)))


def findings_output(findings: Sequence[Finding], lead: str = "") -> Output:
    hint = fix_hint(findings)
    return _output(f"{text.findings_text(findings, lead)}\n{hint}".strip(), html.findings_html(findings, lead, hint))


def early_output(warning: EarlyWarning, typed_keys: Container[str]) -> Output:
    lead = masked_sentence(early_warning.early_warning_sentence(warning), typed_keys)
    code, advice = early_warning.code_line(warning), early_warning.advice(warning)
    lines = [lead, f"    {code}", advice] if code else [lead, advice]
    plain = "\n".join(line for line in lines if line)
    output = _output(plain, html.early_warning_html(lead, code, advice))
    if warning.finding is None:
        return output
    # Nothing can be edited or run until the cell ends, and then the whole finding follows.
    finding = shared_finding(warning.finding, typed_keys)
    fixes = tuple(Fix(fix.title, keeps_results=fix.keeps_results) for fix in finding.fixes[:1])
    return joined([output, findings_output([replace(finding, why="", fixes=fixes)])])


def joined(outputs: Sequence[Output]) -> Output:
    return _output(
        "\n\n".join(output["text/plain"] for output in outputs), "".join(output["text/html"] for output in outputs)
    )


def outcomes_output(report: Report, *lines: str) -> Output:
    report = shared(report)
    plain = "\n".join([*(line for _, line in outcome_lines(report)), *lines])
    return _output(plain, html.page(html.outcomes_html(report), *map(html.paragraph, lines)))


def report_output(report: Report, *, now: bool = False) -> Output:
    return _output(text.report_text(report, now=now), html.report_html(report, now=now, hint=fix_hint(report.findings)))


def answer_output(report: Report, *, is_late: bool = False) -> Output:
    answer = answer_to(report, is_late=is_late)
    return _output(text.answer_text(answer), html.answer_html(answer, is_late=is_late))


def _output(plain: str, markup: str) -> Output:
    return {"text/plain": plain, "text/html": markup}


def show(plain: str, markup: str) -> None:
    display(_output(plain, markup), raw=True)


def show_lines(*lines: str) -> None:
    display(lines_output(*lines), raw=True)


def show_code(source: str, lead: str) -> None:
    show(f"{lead}\n\n{source}", html.page(html.paragraph(lead), f"<pre>{escape(source)}</pre>"))


def masked_parts(typed_keys: Container[str], parts: Iterable[str | Table]) -> list[str | Table]:
    mask = partial(masked_sentence, typed_keys=typed_keys)
    return [
        mask(part) if isinstance(part, str) else part._replace(rows=[tuple(map(mask, row)) for row in part.rows])
        for part in parts
    ]


def show_parts(typed_keys: Container[str], *unmasked: str | Table) -> None:
    """Sentences and tables that may have paths in them, one below the other."""
    parts = masked_parts(typed_keys, unmasked)
    markup = (html.paragraph(part) if isinstance(part, str) else html.table_html(part) for part in parts)
    show(text.parts_text(parts), html.page(*markup))


def show_report(report: Report, *, now: bool = False) -> None:
    display(report_output(report, now=now), raw=True)
