"""The peaks of a run, and whether they are known well enough to hold against `--max-peak`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jupyter_gpumem.model.report import RAM, Report, Usage
from jupyter_gpumem.model.sizes import MIB, device_label, format_size
from jupyter_gpumem.render.wording.phrases import format_peak, used_devices

_LOADS_FIRST = re.compile(r"(\s*(#.*|%(?:re|un)?load_ext .*|%autoreload.*)\n)*\s*%(re)?load_ext +jupyter_gpumem\b")


class _Peak(NamedTuple):
    label: str
    usage: Usage
    cell: int | None

    @property
    def bytes(self) -> int:
        return self.usage.peak or 0


def summary(reports: Sequence[Report]) -> str:
    peaks = [f"{peak.label} {format_peak(peak.usage)}" for peak in _highest(reports)]
    return f"Peak: {', '.join(peaks)}." if peaks else ""


def over(reports: Sequence[Report], max_peak: int | None) -> list[str]:
    if max_peak is None:
        return []
    limit = format_size(max_peak)
    return [
        f"{peak.label} peaked at {format_peak(peak.usage)} in cell [{peak.cell}], over --max-peak {limit}"
        for peak in _highest(reports)
        if peak.bytes > max_peak
    ]


def unseen(report: Report | None, source: str) -> str | None:
    """Why the cell's peak is unknown, if it is."""
    if report is None or report.memory.get(RAM, Usage()).peak is None:
        return "was not recorded"
    if not report.cell.is_whole and not _LOADS_FIRST.match(source):
        return "loads the extension again, after other code"
    if report.children and report.children.count and report.children.peak is None:
        return "has child processes whose memory the system does not tell"
    return None


def _highest(reports: Sequence[Report]) -> list[_Peak]:
    """For each device, the first cell that reached its peak."""
    highest: dict[str, _Peak] = {}
    for report in reports:
        for device, peak in _peaks(report):
            if device not in highest or peak.bytes > highest[device].bytes:
                highest[device] = peak
    return list(highest.values())


def _peaks(report: Report) -> Iterator[tuple[str, _Peak]]:
    children_peak = (report.children.peak or 0) if report.children else 0
    for device, usage in used_devices(report).items():
        if usage.peak is None:
            continue
        label = device_label(device)
        children_bytes = max(usage.children or 0, children_peak)
        if device == RAM and children_bytes >= MIB:
            label = "RAM with child processes"
            usage = replace(usage, peak=usage.peak + children_bytes, peak_exact=False)
        yield device, _Peak(label, usage, report.cell.execution_count)
