"""Records as they may be shown or saved outside their own cell. Every output, export and journal goes through here.

A fix loses its edits and gets a `preview`, so masked code can be read but never applied.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from dataclasses import replace
from functools import partial

from jupyter_gpumem.model.diff import preview_of
from jupyter_gpumem.model.masking import MASK, keys_in, masked_code, masked_line, masked_sentence, short_path
from jupyter_gpumem.model.report import Cell, Finding, Fix, Holder, Line, Location, Outcome, Report

_NAME = re.compile(r"%?[\w.:]+(\(\))?|%gpumem [\w -]+")
_TITLE_CHARS = 200
_SURELY_CODE = re.compile(
    r"(?:from [\w.]+ )?import [\w., ()]+$|(?:def|class) \w+|(?:for|while|with|if|try|del|raise|assert|await)\b ?"
    r"|[%!]+[a-z_-]* ?|(?:[\w.]+, ?)*[\w.]+(?:\(| ?= ?(?=[^=])(?:[\w.]+\()?)"
)


def shared(report: Report, *, title: bool = False, plan: bool = False) -> Report:
    """With `title`, the cell's source is its first line, and `plan` keeps the line with the model's name."""
    keys, failure = report.typed_keys, report.out_of_memory
    if failure:
        failure = replace(
            failure,
            only_in_traceback=tuple(_path(path, keys) for path in failure.only_in_traceback),
            location=_shared_location(failure.location),
            plan=failure.plan if plan else None,
            other_cause=failure.other_cause and masked_sentence(failure.other_cause, keys),
        )
    return replace(
        report,
        cell=replace(report.cell, source=cell_title(report.cell) if title else None),
        holders=tuple(shared_holder(holder, keys) for holder in report.holders),
        findings=tuple(shared_finding(finding, keys) for finding in report.findings),
        lines=tuple(map(shared_line, report.lines)),
        problems=tuple(masked_sentence(problem, keys) for problem in report.problems),
        out_of_memory=failure,
        resolved=tuple(_shared_outcome(outcome, keys) for outcome in report.resolved),
        unresolved=tuple(_shared_outcome(outcome, keys) for outcome in report.unresolved),
    )


def _shared_outcome(outcome: Outcome, keys: Container[str]) -> Outcome:
    return replace(outcome, holder=outcome.holder and _path(outcome.holder, keys))


def cell_title(cell: Cell) -> str:
    """A cell may have failed because it is no Python, such as a pasted token. Only how it begins is then kept."""
    title = title_of(cell.source)
    if cell.status != "error":
        return title
    if (start := _SURELY_CODE.match(title)) is None:
        return ""
    return title if start[0] == title else start[0] + MASK


def title_of(source: str | None) -> str:
    """The first line that says something about the cell, which a comment, `%%gpumem` or `%%time` does not."""
    code = (source or "")[: 10 * _TITLE_CHARS]
    first = code.partition("\n")[0]
    if first[:1].isalpha() and '"""' not in first and "'''" not in first:  # every cell pays for its title
        code = first.removesuffix("\r")
    lines = [line.strip() for line in masked_code(code).split("\n")]
    for line in lines:
        if line.strip(f"{MASK}'\"") and not line.startswith(("%%", "#")):
            return line[:_TITLE_CHARS]
    cell_magics = [line for line in lines if line.startswith("%%")]
    return cell_magics[-1][:_TITLE_CHARS] if cell_magics else ""


def shared_line(line: Line) -> Line:
    return replace(line, location=_shared_location(line.location) or line.location)


def shared_holder(holder: Holder, keys: Container[str]) -> Holder:
    return replace(holder, path=_path(holder.path, keys))


def shared_finding(finding: Finding, keys: Container[str]) -> Finding:
    return replace(
        finding,
        message=masked_sentence(finding.message, keys),
        why=masked_sentence(finding.why, keys),
        holder=finding.holder and _path(finding.holder, keys),
        other_holders=tuple(_path(holder, keys) for holder in finding.other_holders),
        deleted=tuple(_path(path, keys) for path in finding.deleted),
        location=_shared_location(finding.location),
        fixes=tuple(_shared_fix(fix, keys) for fix in finding.fixes),
    )


def _shared_location(location: Location | None) -> Location | None:
    if location is None:
        return None
    file = location.file and short_path(location.file)
    return replace(location, file=file, text=location.text and masked_line(location.text))


def _shared_fix(fix: Fix, keys: Container[str]) -> Fix:
    return replace(
        fix,
        title=masked_sentence(fix.title, keys),
        reason=masked_sentence(fix.reason, keys),
        remark=masked_sentence(fix.remark, keys),
        retry_remark=masked_sentence(fix.retry_remark, keys),
        edits=(),
        diff=None,
        preview=fix.preview or preview_of(fix),
        example=masked_code(fix.example),
        run=fix.run and masked_code(masked_sentence(fix.run, keys)),
    )


def _path(path: str, keys: Container[str]) -> str:
    return masked_code(masked_sentence(path, keys))


def keys_among(typed: Container[str], holders: Iterable[Holder], findings: Iterable[Finding]) -> tuple[str, ...]:
    """A report's `typed_keys`."""
    texts = [holder.path for holder in holders]
    for finding in findings:
        texts += [finding.message, finding.why, finding.holder or ""]
        texts += [text for fix in finding.fixes for text in (fix.title, fix.reason, fix.remark, fix.run or "")]
    return tuple(sorted({key for text in texts if "[" in text for key in keys_in(text) if key in typed}))


def without_code(report: Report) -> Report:
    """The figures, names and advice."""
    report = shared(report)
    if (failure := report.out_of_memory) and failure.other_cause:
        failure = replace(
            failure, other_cause=_names_only(failure.other_cause, [holder.path for holder in report.holders])
        )
    findings = tuple(map(_finding_without_code, report.findings))
    lines = tuple(replace(line, location=replace(line.location, text=None)) for line in report.lines)
    return replace(report, findings=findings, lines=lines, out_of_memory=failure)


def _names_only(sentence: str, holders: Container[str | None]) -> str:
    """A sentence may quote a piece of the user's code."""

    def masked(quoted: re.Match[str]) -> str:
        is_name = quoted[1] in holders or _NAME.fullmatch(quoted[1])
        return quoted[0] if is_name else f"`{MASK}`"

    return re.sub(r"`([^`]+)`", masked, sentence)


def _finding_without_code(finding: Finding) -> Finding:
    names_only = partial(_names_only, holders=(finding.holder, *finding.other_holders))
    fixes = tuple(
        replace(
            fix,
            title=names_only(fix.title),
            reason=names_only(fix.reason),
            remark=names_only(fix.remark),
            retry_remark=names_only(fix.retry_remark),
            preview=None,
            run=None,
            example="",
        )
        for fix in finding.fixes
    )
    location = finding.location and replace(finding.location, text=None)
    message, why = names_only(finding.message), names_only(finding.why)
    return replace(finding, message=message, why=why, location=location, fixes=fixes)
