"""The sentences below a report's tables."""

from __future__ import annotations

from collections.abc import Iterable

from jupyter_gpumem.model.report import (
    RAM,
    Activation,
    Children,
    Report,
    Usage,
)
from jupyter_gpumem.model.sizes import MIB, device_label, format_size
from jupyter_gpumem.render.wording.phrases import accounted_device, has_peaked, scan_failed, used_devices


def remark_lines(report: Report, *, now: bool = False) -> list[str]:
    lines = _since_the_failure(report)
    if report.graph.nodes or report.graph.peak_saved_bytes:
        lines.append(_graph_remark(report))
    for device, usage in used_devices(report).items():
        operations = report.activations_at_peak.get(device) if has_peaked(usage) else report.activations.get(device)
        if operations and operations[0].bytes >= 4 * MIB:
            lines.append(f"Largest activations: {activations(operations)}.")
        if device != RAM:
            lines.append(spill(device, usage) if usage.spilled else usage.remark or card_split(device, usage))
    if not now:
        lines += [text for text, _ in caught_errors(report)]
    elif not accounted_device(report):
        lines += unexplained_lines(report)
    return [*lines, *children_lines(report), *gaps(report)]


def _since_the_failure(report: Report) -> list[str]:
    """Explains why the post-mortem has a larger total than the tables."""
    if report.out_of_memory is None or (device := accounted_device(report)) is None:
        return []
    then, now = sum(report.out_of_memory.shares.values()), report.memory[device].after or 0
    if then <= now or format_size(then) == format_size(now):
        return []
    if device == RAM:
        rest = "has been freed but not handed back, or belongs to child processes"
        return [f"RAM: the system counts {format_size(then)}. The tables have {format_size(now)}; the rest {rest}."]
    return [f"{device}: {format_size(then)} was in use at the failure, and {format_size(now)} is in use now."]


def _graph_remark(report: Report) -> str:
    graph = report.graph
    if graph.nodes:
        text = f"Autograd graph: {graph.nodes:,} nodes, which save {format_size(graph.saved_bytes)} for backward"
    elif graph.saved_bytes:
        text = f"A GradientTape saves about {format_size(graph.saved_bytes)} for its gradient"
    else:
        text = "Autograd graph: none is alive now"
    if (graph.peak_saved_bytes or 0) > (graph.saved_bytes or 0) + MIB:
        text += f"; during the cell it saved at least {format_size(graph.peak_saved_bytes)}"
    return f"{text}."


def children_lines(report: Report) -> list[str]:
    if (children := report.children) and children.count and (children.peak is None or children.peak >= 16 * MIB):
        return [_children(children)]
    return []


def gaps(report: Report) -> list[str]:
    """What the scan did not see, and why."""
    lines = []
    if report.truncated and not scan_failed(report):
        lines.append("The scan reached its time budget, so sizes are lower bounds.")
    if report.unreadable:
        kinds = ", ".join(f"`{name}`" for name in report.unreadable[:5])
        lines.append(f"Some objects could not be read, so their sizes are missing: {kinds}.")
    if any(parts and parts.gradients is None for parts in report.breakdown.values()):
        lines.append("Another thread was training, so gradients and saved tensors could not be read safely.")
    return [*lines, *report.problems]


def caught_errors(report: Report) -> list[tuple[str, bool]]:
    """A sentence for each device on which the cell survived a failed allocation, and whether memory was left behind."""
    lines = []
    for device, usage in report.memory.items():
        if count := usage.caught_errors:
            errors = "errors" if count > 1 else "error"
            text = f"This cell went on after {count} out-of-memory {errors} on {device}."
            left_behind = _left_behind(report, device)
            lines.append((f"{text} {left_behind}", True) if left_behind else (text, False))
    return lines


def _left_behind(report: Report, device: str) -> str:
    """What the cell's failed allocations have left on the device. Empty if nothing shows that they have left any."""
    growth = report.memory[device].change or 0
    findings = [
        finding
        for finding in report.findings
        if finding.rule in ("traceback-pins", "reference-cycle")
        and finding.device == device
        and finding.standing
        and finding.holder != "sys.last_traceback"
        and growth >= (finding.bytes or 0) / 2
    ]
    if findings:
        size = format_size(sum(finding.bytes or 0 for finding in findings))
        return f"The failed tries have left {size} behind ({findings[0].rule})."
    if grown := report.unexplained_change.get(device):
        return (
            f"It has left {format_size(grown)} behind that no variable reaches. If the failed tries hold that,"
            " `gc.collect()` after each frees it."
        )
    return ""


def spill(device: str, usage: Usage) -> str:
    return (
        f"{device} is full: torch has reserved {format_size(usage.reserved)} on a card of"
        f" {format_size(usage.device_total)}. The driver keeps the rest in RAM and raises no error, which can make"
        " training many times slower. `%gpumem` shows what holds the memory."
    )


def unexplained_lines(report: Report) -> list[str]:
    lines = []
    for device in used_devices(report):
        if (rest := report.unexplained.get(device) or 0) >= MIB:
            whose = (
                "Python itself, imported libraries and their buffers"
                if device == RAM
                else "library workspaces, for one"
            )
            lines.append(f"{device_label(device)}: {format_size(rest)} is unexplained by any variable ({whose}).")
    return lines


def _children(children: Children) -> str:
    workers = children.workers or 0
    others = (children.count or 0) - workers
    who = []
    if workers:
        who.append("1 DataLoader worker" if workers == 1 else f"{workers} DataLoader workers")
    if others:
        who.append("1 child process" if others == 1 else f"{others} child processes")
    amount = "an unknown amount" if children.peak is None else f"at least {format_size(children.peak)}"
    return f"{' and '.join(who)} used {amount} of RAM, on top of these figures."


def activations(operations: Iterable[Activation]) -> str:
    shown = [activation for activation in list(operations)[:3] if activation.bytes >= MIB]
    return ", ".join(
        f"{activation.operation} {list(activation.shape)} {format_size(activation.bytes)}" for activation in shown
    )


def card_split(device: str, usage: Usage) -> str:
    """The parts of what `nvidia-smi` shows."""
    name = f"{device} ({usage.name})" if usage.name else device
    parts = [f"tensors {format_size(usage.after)}"]
    if usage.reserved is not None and usage.after is not None:
        parts.append(f"torch's cache {format_size(usage.reserved - usage.after)}")
    if usage.device_used is None:
        return f"{name}: {' + '.join(parts)}. The whole card's use is unknown."
    shared = f" with {usage.shared_with}'s reserve" if usage.shared_with else ""
    if usage.context is not None:
        parts += [
            f"context{shared} {format_size(usage.context)}",
            f"other processes {format_size(usage.other_processes)}",
        ]
    else:
        rest = usage.device_used - (usage.reserved or usage.after or 0)
        reserve = "the allocator's reserve, " if usage.reserved is None else ""
        parts.append(f"{reserve}context{shared} and other processes {format_size(rest if rest >= 0 else None)}")
    text = f"{name}: {usage.monitor or 'nvidia-smi'} shows {format_size(usage.device_used)} = {' + '.join(parts)}."
    if usage.limit and usage.device_used > usage.limit:
        return f"{text} The limit of {format_size(usage.limit)} is for the tensors and the cache alone."
    return text
