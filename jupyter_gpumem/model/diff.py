"""The lines that an edit changes, with a little context."""

from __future__ import annotations

import difflib
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import Literal, NamedTuple, get_args

from jupyter_gpumem.model.masking import masked_code, masked_line, short_path
from jupyter_gpumem.model.report import Fix

_CONTEXT_LINES = 2
_LONG = 1000  # lines, above which those that repeat often are not matched
_MOST_INDENTED_LINES = 12


Mark = Literal[" ", "+", "-", "…"]
_MARKS: dict[str, Mark] = {mark: mark for mark in get_args(Mark)}


class DiffLine(NamedTuple):
    mark: Mark
    text: str


def changed_lines(original: str | None, source: str) -> list[DiffLine]:
    """A line that only moves into a new block is shown once, at its new indentation, and not as removed and added."""
    old, new = (original or "").splitlines(), source.splitlines()
    # Matching takes quadratic time on lines that repeat, so the ends that are the same are left out.
    start = max(0, _same_lines(old, new) - _CONTEXT_LINES)
    old, new = old[start:], new[start:]
    end = max(0, _same_lines(old[::-1], new[::-1]) - _CONTEXT_LINES)
    old, new = old[: len(old) - end], new[: len(new) - end]
    return _near_changes(_compared(old, new))


def _compared(old: list[str], new: list[str]) -> list[tuple[DiffLine, bool]]:
    """Every line of the diff, and whether it is to be shown as a change."""
    matcher = difflib.SequenceMatcher(
        a=[line.strip() for line in old], b=[line.strip() for line in new], autojunk=len(old) > _LONG
    )
    lines: list[tuple[DiffLine, bool]] = []
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        before, after = old[old_start:old_end], new[new_start:new_end]
        if tag == "equal":
            moved = [index for index, line in enumerate(after) if line != before[index]]
            shown = {*moved[:_MOST_INDENTED_LINES], *moved[-1:]}
            lines += [(DiffLine(" ", line), index in shown) for index, line in enumerate(after)]
        else:
            lines += [(DiffLine("-", line), True) for line in before]
            lines += [(DiffLine("+", line), True) for line in after]
    return lines


def _near_changes(lines: list[tuple[DiffLine, bool]]) -> list[DiffLine]:
    """The changes and their context, with one `…` for each stretch between them."""
    kept: list[DiffLine] = []
    for index, (line, _) in enumerate(lines):
        around = lines[max(0, index - _CONTEXT_LINES) : index + _CONTEXT_LINES + 1]
        if any(is_change for _, is_change in around):
            kept.append(line)
        elif kept and kept[-1].mark != "…":
            kept.append(DiffLine("…", ""))
    return kept[:-1] if kept and kept[-1].mark == "…" else kept


def _same_lines(one: list[str], other: list[str]) -> int:
    """How many lines at the start are the same in both."""
    return sum(takewhile(bool, map(eq, one, other)))


@lru_cache(maxsize=32)
def _masked_changes(original: str | None, source: str) -> tuple[str, ...]:
    return tuple(map("".join, changed_lines(original and masked_code(original), masked_code(source))))


def preview_of(fix: Fix) -> str | None:
    """The fix's masked diffs. Each starts with a line `@ NAME`, and every other line with its mark."""
    lines = []
    for edit in fix.edits:
        lines += [f"@ cell [{edit.execution_count}]", *_masked_changes(edit.original, edit.source)]
    # A file's diff does not show where its strings begin, so the unchanged lines are left out.
    diff = (fix.diff or "").split("\n")
    for before, line, after in zip(["", *diff], diff, [*diff[1:], ""], strict=False):
        if line.startswith("+++ ") and before.startswith("--- "):
            lines.append(f"@ {short_path(line[4:])}")
        elif line.startswith(("+", "-")) and not (line.startswith("--- ") and after.startswith("+++ ")):
            if not before.startswith(("+", "-")) and not lines[-1].startswith("@"):
                lines.append("…")
            lines.append(line[0] + masked_line(line[1:]))
    return "\n".join(lines) or None


def changes_of(fix: Fix) -> list[tuple[str, list[DiffLine]]]:
    """Each cell or file that a fix changes, with its masked lines."""
    changes: list[tuple[str, list[DiffLine]]] = []
    for line in (fix.preview or preview_of(fix) or "").split("\n"):
        if line.startswith("@ "):
            changes.append((line[2:], []))
        elif changes and line[:1] in _MARKS:
            changes[-1][1].append(DiffLine(_MARKS[line[0]], line[1:]))
    return changes
