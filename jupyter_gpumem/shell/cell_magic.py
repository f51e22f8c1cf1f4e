"""`%%gpumem` is stripped from the cell, which then runs as any other.

A magic that ran the body itself would hide errors, shift line numbers and break top-level `await`.
"""

from __future__ import annotations

import re
import textwrap

_MAGIC = re.compile(r"\s*%%gpumem(?:\s+(.*?))?\s*$")


def strip_magic(lines: list[str]) -> list[str]:
    """An input transformer. It has no state, since IPython runs it more than once for a cell."""
    if not lines or not _MAGIC.match(lines[0]):
        return lines
    body = lines[1:]
    first = next((index for index, line in enumerate(body) if line.strip()), None)
    if first is None:
        return ["\n"]
    if body[first][0] in " \t":
        body = textwrap.dedent("".join(body)).splitlines(keepends=True)
    if body[first].startswith("%%"):  # a cell magic must be on the first line
        return strip_magic(body[first:])
    return ["\n", *body]


def arguments(raw_cell: str) -> str | None:
    """What follows `%%gpumem`, if it is among the cell magics at the top. None if it is not."""
    if "%%gpumem" not in raw_cell:
        return None
    for line in raw_cell.splitlines():
        if match := _MAGIC.match(line):
            return (match[1] or "").partition("#")[0].strip()
        if line.strip() and not line.lstrip().startswith("%%"):
            break
    return None


def has_other_magic(raw_cell: str) -> bool:
    """Whether a cell magic besides ours runs the cell's body."""
    return "".join(strip_magic(raw_cell.lstrip().splitlines(keepends=True))).startswith("%%")
