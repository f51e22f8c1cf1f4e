"""The first sentences of a report."""

from __future__ import annotations

from jupyter_gpumem.model.report import (
    RAM,
    Report,
    Usage,
)
from jupyter_gpumem.model.sizes import MIB, device_label, format_change, format_size, on_device
from jupyter_gpumem.render.outcomes import RETURN_COMMAND, kept_memory
from jupyter_gpumem.render.wording.phrases import at_least, cell_name, holder_name, ran_out, scan_failed, used_devices

_ENDINGS = {
    "error": "ended with an error",
    "interrupted": "was interrupted",
    "oom": "ran out of memory",
    "killed": "was running when the kernel died",
}
NOT_SCANNED = "The scan did not finish, so what holds the memory is unknown."


def report_headline(report: Report, *, now: bool = False) -> str:
    """What changed, the largest holder where no finding names one, and why other tools may show no fall."""
    sentences = [_in_use_now(report) if now else _what_changed(report)]
    has_warning = any(finding.severity == "warning" for finding in report.findings)
    if not (has_warning or report.cell.status == "killed" or report.out_of_memory):
        if report.holders:
            largest = report.holders[0]
            sentences.append(f"The largest holder is {holder_name(largest)}, with {format_size(largest.bytes)}.")
        if not report.findings:
            sentences.append(_no_finding(report))
    has_fallen = any((usage.change or 0) <= -16 * MIB for usage in report.memory.values())
    if (now or has_fallen or report.resolved) and not report.out_of_memory and (kept := kept_memory(report.memory)):
        sentences += [kept, RETURN_COMMAND]
    return " ".join(sentences)


def _what_changed(report: Report) -> str:
    devices, cell = used_devices(report), report.cell
    text = cell_name(cell)
    if failure := report.out_of_memory:
        text += f" {ran_out(failure)}"
        if failure.device != RAM:  # a figure for RAM beside it would read as blame
            devices.pop(RAM, None)
    elif cell.status in _ENDINGS:
        text += f" {_ENDINGS[cell.status]}"
    changes = ", ".join(_change(name, usage) for name, usage in devices.items())
    return f"{text}: {changes}." if changes else f"{text}."


def _in_use_now(report: Report) -> str:
    amounts = (f"{device_label(name)} {format_size(usage.after)}" for name, usage in used_devices(report).items())
    return f"In use now: {', '.join(amounts)}."


def _no_finding(report: Report) -> str:
    if scan_failed(report):
        return NOT_SCANNED
    if text := unaccounted(report):
        return text
    has_unread_graph = report.graph.nodes and report.graph.saved_bytes is None
    if report.truncated or report.unreadable or has_unread_graph:
        return "No waste found in the part that could be scanned."
    return "No waste found."


def unaccounted(report: Report, only: str | None = None) -> str:
    """Empty unless much of the memory is held by nothing that a scan can see. `only` is the one device to look at."""
    if report.truncated:
        return ""
    grown = {device: size for device, size in report.unexplained_change.items() if only in (None, device)}
    amounts = [f"{format_size(size)} of the growth {on_device(device)}" for device, size in grown.items()]
    for device, usage in used_devices(report).items():
        if device == RAM or device in grown or only not in (None, device):
            continue
        rest = report.unexplained.get(device) or 0
        if rest >= max(256 * MIB, (usage.after or 0) // 2):
            amounts.append(f"{format_size(rest)} {on_device(device)}")
    if not amounts:
        return ""
    example = "as a new import does" if RAM in grown else "for instance as a workspace"
    return (
        f"No waste found in your variables, but they do not explain {' and '.join(amounts)}."
        f" A library may hold that, {example}."
    )


def _change(device: str, usage: Usage) -> str:
    change, rise = usage.change, usage.rise or 0
    is_still = change is not None and abs(change) < MIB // 4
    text = f"{device_label(device)} {'unchanged' if is_still else format_change(change)}"
    if rise > 4 * MIB and rise > 1.25 * max(0, change or 0):
        text += f" (peak {at_least(usage)}{format_change(rise)})"
    return text
