"""A report's tables: each device's figures, what they are made of, and their holders."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from jupyter_gpumem.model.report import (
    RAM,
    Breakdown,
    Holder,
    Report,
)
from jupyter_gpumem.model.sizes import MIB, device_label, format_size, on_device
from jupyter_gpumem.render.wording.phrases import accounted_device, format_peak, has_peaked, holder_name, used_devices

_SHOWN_HOLDERS = 5


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numeric: tuple[int, ...] = ()


def report_tables(report: Report, *, now: bool = False) -> list[Table]:
    device = accounted_device(report)
    holders = _holders_after_failure(report, device) if device else holder_table(report.holders[:_SHOWN_HOLDERS])
    candidates = (memory_table(report, now=now), _breakdown_table(report, now=now), holders)
    return [table for table in candidates if table.rows]


def _holders_after_failure(report: Report, device: str) -> Table:
    """The sizes add up to what is in use now on the device that ran out."""
    holders = [holder for holder in report.holders if holder.device == device][:_SHOWN_HOLDERS]
    rows: list[tuple[str, ...]] = [(holder_name(holder), holder.kind, format_size(holder.bytes)) for holder in holders]
    # A holder's size includes what it has on other devices, so the rest can be below zero.
    rest = (report.memory[device].after or 0) - sum(holder.bytes for holder in holders)
    if rows and rest > 0:
        rows.append(("all else", "", format_size(rest)))
    return Table((f"Held now {on_device(device)} by", "Type", "Size"), rows, numeric=(2,))


def memory_table(report: Report, *, now: bool) -> Table:
    rows: list[tuple[str, ...]] = []
    for device, usage in used_devices(report).items():
        if report.out_of_memory and device != RAM and device == accounted_device(report):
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
        if device == accounted_device(report):  # a second split, of another moment, would seem to contradict that one
            continue
        parts, at_peak = report.breakdown.get(device), report.breakdown_at_peak.get(device)
        if parts and parts.parameters + (parts.activations or 0) >= MIB:
            rows.append(row(f"{device_label(device)} now", parts))
        if at_peak and not now and has_peaked(usage) and at_peak.parameters + (at_peak.activations or 0) >= MIB:
            rows.append(row(f"{device_label(device)} at peak", at_peak))
    header = ("Made of", "Parameters", "Gradients", "Optimizer", "Activations", "Other")
    return Table(header, rows, numeric=(1, 2, 3, 4, 5))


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
