"""`jupyter gpumem run`: runs the cells in order, tells what each did, and gives the verdict."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from jupyter_gpumem.cli import peaks, session
from jupyter_gpumem.cli.errors import CannotRun
from jupyter_gpumem.cli.reading import NotebookFile
from jupyter_gpumem.model.findings import Announced, for_a_new_kernel
from jupyter_gpumem.model.masking import escaped, masked_message, short_path
from jupyter_gpumem.model.report import Cell, Report
from jupyter_gpumem.model.sharing import cell_title, shared, without_code
from jupyter_gpumem.model.sizes import device_label, format_change
from jupyter_gpumem.render import text
from jupyter_gpumem.render.crash import crash_text
from jupyter_gpumem.render.export import Source, history_json, history_page, write_whole
from jupyter_gpumem.render.labels import clip
from jupyter_gpumem.render.wording.phrases import used_devices

PASSED, FAILED, NOT_RUN = 0, 1, 2

_PLACE = re.compile(r"^\s*(?:Cell In ?\[(\d+)\], line |File (\S+):)(\d+)", re.MULTILINE)
_ERROR_CHARS = 300


class Outputs(NamedTuple):
    json: Path | None
    html: Path | None
    source: Source
    force: bool


@dataclass(kw_only=True)
class Results:
    reports: list[Report] = field(default_factory=list)
    announced: Announced = field(default_factory=Announced)
    warnings: int = 0
    out_of_memory: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)  # why a cell's peak is unknown
    stopped: str | None = None  # why it did not get to the end, if not for lack of memory


def run(notebook: NotebookFile, kernel: str | None, outputs: Outputs, max_peak: int | None, max_wait_s: float) -> int:
    results = Results()
    try:
        _run_cells(notebook, kernel, outputs.source, max_wait_s, results)
    except CannotRun as error:
        results.stopped = f"cannot run {notebook.path}: {error}"
    except KeyboardInterrupt:
        results.stopped = f"{notebook.path} was interrupted."
    problems = [results.stopped] if results.stopped else []
    if max_peak is not None and results.unseen:
        problems.append(f"--max-peak cannot be checked: {'; '.join(results.unseen)}.")
    if results.reports or not results.stopped:
        problems += _save(results.reports, outputs)
    faults = _faults(results, max_peak)
    if faults:
        print(f"{notebook.path}: {'; '.join(faults)}.", flush=True)
    elif not problems:
        print(f"{notebook.path}: no warning. {peaks.summary(results.reports)}".strip())
    for problem in problems:
        complain(problem)
    if problems:
        return NOT_RUN
    return FAILED if faults else PASSED


def _faults(results: Results, max_peak: int | None) -> list[str]:
    """The reasons for the exit status `FAILED`."""
    faults = []
    if results.warnings:
        faults.append("1 warning" if results.warnings == 1 else f"{results.warnings} warnings")
    return [*faults, *results.out_of_memory, *peaks.over(results.reports, max_peak)]


def complain(message: str) -> None:
    _say(f"jupyter gpumem: {' '.join(message.splitlines())}")


def _run_cells(notebook: NotebookFile, kernel: str | None, source: Source, max_wait_s: float, results: Results) -> None:
    with session.start(notebook, kernel, _say, max_wait_s) as running:
        for index, cell in enumerate(notebook.cells):
            name = f"cell [{index + 1}]"
            _say(f"[{index + 1}/{len(notebook.cells)}] ", end="")
            try:
                outcome = running.run(index)
            except BaseException:
                _say("")
                raise
            # Only now is it known whether the cell is code. It may be a pasted token.
            title = cell_title(Cell(index + 1, status="error" if outcome.has_raised else "ok", source=cell.source))
            _say(f"{'' if source == 'none' else clip(title, 50)}  ({_figures(outcome.report)})")
            _tell(outcome, source, results)
            if gap := peaks.unseen(outcome.report, cell.source):
                results.unseen.append(f"{name} {gap}")
            ran_out = bool(outcome.report and outcome.report.cell.status == "oom")
            if ran_out or (outcome.crash and outcome.crash.ran_out):
                results.out_of_memory.append(f"{name} ran out of memory")
            elif outcome.death:
                results.stopped = f"{notebook.path} stopped at {name}: the kernel {outcome.death}."
            elif outcome.error:
                results.stopped = f"{notebook.path} stopped at {name}: {_error(outcome, notebook, source)}"
            if outcome.death or outcome.error or outcome.has_exited:
                return


def _error(outcome: session.CellResult, notebook: NotebookFile, source: Source) -> str:
    """Prints its traceback, which without `--source` has only the places, and gives its one line."""
    error = outcome.error or ""
    if source == "whole":
        _say(outcome.traceback)
        return clip(error, _ERROR_CHARS)
    for cell, file, line in _PLACE.findall(outcome.traceback):
        _say(f"  in {f'cell [{cell}]' if cell else short_path(file)}, line {line}")
    kind, _, message = error.partition(": ")
    if not message:
        return kind
    if source == "none":
        return f"{kind}. --no-source leaves out its text."
    masked = masked_message(message, [cell.source for cell in notebook.cells], os.environ)
    hint = "" if masked == message else " (--source shows the whole error)"
    return f"{kind}: {clip(masked, _ERROR_CHARS)}{hint}"


def _tell(outcome: session.CellResult, source: Source, results: Results) -> None:
    """Each finding is shown once, below the cell in which it arose."""
    if (report := outcome.report) is None:
        return
    results.reports.append(report)
    new = results.announced.add(report)
    results.warnings += sum(finding.severity == "warning" for finding in new)
    share = without_code if source == "none" else shared
    if outcome.crash:
        shown = crash_text(replace(outcome.crash, report=share(report) if source == "none" else report), "The kernel")
    elif report.cell.status == "oom":
        shown = str(share(report))
    else:
        report = share(replace(report, findings=tuple(map(for_a_new_kernel, new))))
        shown = "\n".join(filter(None, [text.findings_text(report.findings), *report.problems]))
    if shown:
        print(f"\n{shown}\n", flush=True)


def _figures(report: Report | None) -> str:
    if report is None:
        return "not recorded"
    figures: list[str] = []
    if report.cell.status != "ok":
        figures.append(report.cell.status)
    if report.cell.seconds is not None:
        figures.append(f"{report.cell.seconds:.1f} s")
    for device, usage in used_devices(report).items():
        figures.append(f"{device_label(device)} {format_change(usage.change)}")
    return ", ".join(figures)


def _save(reports: list[Report], outputs: Outputs) -> list[str]:
    """Writes the files that were asked for, and gives a sentence for each that could not be written."""
    problems = []
    for path, content in ((outputs.json, history_json), (outputs.html, history_page)):
        if path is None:
            continue
        try:
            write_whole(path, content(reports, outputs.source), force=outputs.force)
        except OSError as error:
            cause = error.strerror or str(error)
            problems.append(f"cannot write {path}: {cause[:1].lower()}{cause[1:]}.")
    return problems


def _say(line: str, end: str = "\n") -> None:
    print(escaped(line), end=end, file=sys.stderr, flush=True)
