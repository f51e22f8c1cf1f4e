"""One finding, and what the user has done about it since."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace

from jupyter_gpumem.model.evidence import Code, Frame
from jupyter_gpumem.model.report import Cell, Finding, Fix, Followed, Usage
from jupyter_gpumem.recording.follow_up.same_cell import (
    Change,
    change_between,
    code_lines,
    contains,
    fills,
    is_alike,
    is_run_of,
)


@dataclass
class OpenFinding:
    finding: Finding
    cells: dict[int, Code]  # by execution count, those that it and its fixes are about
    last: Code | None  # the one among them that makes the memory, so that its next run shows whether a change helps
    usage: Usage | None  # of its device in that cell, if that was recorded
    held_bytes: int | None  # by its holder
    file: Code | None = None  # that it points into
    stack: tuple[Frame, ...] = ()  # the user's lines at which memory ran out, if it is why
    is_current: bool = True  # the latest report has it
    is_fresh: bool = True  # none of the user's code has run since the advisor wrote its fixes
    is_dismissed: bool = False
    is_left_over: bool = False  # the offered edit has run, and only what the old code left is still there
    change: Change = Change.NONE  # the largest in any of the cells
    chosen: str | None = None  # the title of the fix that the user has begun
    returns_memory: bool = False  # the user wants the allocators' caches emptied once it is resolved
    _done: set[str | int] = field(default_factory=set)
    _latest: dict[int, Code] = field(default_factory=dict)  # for each of `cells` that has run since
    _lines_run: set[str] = field(default_factory=set)

    @property
    def fix(self) -> Fix:
        fixes = self.finding.fixes
        return next((fix for fix in fixes if fix.title == self.chosen), fixes[0] if fixes else Fix(""))

    @property
    def variable(self) -> str | None:
        """The notebook's variable at the start of its holder's path."""
        finding = self.finding
        name = re.match(r"\w+", finding.holder or "")
        return name[0] if name and not finding.function else None

    @property
    def is_taken_up(self) -> bool:
        return self.chosen is not None or self.change == Change.OFFERED or not self._done.isdisjoint(("release", "run"))

    @property
    def is_under_way(self) -> bool:
        return self.chosen is not None and bool(self._done)

    @property
    def has_steps_left(self) -> bool:
        fix = self.fix
        steps: list[str | int] = [*["release"] * bool(fix.release), *["run"] * bool(fix.run), *fix.rerun]
        return not self._done.issuperset(steps)

    def choose(self, title: str) -> None:
        if title != self.fix.title:
            self._done.clear()
        self.chosen = title

    def followed(self, variables: Container[str]) -> Followed:
        finding = self.finding
        if any(name not in variables for fix in finding.fixes for name in fix.release):  # `del` would fail on those
            left = (tuple(name for name in fix.release if name in variables) or fix.release for fix in finding.fixes)
            finding = replace(
                finding, fixes=tuple(replace(it, release=names) for it, names in zip(finding.fixes, left, strict=True))
            )
        # That a rerun loses nothing was shown for the notebook as it was then. What stands can be scanned again.
        if not self.is_fresh and (self.is_under_way or not (self.is_current and finding.standing)):
            finding = replace(finding, fixes=tuple(replace(fix, is_lossless=False) for fix in finding.fixes))
        cells = tuple(Cell(count, id=it.cell_id, source=it.text) for count, it in (self.cells | self._latest).items())
        return Followed(finding, cells, self.is_current, self.is_dismissed, self.chosen, frozenset(self._done))

    def is_decided_by(self, code: Code) -> bool:
        if not code_lines(code.text) or (self.last is None and not self.finding.location):
            return False
        runs = [count for count, _ in self._runs_in(code)]
        if self.last is not None and self.last.execution_count in runs:
            return True
        is_followed = self.is_current or self.chosen is not None or self.resembles(code)
        return not runs and is_followed and self.variable is not None and fills(code.text, self.variable)

    def is_as_offered(self, code: Code) -> bool:
        """Whether a fix's edit has run, and this code is the deciding cell as that fix has left it."""
        if self.change != Change.OFFERED or self.last is None:
            return False
        edits = (edit for fix in self.finding.fixes for edit in fix.edits)
        sources = [edit.source for edit in edits if edit.execution_count == self.last.execution_count]
        return any(contains(code.text, it) for it in (self.last.text, *sources))

    def resembles(self, code: Code) -> bool:
        """Whether the code can be taken for a try at mending it."""
        return any(self._runs_in(code)) or (self.last is not None and is_alike(self.last.text, code.text))

    def note_run(self, code: Code, has_ended: bool, variables: Container[str]) -> None:
        """`has_ended` says that no error stopped the cell."""
        runs, fix = dict(self._runs_in(code)), self.fix
        self._latest.update(dict.fromkeys(runs, code))
        if not runs and self.is_decided_by(code):
            self.change = max(self.change, change_between(self.last.text, code.text) if self.last else Change.CODE)
        if any(runs.values()):
            self.change, self.is_dismissed = max(self.change, *runs.values()), False
        if not has_ended:
            return
        if fix.release and not any(name in variables for name in fix.release):
            self._done.add("release")
        if wanted := code_lines(fix.run or ""):
            self._lines_run.update(set(wanted).intersection(code_lines(code.text)))
            self._done.update(["run"] * self._lines_run.issuperset(wanted))
        edited = {edit.execution_count for edit in fix.edits}
        self._done.update(count for count in fix.rerun if count in runs and (runs[count] or count not in edited))

    def wait_for_release(self) -> None:
        """The cells have run again too early, and must do so once more."""
        self._done.difference_update(self.fix.rerun)

    def _runs_in(self, code: Code) -> Iterator[tuple[int, Change]]:
        """The cells that this code runs again. One from `%gpumem fix` may stand for several."""
        for count, old in self.cells.items():
            edits = (edit for fix in self.finding.fixes for edit in fix.edits if edit.execution_count == count)
            if any(contains(code.text, edit.source) for edit in edits):
                yield count, Change.OFFERED
            elif is_run_of(old, code):
                yield count, change_between(old.text, code.text)
            elif self.chosen is not None and contains(code.text, old.text):
                yield count, Change.NONE
