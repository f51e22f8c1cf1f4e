"""`jupyter gpumem run`: runs the cells in order, tells what each did, and gives the verdict."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jupyter_gpumem.cli import session
from jupyter_gpumem.cli.errors import CannotRun
from jupyter_gpumem.cli.reading import Notebook
from jupyter_gpumem.model.findings import Announced
from jupyter_gpumem.model.report import Cell, Finding, Report, Usage
from jupyter_gpumem.model.sizes import device_label, format_change, format_size
from jupyter_gpumem.render import text, wording
from jupyter_gpumem.render.crash import crash_text
from jupyter_gpumem.render.export import history_page, write_whole
from jupyter_gpumem.render.labels import clip, first_line

PASSED, FAILED, NOT_RUN = 0, 1, 2


@dataclass
class Results:
    reports: list[Report] = field(default_factory=list)
    announced: Announced = field(default_factory=Announced)
    warnings: int = 0
    out_of_memory: list[str] = field(default_factory=list)
    stopped: str | None = None  # why it did not get to the end, if not for lack of memory


def run(
    notebook: Notebook, kernel: str | None, json_path: Path | None, html_path: Path | None, max_peak: int | None
) -> int:
    results = Results()
    try:
        _run_cells(notebook, kernel, results)
    except CannotRun as error:
        results.stopped = f"cannot run {notebook.path}: {error}"
    except KeyboardInterrupt:
        results.stopped = f"{notebook.path} was interrupted."
    problems = [results.stopped]
    if results.reports or not results.stopped:
        problems.append(_save(json_path, lambda: json.dumps([it.to_dict() for it in results.reports], indent=1) + "\n"))
        problems.append(_save(html_path, lambda: history_page(results.reports)))
    count = results.warnings
    faults = [f"{count} warning{'s' * (count > 1)}"] * bool(count)
    faults += [*results.out_of_memory, *_over_the_peak(results.reports, max_peak)]
    if faults:
        print(f"{notebook.path}: {'; '.join(faults)}.", flush=True)
    elif not any(problems):
        print(f"{notebook.path}: no warning. {_peaks(results.reports)}".strip())
    for problem in filter(None, problems):
        complain(problem)
    return NOT_RUN if any(problems) else FAILED if faults else PASSED


def complain(message: str) -> None:
    _say(f"jupyter gpumem: {' '.join(message.splitlines())}")


def _run_cells(notebook: Notebook, kernel: str | None, results: Results) -> None:
    with session.start(notebook, kernel, _say) as running:
        for at, cell in enumerate(notebook.cells):
            name = f"cell [{at + 1}]"
            _say(
                f"[{at + 1}/{len(notebook.cells)}] {_printable(clip(first_line(Cell(None, source=cell.source)), 50))}",
                end="",
            )
            try:
                outcome = running.run(at)
            except BaseException:
                _say("")
                raise
            _say(f"  ({_figures(outcome.report)})")
            _tell(outcome, results)
            ran_out = bool(outcome.report and outcome.report.cell.status == "oom")
            if ran_out or (outcome.crash and outcome.crash.ran_out):
                results.out_of_memory.append(f"{name} ran out of memory")
            elif outcome.death:
                results.stopped = f"{notebook.path} stopped at {name}: the kernel {outcome.death}."
            elif outcome.error:
                _say(outcome.traceback)
                results.stopped = f"{notebook.path} stopped at {name}: {outcome.error}"
            if outcome.death or outcome.error or outcome.has_exited:
                return


def _tell(outcome: session.Outcome, results: Results) -> None:
    """Each finding is shown once, below the cell in which it arose."""
    if (report := outcome.report) is None:
        return
    results.reports.append(report)
    new = results.announced.add(report)
    results.warnings += sum(it.severity == "warning" for it in new)
    if outcome.crash:
        shown = crash_text(outcome.crash, "The kernel")
    elif report.cell.status == "oom":
        shown = str(report)
    else:
        shown = "\n".join(filter(None, [text.findings_text([_for_a_new_run(it) for it in new]), *report.problems]))
    if shown:
        print(f"\n{shown}\n", flush=True)


def _for_a_new_run(finding: Finding) -> Finding:
    """The kernel ends with the command, so there is nothing to release in it."""
    return replace(finding, fixes=tuple(replace(it, release=(), rerun=()) for it in finding.fixes))


def _figures(report: Report | None) -> str:
    if report is None:
        return "not recorded"
    changes = (f"{device_label(name)} {format_change(it.change)}" for name, it in wording.used_devices(report).items())
    status, seconds = report.cell.status, report.cell.seconds
    return ", ".join([*[status] * (status != "ok"), *([] if seconds is None else [f"{seconds:.1f} s"]), *changes])


def _highest(reports: Sequence[Report]) -> dict[str, tuple[Usage, int | None]]:
    """For each device, the first cell that reached its peak, and the figures of that cell."""
    highest: dict[str, tuple[Usage, int | None]] = {}
    for report in reports:
        for device, usage in wording.used_devices(report).items():
            if usage.peak is not None and (device not in highest or usage.peak > (highest[device][0].peak or 0)):
                highest[device] = (usage, report.cell.execution_count)
    return highest


def _peaks(reports: Sequence[Report]) -> str:
    peaks = [f"{device_label(name)} {wording.format_peak(usage)}" for name, (usage, _) in _highest(reports).items()]
    return f"Peak: {', '.join(peaks)}." if peaks else ""


def _over_the_peak(reports: Sequence[Report], max_peak: int | None) -> list[str]:
    return [
        f"{device_label(name)} peaked at {wording.format_peak(usage)} in cell [{count}],"
        f" over --max-peak {format_size(max_peak)}"
        for name, (usage, count) in _highest(reports).items()
        if max_peak is not None and (usage.peak or 0) > max_peak
    ]


def _save(path: Path | None, content: Callable[[], str]) -> str | None:
    try:
        if path is not None:
            write_whole(path, content())
    except OSError as error:
        return f"cannot write {path}: {(error.strerror or str(error)).lower()}."
    return None


def _printable(line: str) -> str:
    return "".join(it if it.isprintable() else " " for it in line)


def _say(line: str, end: str = "\n") -> None:
    print(line, end=end, file=sys.stderr, flush=True)
