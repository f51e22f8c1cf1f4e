"""Text that must fit into a list, an axis or a column, such as the short names of a cell."""

from __future__ import annotations

from collections.abc import Container, Sequence

from jupyter_gpumem.model.report import Cell


def cell_label(cell: Cell) -> str:
    return f"[{cell.execution_count or ' '}]"


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def aligned(rows: Sequence[Sequence[str]], right: Container[int]) -> str:
    """The columns whose indexes are in `right` are aligned to the right, and the others to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = (
            cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])
            for column, cell in enumerate(row)
        )
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
