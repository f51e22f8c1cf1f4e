"""The sentences and tables of a report. Text and HTML both show these, so they carry the same facts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jupyter_gpumem.model.diff import DiffLine, changes_of
from jupyter_gpumem.model.masking import MASK
from jupyter_gpumem.model.report import (
    RAM,
    Activation,
    Breakdown,
    Cell,
    Children,
    Finding,
    Fix,
    Holder,
    Location,
    OutOfMemory,
    Report,
    Usage,
)
from jupyter_gpumem.model.sizes import MIB, device_label, format_change, format_size, on_device
from jupyter_gpumem.render.outcomes import RETURN_COMMAND, kept_memory

_SHOWN_HOLDERS = 5
_LONGEST_INLINE_CODE = 100
_ENDINGS = {
    "error": "ended with an error",
    "interrupted": "was interrupted",
    "oom": "ran out of memory",
    "killed": "was running when the kernel died",
}
RELOAD_FILE = "Reload the file, or restart the kernel."
NOT_SCANNED = "The scan did not finish, so what holds the memory is unknown."


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numeric: tuple[int, ...] = ()  # the columns to align right


def where(location: Location) -> str:
    return f"{location.file or f'cell [{location.execution_count}]'}, line {location.line}"


def keeps_results(fix: Fix) -> str:
    answer = {True: "yes", False: "no", None: "unknown"}[fix.keeps_results]
    return f"{answer}; {fix.reason}" if fix.reason else answer


def listed(items: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def is_masked(code: str | None) -> bool:
    return MASK in (code or "")


def fix_command(number: int | None) -> str:
    return f"%gpumem fix {number}" if number else "%gpumem fix"


def commands_of(fix: Fix) -> list[str]:
    """The lines to run before any cell runs again."""
    deletion = [f"del {', '.join(fix.release)}"] if fix.release else []
    return [*deletion, *(fix.run or "").splitlines()]


def only_frees(fix: Fix) -> bool:
    return not any(" = " in line or line.startswith((" ", "import ")) for line in (fix.run or "").splitlines())


def next_steps(fix: Fix, number: int | None = None) -> str:
    """What it takes for the fix of the finding with that number to have effect in the running kernel."""
    changed = {name for name, _ in changes_of(fix)}
    steps = []
    if any(not name.startswith("cell [") for name in changed) and (fix.rerun or fix.remark):
        steps.append(RELOAD_FILE)
    if is_masked(fix.run):
        steps.append(f"Run the code that `{fix_command(number)}` gives. It has text that is not shown here.")
        return " ".join([*steps, fix.remark]).strip()
    if commands := _named_commands(fix):
        purpose = " to get the memory back" if only_frees(fix) else ""
        steps.append(f"Run {', then '.join(commands)}{purpose}.")
    if cells := [f"cell [{count}]" for count in fix.rerun]:
        reruns = (f"the corrected {cell}" if cell in changed else f"{cell} again" for cell in cells)
        steps.append(f"Run {', then '.join(reruns)}.")
    return " ".join([*steps, fix.remark]).strip()


def _named_commands(fix: Fix) -> list[str]:
    if code_to_run(fix):
        return [*(f"`{command}`" for command in commands_of(replace(fix, run=None))), "the code below"]
    return [f"`{command}`" for command in commands_of(fix)]


def code_to_run(fix: Fix) -> str:
    """The fix's `run`, if that is too long to stand in a sentence."""
    run = fix.run or ""
    return run if "\n " in run or len(run) > _LONGEST_INLINE_CODE else ""


def runnable(code: str) -> str:
    """Masked code would run with other values than the user's, or not at all, so it is left out."""
    return "" if is_masked(code) else code


def masking_note(lines: Iterable[DiffLine]) -> str:
    is_needed = any(line.mark == "+" and is_masked(line.text) for line in lines)
    return f"Do not copy these lines: {MASK} stands for text that is not shown here." if is_needed else ""


def fix_hint(findings: Iterable[Finding]) -> str:
    """For an output in a live notebook. A saved output has only a masked diff."""
    numbers = [finding.number for finding in findings if finding.number and _edits_a_cell(finding)]
    if len(numbers) > 1:
        return "`%gpumem fix N` gives the whole corrected cell for finding N."
    return f"`%gpumem fix {numbers[0]}` gives the whole corrected cell." if numbers else ""


def _edits_a_cell(finding: Finding) -> bool:
    return bool(finding.fixes) and any(name.startswith("cell [") for name, _ in changes_of(finding.fixes[0]))


def used_devices(report: Report) -> dict[str, Usage]:
    """The devices that this process has used, and then RAM."""
    used = {name: usage for name, usage in report.memory.items() if name != RAM and (usage.reserved or usage.peak)}
    if RAM in report.memory:
        used[RAM] = report.memory[RAM]
    return used


def headline(report: Report, *, now: bool = False) -> str:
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


def cell_name(cell: Cell) -> str:
    return f"Cell [{cell.execution_count}]" if cell.execution_count else "This code"


def ran_out(failure: OutOfMemory) -> str:
    text = "ran out of memory" if failure.is_certain else "probably ran out of memory"
    return text if failure.device == RAM else f"{text} on {failure.device or 'a GPU'}"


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


def scan_failed(report: Report) -> bool:
    return report.truncated and report.graph.nodes is None


def format_peak(usage: Usage) -> str:
    return _at_least(usage) + format_size(usage.peak)


def _at_least(usage: Usage) -> str:
    """The mark of a peak that only samples have seen."""
    return "" if usage.peak_exact or usage.peak is None else "≥ "


def _change(device: str, usage: Usage) -> str:
    change, rise = usage.change, usage.rise or 0
    is_still = change is not None and abs(change) < MIB // 4
    text = f"{device_label(device)} {'unchanged' if is_still else format_change(change)}"
    if rise > 4 * MIB and rise > 1.25 * max(0, change or 0):
        text += f" (peak {_at_least(usage)}{format_change(rise)})"
    return text


def tables(report: Report, *, now: bool = False) -> list[Table]:
    device = _accounted_device(report)
    holders = _holders_after_failure(report, device) if device else holder_table(report.holders[:_SHOWN_HOLDERS])
    candidates = (memory_table(report, now=now), _breakdown_table(report, now=now), holders)
    return [table for table in candidates if table.rows]


def _accounted_device(report: Report) -> str | None:
    """The device that ran out, if the post-mortem has split what was in use on it."""
    failure = report.out_of_memory
    return failure.device if failure and failure.shares and failure.device in report.memory else None


def _holders_after_failure(report: Report, device: str) -> Table:
    """The sizes add up to what is in use now on the device that ran out."""
    holders = [holder for holder in report.holders if holder.device == device][:_SHOWN_HOLDERS]
    rows: list[tuple[str, ...]] = [(holder_name(holder), holder.kind, format_size(holder.bytes)) for holder in holders]
    # A holder's size includes what it has on other devices, so the rest can be below zero.
    rest = (report.memory[device].after or 0) - sum(holder.bytes for holder in holders)
    if rows and rest > 0:
        rows.append(("all else", "", format_size(rest)))
    return Table((f"Held now {on_device(device)} by", "Type", "Size"), rows, numeric=(2,))


def _since_the_failure(report: Report) -> list[str]:
    """Explains why the post-mortem has a larger total than the tables."""
    if report.out_of_memory is None or (device := _accounted_device(report)) is None:
        return []
    then, now = sum(report.out_of_memory.shares.values()), report.memory[device].after or 0
    if then <= now or format_size(then) == format_size(now):
        return []
    if device == RAM:
        rest = "has been freed but not handed back, or belongs to child processes"
        return [f"RAM: the system counts {format_size(then)}. The tables have {format_size(now)}; the rest {rest}."]
    return [f"{device}: {format_size(then)} was in use at the failure, and {format_size(now)} is in use now."]


def memory_table(report: Report, *, now: bool) -> Table:
    rows: list[tuple[str, ...]] = []
    for device, usage in used_devices(report).items():
        if report.out_of_memory and device != RAM and device == _accounted_device(report):
            # Samples can miss the moment of the failure.
            usage = replace(usage, peak=max(usage.peak or 0, sum(report.out_of_memory.shares.values())))
        source = f" ({usage.limit_source})" if usage.limit_source not in (None, "device", "machine") else ""
        after = format_size(usage.after)
        figures = (after,) if now else (format_size(usage.before), after, format_peak(usage))
        rows.append((device_label(device), *figures, format_size(usage.limit) + source))
    header = ("Memory", "In use", "Limit") if now else ("Memory", "Before", "After", "Peak", "Limit")
    return Table(header, rows, numeric=tuple(range(1, len(header))))


def _breakdown_table(report: Report, *, now: bool) -> Table:
    def row(label: str, parts: Breakdown) -> tuple[str, ...]:
        sizes = (parts.parameters, parts.gradients, parts.optimizer, parts.activations, parts.other)
        return (label, *(format_size(size) if size != 0 else "0" for size in sizes))

    rows = []
    for device, usage in used_devices(report).items():
        if device == _accounted_device(report):  # a second split, of another moment, would seem to contradict that one
            continue
        parts, at_peak = report.breakdown.get(device), report.breakdown_at_peak.get(device)
        if parts and parts.parameters + (parts.activations or 0) >= MIB:
            rows.append(row(f"{device_label(device)} now", parts))
        if at_peak and not now and _peaked(usage) and at_peak.parameters + (at_peak.activations or 0) >= MIB:
            rows.append(row(f"{device_label(device)} at peak", at_peak))
    header = ("Made of", "Parameters", "Gradients", "Optimizer", "Activations", "Other")
    return Table(header, rows, numeric=(1, 2, 3, 4, 5))


def _peaked(usage: Usage) -> bool:
    return (usage.peak or 0) - (usage.after or 0) > 16 * MIB


def holder_table(holders: Iterable[Holder]) -> Table:
    def graph(holder: Holder) -> str:
        return format_size(holder.graph_bytes) if holder.graph_bytes != 0 else ""

    rows: list[tuple[str, ...]] = [
        (holder_name(holder), holder.kind, device_label(holder.device), format_size(holder.bytes), graph(holder))
        for holder in holders
    ]
    header = ("Held by", "Type", "Where", "Size", "Of which graph")
    if any(row[-1] for row in rows):
        return Table(header, rows, numeric=(3, 4))
    return Table(header[:-1], [row[:-1] for row in rows], numeric=(3, 4))


def holder_name(holder: Holder) -> str:
    return f"`{holder.path}`" + (f" in `{holder.function}()`" if holder.function else "")


def remarks(report: Report, *, now: bool = False) -> list[str]:
    lines = _since_the_failure(report)
    if report.graph.nodes or report.graph.peak_saved_bytes:
        lines.append(_graph_remark(report))
    for device, usage in used_devices(report).items():
        operations = report.activations_at_peak.get(device) if _peaked(usage) else report.activations.get(device)
        if operations and operations[0].bytes >= 4 * MIB:
            lines.append(f"Largest activations: {activations(operations)}.")
        if device != RAM:
            lines.append(spill(device, usage) if usage.spilled else usage.remark or card_split(device, usage))
    if not now:
        lines += [text for text, _ in caught_errors(report)]
    elif not _accounted_device(report):
        lines += unexplained_lines(report)
    return [*lines, *children_lines(report), *gaps(report)]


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
