"""Short names for a cell, for lists and axes."""

from __future__ import annotations

from jupyter_gpumem.model.report import Cell
from jupyter_gpumem.model.sharing import cell_title


def cell_label(cell: Cell) -> str:
    return f"[{cell.execution_count or ' '}]"


def first_line(cell: Cell) -> str:
    return cell_title(cell)


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
