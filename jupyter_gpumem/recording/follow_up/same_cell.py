"""Whether a cell is a new run of an earlier one, and with which change. Not every front end sends a cell's id."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from difflib import SequenceMatcher
from enum import IntEnum
from functools import lru_cache

from jupyter_gpumem.advisor.source.names import bound_names
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.report import Finding

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|#.*|\w+|\S""")
_NUMBER = re.compile(r"\b\d\w*( \. \d\w*)?")
_NAME = re.compile(r"[^\W\d]\w*")
_ONLY_SHOWS = re.compile(r"\s*((print|display|(logging|logger|tqdm) \. \w+) \(|(import|from|assert) )")
_ABOUT_MEMORY = re.compile(
    r"grad|\b(del|None|collect|empty_cache|inference_mode|eval|detach_?|item|cpu|numpy|clone|copy|clear\w*|close|clf"
    r"|remove|backward|half|autocast)\b"
)
_ALIKE = 0.6
_MOST_COMPARED = 2000  # tokens
_LONGEST_LINE = 2000


class Change(IntEnum):
    NONE = 0  # or only in comments and spacing
    NUMBERS = 1  # a loop that leaks for fewer steps still leaks
    CODE = 2
    OFFERED = 3  # the edit of a fix


@lru_cache(maxsize=64)
def code_lines(text: str) -> tuple[str, ...]:
    """The lines with their indents, and without comments, blank lines or `%%gpumem`."""
    lines = []
    for line in text.splitlines():
        tokens = [token for token in _TOKEN.findall(line[:_LONGEST_LINE]) if token[0] != "#"]
        if tokens and tokens[:3] != ["%", "%", "gpumem"]:
            lines.append(" " * (len(line) - len(line.lstrip())) + " ".join(tokens))
    return tuple(lines)


def contains(text: str, part: str) -> bool:
    whole, inner = ("\n".join(["", *code_lines(code), ""]) for code in (text, part))
    return bool(inner.strip()) and inner in whole


def change_between(old: str, new: str) -> Change:
    if code_lines(old) == code_lines(new):
        return Change.NONE
    first, second = ([_NUMBER.sub("0", line) for line in code_lines(text)] for text in (old, new))
    return Change.NUMBERS if first == second else Change.CODE


def is_first_part(part: str, whole: str) -> bool:
    """Whether `whole` starts with all of that code."""
    lines = code_lines(part)
    return bool(lines) and lines == code_lines(whole)[: len(lines)]


def may_be_a_try(old: str, new: str, finding: Finding) -> bool:
    """Whether a change can have been meant to mend the finding. A new `print`, or a line about other things, cannot."""
    old_lines, new_lines = (Counter(code_lines(text)) for text in (old, new))
    changed = [line for line in (old_lines - new_lines) + (new_lines - old_lines) if not _ONLY_SHOWS.match(line)]
    if finding.cause or finding.location is None:  # any setting can decide how much a cell needs
        return bool(changed)
    about = set(_NAME.findall(f"{finding.holder or ''} {finding.location.text or ''}")) - set(keyword.kwlist)
    return any(_ABOUT_MEMORY.search(line) or not about.isdisjoint(line.split()) for line in changed)


def is_run_of(old: Code, new: Code) -> bool:
    if old.cell_id and new.cell_id:
        return old.cell_id == new.cell_id or code_lines(old.text) == code_lines(new.text)
    if {line.strip() for line in code_lines(old.text)} <= {line.strip() for line in code_lines(new.text)}:
        return True
    return is_alike(old.text, new.text) and not bound_names(old.text).isdisjoint(bound_names(new.text))


def is_alike(one: str, other: str) -> bool:
    first, second = (" ".join(code_lines(text)).split()[:_MOST_COMPARED] for text in (one, other))
    matcher = SequenceMatcher(None, first, second)
    return matcher.quick_ratio() >= _ALIKE and matcher.ratio() >= _ALIKE


def fills(text: str, name: str) -> bool:
    """Whether it binds the name, and does more than empty it."""
    if name not in text or name not in bound_names(text):
        return False
    emptied = re.compile(rf"\s*({name} = (None|0|\[ \]|\{{ \}}|\w+ \( \))|del .*)")
    return any(name in line.split() and not emptied.fullmatch(line) for line in code_lines(text))
