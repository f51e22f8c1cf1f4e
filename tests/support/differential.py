"""Runs a generated notebook with and without each edit, whatever that says, and compares results and memory."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

from tests.support.generated import HIDING, RESULTS, UNTOUCHED, generated
from tests.support.notebook import memory_fell

ANSWERS = {True: "yes", None: "unknown", False: "no"}


@dataclass
class Outcome:
    is_everyday: bool
    has_finding: bool = False
    has_yes: bool = False  # the first fix has an edit, and says that it keeps results
    faults: list = field(default_factory=list)
    edits: Counter = field(default_factory=Counter)  # by answer
    changing_edits: Counter = field(default_factory=Counter)


def judge(notebook, seed):
    cells, is_everyday = generated(seed)
    notebook.restart()
    try:
        played, outcome = notebook.play(*cells), Outcome(is_everyday)
    except AssertionError as error:
        return Outcome(is_everyday, faults=[f"it does not run: {str(error)[-300:]}"])
    findings = played.report["findings"]
    fixes = [(finding, fix) for finding in findings for fix in finding["fixes"] if fix["edits"]]
    outcome.has_finding = bool(findings)
    if not fixes:
        return outcome
    before, first = _results(notebook), fixes[0][1]
    outcome.has_yes = first is findings[0]["fixes"][0] and first["keeps_results"] is True
    if fault := _fault_of_steps(notebook, played, first, before):
        outcome.faults.append(f"the steps of {first['title']!r}: {fault}")
    for finding, fix in fixes:
        answer = ANSWERS[fix["keeps_results"]]
        try:
            fixed = notebook.play_fixed(played, fix)
            error, has_changed = None, not _is_same(before, _results(notebook))
        except AssertionError as raised:
            fixed, error, has_changed = None, f"raises {str(raised)[-200:]}", True
        outcome.edits[answer] += 1
        outcome.changing_edits[answer] += has_changed
        if answer == "unknown":
            fault = fault_of_unknown(fix["reason"], played.cells, has_changed)
        elif answer == "no":
            fault = error or (None if fix["reason"] else "does not say what changes")
        elif has_changed:
            fault = error or "results change"
        else:
            fault = "memory does not fall" if memory_fell(finding, played, fixed) is False else None
        if fault:
            outcome.faults.append(f"{fix['title']!r} says {answer} ({fix['reason']}): {fault}")
    return outcome


def fault_of_unknown(reason, cells, has_changed):
    """It must name a line or a variable. If the numbers change, that must be a line that hides what it does."""
    places = re.findall(r"line (\d+) of cell \[(\d+)]", reason)
    lines = [cells[int(count)].split("\n")[int(line) - 1] for line, count in places]
    words = {word for cell in cells.values() for word in re.findall(r"\w+", cell)}
    if not lines and words.isdisjoint(re.findall(r"`(\w+)[^`(]*`", reason)):
        return "names no line or variable of the notebook"
    if has_changed and not any(word in line for line in lines for word in HIDING):
        return "results change, and the visible code shows that"
    return None


def _fault_of_steps(notebook, played, fix, before):
    """Only an edit that promises nothing may change a result, and only by a cell that runs again."""
    untouched = notebook.value(UNTOUCHED)
    try:
        notebook.follow(fix, played.cells)
    except AssertionError as error:
        return None if fix["keeps_results"] is None and fix["rerun"] else f"raises {str(error)[-200:]}"
    if notebook.value(UNTOUCHED) != untouched:
        return "another graph is cut, or a generator has moved on"
    must_stay = fix["keeps_results"] or not fix["rerun"]
    return "results change" if must_stay and not _is_same(before, _results(notebook)) else None


def _results(notebook):
    return notebook.value(f"_fingerprint({RESULTS})")


def _is_same(before, after):
    (count, old), (new_count, new) = before, after
    return count == new_count and math.dist(old, new) <= 1e-4 * math.hypot(*old)
