"""What the user is told about a kernel that died."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpumem.model.crash import Crash
from jupyter_gpumem.model.findings import for_a_new_kernel
from jupyter_gpumem.model.report import RAM, Finding, Holder
from jupyter_gpumem.model.sharing import cell_title, shared, shared_holder
from jupyter_gpumem.model.sizes import MIB, format_size, on_device
from jupyter_gpumem.render import html, text
from jupyter_gpumem.render.labels import clip
from jupyter_gpumem.render.lines import line_sentence
from jupyter_gpumem.render.wording.phrases import holder_name

_WORTH_TELLING_BYTES = 32 * MIB
_TOLD_LINES = 2


def crash_story(crash: Crash, lead: str) -> tuple[list[str], list[Finding]]:
    """Sentences, of which the first is the headline, and the findings that bear on it."""
    crash = _shared(crash)
    return [_headline(crash, lead), *_facts(crash)], _findings(crash)


def crash_text(crash: Crash, lead: str = "The last kernel") -> str:
    lines, findings = crash_story(crash, lead)
    return text.findings_text(findings, "\n".join(lines))


def crash_html(crash: Crash, lead: str = "The last kernel") -> str:
    (first, *lines), findings = crash_story(crash, lead)
    headline = html.paragraph(first, "font-size:14px;font-weight:600")
    return html.page(headline, *map(html.paragraph, lines), html.findings_html(findings))


def _shared(crash: Crash) -> Crash:
    """Masked, since a journal that an earlier version wrote has whole cells."""
    before = tuple(shared_holder(holder, crash.report.typed_keys) for holder in crash.holders_before)
    return replace(crash, report=shared(crash.report, title=True), holders_before=before)


def _findings(crash: Crash) -> list[Finding]:
    return [
        for_a_new_kernel(finding) for finding in crash.report.findings if finding.severity == "warning" or crash.ran_out
    ]


def _headline(crash: Crash, lead: str) -> str:
    cell = crash.report.cell
    name = f"cell [{cell.execution_count}]" if cell.execution_count else "a cell"
    return f"{lead} died while {name} was running" + (", most likely for lack of RAM." if crash.ran_out else ".")


def _facts(crash: Crash) -> list[str]:
    lines = [_which_cell(crash), _cause(crash), _growth(crash), *_lines(crash)]
    if crash.ran_out and not any(finding.fixes for finding in _findings(crash)):
        lines.append(
            "Before you run it again, `del` what is no longer needed, or work on a smaller part of the data at a time."
        )
    return [*filter(None, lines), *crash.report.problems]


def _which_cell(crash: Crash) -> str:
    cell = crash.report.cell
    try:
        when = time.strftime(" on %d %b at %H:%M", time.localtime(cell.started)) if cell.started else ""
    except (OverflowError, OSError, ValueError):
        when = ""
    lasted = f", and ran for at least {cell.seconds // 1:,.0f} s" if cell.seconds and cell.seconds >= 1 else ""
    code = clip(cell_title(cell), 60).replace("`", "'")
    return f"That cell began{when} with `{code}`{lasted}." if code else ""


def _cause(crash: Crash) -> str:
    ram = crash.ram
    if ram.metered is None:
        return "The record has no memory figures, so the cause is unknown."
    source = f" ({ram.limit_source})" if ram.limit_source not in (None, "machine") else ""
    last = f"At the last reading it used {format_size(ram.metered)} of RAM"
    last += f", of a limit of {format_size(ram.limit)}{source}" if ram.limit else ""
    if crash.was_at_limit:
        return f"{last}."
    if crash.machine_was_full:
        return f"{last}, and the machine had only {format_size(crash.available_bytes)} left."
    return (
        f"{last}, so the figures do not show that memory was the cause."
        " A forced restart, a crash inside a library or one huge allocation would leave the same record."
    )


def _lines(crash: Crash) -> list[str]:
    """Only RAM can kill a kernel."""
    lines = [line for line in crash.report.lines if line.device == RAM and line.bytes >= _WORTH_TELLING_BYTES]
    return [line_sentence(line, crash.report.cell) for line in lines[:_TOLD_LINES]]


def _growth(crash: Crash) -> str:
    report = crash.report
    sentences = [
        f"The cell had added {format_size(usage.change)} {on_device(device)}."
        for device, usage in report.memory.items()
        if (usage.change or 0) >= _WORTH_TELLING_BYTES
    ]
    before = {(holder.path, holder.function): holder.bytes for holder in crash.holders_before}

    def added_bytes(holder: Holder) -> int:
        return holder.bytes - before.get((holder.path, holder.function), 0)

    grown = [holder for holder in report.holders if added_bytes(holder) >= _WORTH_TELLING_BYTES]
    if grown:
        most_grown = max(grown, key=added_bytes)
        size = f"{format_size(most_grown.bytes)} {on_device(most_grown.device)}"
        sentences.append(f"{holder_name(most_grown)} had grown to at least {size}.")
    if crash.ran_out:
        sentences += _what_else_filled_ram(crash, grown)
    return " ".join(sentences)


def _what_else_filled_ram(crash: Crash, grown: list[Holder]) -> Iterator[str]:
    largest = next((holder for holder in crash.report.holders if holder.device == RAM), None)
    if largest and largest not in grown and largest.bytes >= _WORTH_TELLING_BYTES:
        yield f"The largest known holder was `{largest.path}`, with {format_size(largest.bytes)}."
    earlier = [
        (report.memory[RAM].change or 0, report.cell.execution_count)
        for report in crash.finished
        if RAM in report.memory
    ]
    added, count = max(earlier, key=lambda growth: growth[0], default=(0, None))
    if count and added >= max(_WORTH_TELLING_BYTES, crash.ram.change or 0):
        yield f"Before it, cell [{count}] had added {format_size(added)} in RAM."
