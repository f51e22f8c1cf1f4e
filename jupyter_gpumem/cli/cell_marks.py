"""Finds the `# %%` lines that cannot start a cell, because Python reads on past them within one statement."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator, Sequence

from IPython.core.inputtransformer2 import TransformerManager

_MARK = re.compile(r"\s*#\s*(%%|In\[|<codecell>)")  # all that Jupytext may take for one
_CLAUSE = re.compile(r"(else|elif|except|finally)\b")
_TAGS = re.compile(r"\btags\s*=")


def marks_inside_statements(lines: Sequence[tuple[str, bool]]) -> Iterator[int]:
    """The indexes of those lines. `lines` has each line with whether it begins inside a string."""
    mark, start = "", 0  # of the present cell
    for at, (line, in_string) in enumerate(lines):
        if in_string or not _MARK.match(line):
            continue
        cell = [text for text, _ in lines[start:at]]
        following = next((lines[later][0] for later in range(at, len(lines)) if _is_code(lines[later][0])), "")
        if not _goes_on(cell, line, following, may_be_broken=bool(_TAGS.search(mark))):
            mark, start = line, at + 1
        elif _TAGS.search(line):
            raise ValueError(f"the `# %%` at line {at + 1} has tags, but is inside a statement, so it starts no cell")
        else:
            yield at


def _goes_on(cell: list[str], mark: str, following: str, *, may_be_broken: bool) -> bool:
    """Whether the line of code that follows the mark belongs to the cell's last statement."""
    if not following or not any(map(_is_code, cell)):
        return False
    if _CLAUSE.match(following):
        return True
    code = "\n".join(cell)
    if indent := following[: len(following) - len(following.lstrip())]:
        # IPython lets a whole cell be indented. That cannot be meant where the cell before has left a block open.
        return mark[0].isspace() or _syntax_error(f"{code}\n{indent}pass") != "unexpected indent"
    if may_be_broken or (error := _syntax_error(code)) is None:
        return False
    ends_with_decorator = _syntax_error(f"{code}\ndef decorated(): pass") is None
    return ends_with_decorator or "was never closed" in error


def _is_code(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _syntax_error(code: str) -> str | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such a warning would print the line, unmasked
        try:
            ast.parse(TransformerManager().transform_cell(code))
        except SyntaxError as error:
            return error.msg
        except (ValueError, RuntimeError, MemoryError) as error:  # a null byte, or too much nesting
            return str(error)
    return None
