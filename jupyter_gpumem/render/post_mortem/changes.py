"""Cuts a masked diff down to what shows the change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile

from jupyter_gpumem.model.diff import DiffLine
from jupyter_gpumem.model.masking import MASK

_MOST_LINES = 24
_GAP = DiffLine("…", "")


def essential_lines(lines: Sequence[DiffLine]) -> list[DiffLine]:
    """Masked text is left out wherever the change does not touch it, so that nobody copies it."""
    kept: list[DiffLine] = []
    for line in _narrowed(map(_bare, lines)):
        is_gap = line == _GAP or (line.mark == " " and MASK in line.text)
        if not is_gap:
            kept.append(line)
        elif kept and kept[-1] != _GAP:
            kept.append(_GAP)
    while kept and (kept[-1] == _GAP or (kept[-1].mark == " " and not kept[-1].text.strip())):
        kept.pop()
    if len(kept) > _MOST_LINES:
        return [*kept[: _MOST_LINES - 1], DiffLine("…", f"and {len(kept) - _MOST_LINES + 1} more lines")]
    return kept


def is_incomplete(lines: Sequence[DiffLine]) -> bool:
    """Whether the change cannot be typed from what `essential_lines` has left."""
    return any((line.mark == "+" and MASK in line.text) or (line.mark == "…" and line.text) for line in lines)


def _bare(line: DiffLine) -> DiffLine:
    """Without the masked comment at its end."""
    code = line.text.removesuffix(f"# {MASK}")
    return line._replace(text=code.rstrip()) if code.strip() else line


def _narrowed(lines: Iterable[DiffLine]) -> Iterator[DiffLine]:
    """A masked line that is replaced by one statement is cut down to the arguments that differ."""
    for is_change, group in groupby(lines, key=lambda line: line.mark in "+-"):
        block = list(group)
        removed = [line.text for line in block if line.mark == "-"]
        added = [line.text for line in block if line.mark == "+"]
        is_one_statement = bool(added) and all(text.endswith(",") for text in added[:-1])
        if is_change and len(removed) == 1 and is_one_statement and MASK in "".join(added):
            old, new = _differing_parts(removed[0], " ".join([added[0], *(text.strip() for text in added[1:])]))
            if MASK not in new:
                block = [DiffLine("-", old), DiffLine("+", new)]
        yield from block


def _differing_parts(old: str, new: str) -> tuple[str, str]:
    """Such as `... batch_size=64, ...` and `... batch_size=8, ...`."""
    old_parts, new_parts = old.split(", "), new.split(", ")
    most = min(len(old_parts), len(new_parts)) - 1
    same_start = min(most, _count_equal(old_parts, new_parts))
    same_end = min(most - same_start, _count_equal(old_parts[::-1], new_parts[::-1]))

    def cut(parts: list[str]) -> str:
        text = ", ".join(parts[same_start : len(parts) - same_end])
        return f"{'... ' if same_start else ''}{text}{', ...' if same_end else ''}"

    return cut(old_parts), cut(new_parts)


def _count_equal(one: Sequence[str], other: Sequence[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))
