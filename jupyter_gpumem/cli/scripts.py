"""Reads a `.py` file: one with `# %%` cells through Jupytext, and any other as one cell."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from importlib.util import decode_source
from typing import Any

import jupytext
import nbformat
import yaml
from jupytext.stringparser import StringParser
from nbformat.v4 import new_code_cell, new_notebook

from jupyter_gpumem.cli.cell_marks import marks_inside_statements

_CELL_MARK = re.compile(r"\s*#\s*%%(\s|$)")
_JUPYTEXT_HEADER = re.compile(r"\A(#.*\n)*?#[ \t]+jupytext:")
_CODING_LINE = re.compile(r"\A((?:.*\n)?[ \t]*#.*?coding[:=][ \t]*)[-\w.]+")
# Jupytext comments out every magic. In a file that it did not write, `# !rm data.csv` may be only a comment.
_WELL_KNOWN_MAGIC = re.compile(r"(\s*)# ?(%{1,2}(?:gpumem|config|(?:re|un)?load_ext|matplotlib|time|capture)(?:\s.*)?)")
_OUR_MAGIC = re.compile(r"(\s*)# ?((?:%{1,2}gpumem|%config +GpuMem|%(?:re|un)?load_ext +jupyter_gpumem)\b.*)")
# Jupytext also ends a line at these characters, and a cell at banners such as `# %%%%%% part 2`, even in a function.
# Surrogates, which no decoded text has, hide them from it.
_SEPARATORS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_STAND_INS = "".join(chr(0xD801 + at) for at in range(len(_SEPARATORS)))
_BANNER, _NO_MARK = re.compile(r"^([ \t]*#)(?=[ \t]*(%%%|In\[|<codecell>))", re.MULTILINE), "\ud800"


def read_script(data: bytes) -> Any:
    """A notebook of nbformat 4. Raises ValueError with the cause, or SyntaxError for bytes that are no text."""
    # Python reads a script's `coding` line, but knows no UTF-16, which PowerShell writes.
    encoding = json.detect_encoding(data)
    text = decode_source(data) if encoding.startswith("utf-8") else data.decode(encoding).replace("\r\n", "\n")
    _refuse_unclosed_string(text)
    original, text = text, _with_inner_marks_hidden(text)
    if _JUPYTEXT_HEADER.match(text):
        return _with_jupytext(text)
    head = _lines_before_first_mark(text)
    has_code = any(line.strip() and not line.lstrip().startswith("#") for line in head)
    if len(head) == len(text.split("\n")):
        if not has_code:
            return new_notebook()
        return new_notebook(cells=[new_code_cell(_uncommented(original.rstrip("\n"), _OUR_MAGIC))])
    notebook = _with_jupytext(_BANNER.sub(rf"\1{_NO_MARK}", text), comment_magics=False)
    if not has_code and notebook.cells and notebook.cells[0].source in "\n".join(head):  # a licence, for one
        del notebook.cells[0]
    for cell in notebook.cells:
        cell.source = _uncommented(cell.source, _WELL_KNOWN_MAGIC)
    return notebook


def _lines_before_first_mark(text: str) -> list[str]:
    head = []
    for line, in_string in _lines(text):
        if not in_string and _CELL_MARK.match(line):
            break
        head.append(line)
    return head


def _refuse_unclosed_string(text: str) -> None:
    """It would swallow the cell marks after it, and Jupytext can take minutes over such a cell."""
    in_string = [is_inside for _, is_inside in _lines(text + "\n")]
    if in_string[-1]:
        line = len(in_string) - in_string[::-1].index(False)
        raise ValueError(f"the string that starts at line {line} is never closed")


def _with_inner_marks_hidden(text: str) -> str:
    lines = list(_lines(text))
    inner = set(marks_inside_statements(lines))
    return "\n".join(
        line.replace("#", f"#{_NO_MARK}", 1) if at in inner else line for at, (line, _) in enumerate(lines)
    )


def _with_jupytext(text: str, **options: object) -> Any:
    text = _CODING_LINE.sub(r"\1utf-8", text)  # it is decoded by now, and Jupytext refuses any other name
    try:
        notebook = jupytext.reads(
            text.translate(str.maketrans(_SEPARATORS, _STAND_INS)),
            {"extension": ".py", "format_name": "percent", **options},
        )
    except (ValueError, TypeError, AttributeError, yaml.YAMLError, nbformat.ValidationError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"Jupytext cannot read its header or one of its `# %%` lines ({cause:.200})") from None
    for cell in notebook.cells:
        cell.source = cell.source.translate(str.maketrans(_STAND_INS, _SEPARATORS, _NO_MARK)).strip("\n")
        if "tags=" in (options_text := cell.metadata.get("incorrectly_encoded_metadata", "")):
            raise ValueError(f"it has `{options_text:.80}` on a `# %%` line. Put each tag in double quotes")
    return notebook


def _uncommented(source: str, magic: re.Pattern[str]) -> str:
    lines = []
    for line, in_string in _lines(source):
        match = None if in_string else magic.fullmatch(line)
        lines.append(match[1] + match[2] if match else line)
    return "\n".join(lines)


def _lines(text: str) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it begins inside a string."""
    strings = StringParser("python")
    for line in text.split("\n"):
        yield line, bool(strings.is_quoted())
        strings.read_line(line)
