"""The reports of several ranks in one table, with the rank that differs named first."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from jupyter_gpumem.model.report import RAM, Finding, Report
from jupyter_gpumem.model.sharing import shared
from jupyter_gpumem.model.sizes import MIB, device_label, format_change, format_size, median
from jupyter_gpumem.render import html, text
from jupyter_gpumem.render.wording.phrases import format_peak, used_devices
from jupyter_gpumem.render.wording.tables import Table

_LEAST_DIFFERENCE_BYTES = 32 * MIB
_LEAST_DIFFERENCE_SHARE = 0.1
_FAILURES = {"oom": "it ran out of memory", "error": "it ended with an error"}


@dataclass(frozen=True, repr=False)
class Ranks:
    reports: Mapping[int, Report | None]  # by rank; None for one that was stopped before it could report

    @property
    def differing(self) -> int | None:
        """The rank that stands out, if one does."""
        return self._difference()[0]

    def __repr__(self) -> str:
        details = (f"rank {rank}: {text.finding_text(finding)}" for rank, finding in self._warnings())
        return "\n\n".join([self._headline(), text.table_text(self._table()), *details])

    def _repr_html_(self) -> str:
        details = (html.findings_html([finding], f"On rank {rank}:") for rank, finding in self._warnings())
        return html.page(html.findings_html([], self._headline()), html.table_html(self._table()), *details)

    @property
    def _known(self) -> dict[int, Report]:
        return {rank: shared(report) for rank, report in self.reports.items() if report is not None}

    def _headline(self) -> str:
        rank, how = self._difference()
        if rank is not None:
            return f"Rank {rank} differs: {how}."
        if len(self._known) < 2:
            return "Fewer than two ranks reported, so there is nothing to compare."
        return f"No single rank of the {len(self.reports)} stands out."

    def _difference(self) -> tuple[int | None, str]:
        """A failure counts before a warning, and that before a peak."""
        known = self._known
        # When one rank fails, those that wait for it end with an error of their own, or are stopped.
        for status, how in _FAILURES.items():
            failed = [rank for rank, report in known.items() if report.cell.status == status]
            if len(failed) == 1 and len(self.reports) > 1:
                return failed[0], how
        silent = [rank for rank in self.reports if rank not in known]
        if len(silent) == 1 and known:
            return silent[0], "it gave no report, so it may have been killed"
        if len(known) < 2:
            return None, ""
        for rank, finding in self._warnings():
            if sum(_warns_of(report, finding.rule) for report in known.values()) == 1:
                return rank, f"only there, {finding.message}"
        return _by_peak(known, on_gpu=True) or _by_peak(known, on_gpu=False) or (None, "")

    def _warnings(self) -> list[tuple[int, Finding]]:
        """Each once, for the rank on which it is largest."""
        warnings = [(rank, warning) for rank, report in self._known.items() for warning in _warnings_of(report)]
        distinct: dict[str, tuple[int, Finding]] = {}
        for rank, finding in sorted(warnings, key=lambda pair: -(pair[1].bytes or 0)):
            distinct.setdefault(finding.key, (rank, finding))
        return list(distinct.values())

    def _table(self) -> Table:
        rows: list[tuple[str, ...]] = []
        differing = self.differing
        for rank, report in self.reports.items():
            label = f"{rank} (differs)" if rank == differing else str(rank)
            if report is None or not report.memory:
                rows.append((label, report.cell.status if report else "no report", "", "", "", ""))
                continue
            status: str = report.cell.status
            warnings = ", ".join(dict.fromkeys(warning.rule for warning in _warnings_of(report)))
            for device, usage in used_devices(report).items():
                peak = format_peak(usage)
                rows.append((label, status, device_label(device), format_change(usage.change), peak, warnings))
                label = status = warnings = ""
        return Table(("Rank", "Status", "Memory", "Change", "Peak", "Warnings"), rows, numeric=(3, 4))


def _warnings_of(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity == "warning"]


def _warns_of(report: Report, rule: str) -> bool:
    return any(warning.rule == rule for warning in _warnings_of(report))


def _by_peak(reports: Mapping[int, Report], *, on_gpu: bool) -> tuple[int, str] | None:
    """The rank furthest from the median. Of two that are equally far, the higher is the one that runs out first."""
    peaks = {}
    for rank, report in reports.items():
        figures = [usage.peak for device, usage in report.memory.items() if (device != RAM) == on_gpu]
        if None not in figures and report.memory:
            peaks[rank] = sum(filter(None, figures))
    if len(peaks) < 2:
        return None
    middle = median(peaks.values())
    odd = max(peaks, key=lambda rank: (abs(peaks[rank] - middle), peaks[rank]))
    others = [peak for rank, peak in peaks.items() if rank != odd]
    gap = min((peaks[odd] - peak for peak in others), key=abs)
    if abs(gap) < max(_LEAST_DIFFERENCE_BYTES, _LEAST_DIFFERENCE_SHARE * min(peaks.values())):
        return None
    side = "above" if gap > 0 else "below"
    where = "GPU" if on_gpu else "RAM"
    return odd, f"its {where} peak is {format_size(abs(gap))} {side} that of any other rank"
