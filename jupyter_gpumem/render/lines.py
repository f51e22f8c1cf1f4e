"""The lines that raised a cell's peak, in words. The lines must have been masked."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from jupyter_gpumem.model.report import Cell, Line, Report
from jupyter_gpumem.model.sizes import MIB, device_label, format_size, on_device
from jupyter_gpumem.render.labels import clip
from jupyter_gpumem.render.wording.phrases import where
from jupyter_gpumem.render.wording.tables import Table

_CODE_CHARS = 56
_REST_SHARE, _LEAST_REST_BYTES = 0.1, 16 * MIB  # of the rise, above which the table says what its lines leave out


def line_tables(report: Report, *, now: bool = False) -> list[Table]:
    """One for each device. With `now`, the lines are those of the cell that failed, whose rise is not known here."""
    tables = []
    for device in dict.fromkeys(line.device for line in report.lines):
        lines = [line for line in report.lines if line.device == device]
        rows = [(line_name(line, report.cell), amount(line), _call(line), _code(line)) for line in lines]
        rise = report.memory[device].rise if device in report.memory and not now else None
        rest = (rise or 0) - sum(line.bytes for line in lines)
        if rise and rest >= max(_LEAST_REST_BYTES, _REST_SHARE * rise):
            rows.append(("other or unknown lines", f"about {format_size(rest)}", "", ""))
        header = (f"Raised the {device_label(device)} peak", "By", "Inside", "Code")
        tables.append(_without_empty_columns(header, rows))
    return tables


def _without_empty_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    is_filled = [any(column) for column in zip(*rows, strict=True)]
    return Table(tuple(compress(header, is_filled)), [tuple(compress(row, is_filled)) for row in rows], numeric=(1,))


def line_sentence(line: Line, cell: Cell) -> str:
    name = line_name(line, cell)
    inside = f", inside {_call(line)}" if line.call else ""
    code = f": {_code(line)}" if line.location.text else "."
    return f"The peak had risen by {amount(line)} {on_device(line.device)} at {name}{inside}{code}"


def line_name(line: Line, cell: Cell) -> str:
    location = line.location
    if location.file is None and location.execution_count == cell.execution_count:
        return f"line {location.line}"
    return where(location)


def amount(line: Line) -> str:
    return format_size(line.bytes) if line.is_exact else f"about {format_size(line.bytes)}"


def _call(line: Line) -> str:
    return f"`{clip(line.call, _CODE_CHARS)}`" if line.call else ""


def _code(line: Line) -> str:
    text = clip(line.location.text or "", _CODE_CHARS).replace("`", "'")
    return f"`{text}`" if text else ""
