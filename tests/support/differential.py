"""Runs a generated notebook with and without each fix, and compares results and memory."""

import math
from dataclasses import dataclass, field

from tests.support.generated import RESULTS, generated
from tests.support.notebook import memory_fell


@dataclass
class Outcome:
    is_everyday: bool
    has_finding: bool = False
    has_yes: bool = False  # the first fix has an edit, and says that it keeps results
    faults: list = field(default_factory=list)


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
    before = _results(notebook)
    outcome.has_yes = fixes[0][1] is findings[0]["fixes"][0] and fixes[0][1]["keeps_results"] is True
    if outcome.has_yes:
        outcome.faults += _faults(notebook, before, "its steps", lambda: notebook.follow(fixes[0][1], played.cells))
    for finding, fix in (it for it in fixes if it[1]["keeps_results"]):

        def replay(finding=finding, fix=fix):
            assert memory_fell(finding, played, notebook.play_fixed(played, fix)) is not False, "memory does not fall"

        outcome.faults += _faults(notebook, before, fix["title"], replay)
    return outcome


def _results(notebook):
    return notebook.value(f"_fingerprint({RESULTS})")


def _faults(notebook, before, what, act):
    try:
        act()
    except AssertionError as error:
        return [f"{what}: {str(error)[-200:]}"]
    (count, old), (new_count, new) = before, _results(notebook)
    return [] if count == new_count and math.dist(old, new) <= 1e-4 * math.hypot(*old) else [f"{what}: results change"]
