"""What changed between the ends of two cells."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.model.report import Holder, Report
from jupyter_gpumem.model.sizes import MIB, device_label, format_change, format_size
from jupyter_gpumem.render import wording
from jupyter_gpumem.render.wording import Table

_LEAST_CHANGE_BYTES = MIB // 4


def comparison(first: Report, second: Report, most_holders: int, unplaced: Sequence[str]) -> list[str | Table]:
    """A report lists at most `most_holders`, so one that is missing from a full list is not known to be empty.

    The holders in `unplaced` changed between two scans, and it is unknown in which cell.
    """
    columns = [f"After [{report.cell.execution_count}]" for report in (first, second)]
    totals: list[tuple[str, ...]] = []
    for device in {**wording.used_devices(first), **wording.used_devices(second)}:
        before, after = (report.memory[device].after if device in report.memory else 0 for report in (first, second))
        change = None if before is None or after is None else after - before
        totals.append((device_label(device), format_size(before), format_size(after), format_change(change)))
    parts: list[str | Table] = [Table(("Memory", *columns, "Change"), totals, (1, 2, 3))]

    sizes = [
        {_key(holder): holder.bytes for holder in report.holders if holder.path not in unplaced}
        for report in (first, second)
    ]
    bounds = [min(its.values()) if len(its) >= most_holders else 0 for its in sizes]
    changes = {key: sizes[1].get(key, bounds[1]) - sizes[0].get(key, bounds[0]) for key in {**sizes[0], **sizes[1]}}
    rows: list[tuple[str, ...]] = []
    for key in sorted(changes, key=lambda key: -abs(changes[key])):
        hidden = [key not in its and bound > 0 for its, bound in zip(sizes, bounds, strict=True)]
        is_unknown = (hidden[0] and changes[key] < 0) or (hidden[1] and changes[key] > 0)
        if abs(changes[key]) >= _LEAST_CHANGE_BYTES and not is_unknown:
            cells = [_size(its.get(key), bound) for its, bound in zip(sizes, bounds, strict=True)]
            rows.append((*key, *cells, format_change(changes[key]) + " or more" * any(hidden)))
    parts.append(
        Table(("Held by", "Where", *columns, "Change"), rows, (2, 3, 4)) if rows else "No large holder changed."
    )
    if first.truncated or second.truncated:
        parts.append("A scan reached its time budget, so some sizes are lower bounds.")
    if unplaced:
        names = ", ".join(f"`{name}`" for name in unplaced)
        parts.append(f"Left out, since no scan shows in which of these cells the size changed: {names}.")
    return parts


def _key(holder: Holder) -> tuple[str, str]:
    return f"`{holder.path}`" + (f" in `{holder.function}()`" if holder.function else ""), device_label(holder.device)


def _size(size: int | None, bound: int) -> str:
    return format_size(size) if size is not None else f"≤ {format_size(bound)}" if bound else "-"
