"""What a fix keeps, and the steps that it takes in the running kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from jupyter_gpumem.model.diff import DiffLine, changes_of
from jupyter_gpumem.model.masking import MASK
from jupyter_gpumem.model.report import (
    Finding,
    Fix,
)

_LONGEST_INLINE_CODE = 100
RELOAD_FILE = "Reload the file, or restart the kernel."


def keeps_results(fix: Fix) -> str:
    answer = {True: "yes", False: "no", None: "unknown"}[fix.keeps_results]
    return f"{answer}; {fix.reason}" if fix.reason else answer


def is_masked(code: str | None) -> bool:
    return MASK in (code or "")


def is_cell(name: str) -> bool:
    """Whether a name from `changes_of` is that of a cell, and not of a file."""
    return name.startswith("cell [")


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
    if not all(map(is_cell, changed)) and (fix.rerun or fix.remark):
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
    return bool(finding.fixes) and any(is_cell(name) for name, _ in changes_of(finding.fixes[0]))
