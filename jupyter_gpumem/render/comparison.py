"""What changed between the ends of two cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jupyter_gpumem.model.report import Report
from jupyter_gpumem.model.sizes import MIB, device_label, format_change, format_size
from jupyter_gpumem.render.wording.phrases import holder_name, used_devices
from jupyter_gpumem.render.wording.tables import Table

_LEAST_CHANGE_BYTES = MIB // 4

_Key = tuple[str, str]  # a holder's name and its device, as the table shows them


class _Holders(NamedTuple):
    """The holders that one report lists."""

    sizes: dict[_Key, int]
    unlisted_bytes: int  # the most that any other holder can have

    def at_most(self, key: _Key) -> int:
        return self.sizes.get(key, self.unlisted_bytes)

    def may_hide(self, key: _Key) -> bool:
        return key not in self.sizes and self.unlisted_bytes > 0

    def size_text(self, key: _Key) -> str:
        if key in self.sizes:
            return format_size(self.sizes[key])
        return f"≤ {format_size(self.unlisted_bytes)}" if self.unlisted_bytes else "-"


def comparison(first: Report, second: Report, most_holders: int, unplaced: Sequence[str]) -> list[str | Table]:
    """A report lists at most `most_holders`, so one that is missing from a full list is not known to be empty.

    The holders in `unplaced` changed between two scans, and it is unknown in which cell.
    """
    columns = [f"After [{report.cell.execution_count}]" for report in (first, second)]
    parts: list[str | Table] = [Table(("Memory", *columns, "Change"), _device_rows(first, second), numeric=(1, 2, 3))]
    rows = _holder_rows(_holders(first, most_holders, unplaced), _holders(second, most_holders, unplaced))
    if rows:
        parts.append(Table(("Held by", "Where", *columns, "Change"), rows, numeric=(2, 3, 4)))
    else:
        parts.append("No large holder changed.")
    if first.truncated or second.truncated:
        parts.append("A scan reached its time budget, so some sizes are lower bounds.")
    if unplaced:
        names = ", ".join(f"`{name}`" for name in unplaced)
        parts.append(f"Left out, since no scan shows in which of these cells the size changed: {names}.")
    return parts


def _device_rows(first: Report, second: Report) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for device in used_devices(first) | used_devices(second):
        before, after = (report.memory[device].after if device in report.memory else 0 for report in (first, second))
        change = None if before is None or after is None else after - before
        rows.append((device_label(device), format_size(before), format_size(after), format_change(change)))
    return rows


def _holders(report: Report, most_holders: int, unplaced: Sequence[str]) -> _Holders:
    sizes = {
        (holder_name(holder), device_label(holder.device)): holder.bytes
        for holder in report.holders
        if holder.path not in unplaced
    }
    is_full = len(sizes) >= most_holders
    return _Holders(sizes, min(sizes.values()) if is_full else 0)


def _holder_rows(before: _Holders, after: _Holders) -> list[tuple[str, ...]]:
    changes = {key: after.at_most(key) - before.at_most(key) for key in before.sizes | after.sizes}
    rows: list[tuple[str, ...]] = []
    for key, change in sorted(changes.items(), key=lambda pair: -abs(pair[1])):
        is_unknown = (before.may_hide(key) and change < 0) or (after.may_hide(key) and change > 0)
        if is_unknown or abs(change) < _LEAST_CHANGE_BYTES:
            continue
        or_more = " or more" if before.may_hide(key) or after.may_hide(key) else ""
        rows.append((*key, before.size_text(key), after.size_text(key), format_change(change) + or_more))
    return rows
