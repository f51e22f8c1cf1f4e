"""Which names a cell's code has, where a comment or a string counts for nothing. It costs far less than `flow/`."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from functools import lru_cache

from jupyter_gpumem.advisor.source import magics
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.model.evidence import Code

_RECENT_CELLS = 200
_MAGIC = re.compile(r"\s*(?:[\w, ]+=\s*)?(?P<sign>[%!])%?(?!%?gpumem)(?P<command>.*)", re.DOTALL)
_NOT_PYTHON = re.compile(rf"({'|'.join(sorted(magics.NOT_PYTHON))})\b")
_EXPANSION = re.compile(r"\$\w+|\{[^{}]*\}")


@lru_cache(maxsize=_RECENT_CELLS)
def identifiers(text: str | None) -> frozenset[str]:
    """Its variables, attributes, keyword arguments, imports and definitions, and "del" if it has that statement."""
    found = names_in_magics(text or "")
    parsed = parse(text or "")
    for node in ast.walk(parsed.tree) if parsed else ():
        match node:
            case ast.Name(name) | ast.Attribute(_, name) | ast.keyword(str(name)):
                found.add(name)
            case ast.FunctionDef(name) | ast.ClassDef(name):
                found.add(name)
            case ast.alias(name, new_name):
                found.update((name, new_name or name))
            case ast.Delete():
                found.add("del")
    return frozenset(found)


def cells_with(cells: Sequence[Code], *names: str) -> list[Code]:
    """The recent cells that have one of these identifiers. A cell is parsed only if the letters are in it."""
    candidates = (cell for cell in cells[-_RECENT_CELLS:] if any(name in cell.text for name in names))
    return [cell for cell in candidates if not identifiers(cell.text).isdisjoint(names)]


def names_in_magics(text: str) -> set[str]:
    """What the parser cannot read. `%%timeit` or `%%sql` may use any word, and so may a cell with a syntax error."""
    if parsed := parse(text):
        return {name for line in parsed.magics for name in _names_in_magic(line)}
    header = text.lstrip().partition("\n")[0]
    is_text = header.startswith("%%") and _NOT_PYTHON.match(header[2:])
    return _names_in_magic(header) if is_text else words_of(text)


def _names_in_magic(line: str) -> set[str]:
    if (magic := _MAGIC.match(line)) is None:
        return set()
    if magic["sign"] == "!" or _NOT_PYTHON.match(magic["command"]):
        return words_of(" ".join(_EXPANSION.findall(line)))
    return words_of(magic["command"])


def words_of(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
