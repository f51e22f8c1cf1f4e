"""Names, figures and questions that several parts of a report share."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.model.report import (
    RAM,
    Cell,
    Holder,
    Location,
    OutOfMemory,
    Report,
    Usage,
)
from jupyter_gpumem.model.sizes import MIB, format_size


def where(location: Location) -> str:
    return f"{location.file or f'cell [{location.execution_count}]'}, line {location.line}"


def listed(items: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    parts = [", ".join(items[:-1]), *items[-1:]]
    return " and ".join(part for part in parts if part)


def used_devices(report: Report) -> dict[str, Usage]:
    """The devices that this process has used, and then RAM."""
    used = {name: usage for name, usage in report.memory.items() if name != RAM and (usage.reserved or usage.peak)}
    if RAM in report.memory:
        used[RAM] = report.memory[RAM]
    return used


def cell_name(cell: Cell) -> str:
    return f"Cell [{cell.execution_count}]" if cell.execution_count else "This code"


def ran_out(failure: OutOfMemory) -> str:
    text = "ran out of memory" if failure.is_certain else "probably ran out of memory"
    return text if failure.device == RAM else f"{text} on {failure.device or 'a GPU'}"


def scan_failed(report: Report) -> bool:
    return report.truncated and report.graph.nodes is None


def format_peak(usage: Usage) -> str:
    return at_least(usage) + format_size(usage.peak)


def at_least(usage: Usage) -> str:
    """The mark of a peak that only samples have seen."""
    return "" if usage.peak_exact or usage.peak is None else "≥ "


def accounted_device(report: Report) -> str | None:
    """The device that ran out, if the post-mortem has split what was in use on it."""
    failure = report.out_of_memory
    return failure.device if failure and failure.shares and failure.device in report.memory else None


def has_peaked(usage: Usage) -> bool:
    return (usage.peak or 0) - (usage.after or 0) > 16 * MIB


def holder_name(holder: Holder) -> str:
    return f"`{holder.path}`" + (f" in `{holder.function}()`" if holder.function else "")
