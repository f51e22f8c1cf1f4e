"""Sizes as people type and read them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from difflib import get_close_matches

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_BINARY = {"KiB": KIB, "MiB": MIB, "GiB": GIB, "TiB": TIB}
_DECIMAL = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
# A bare letter is binary, as in Docker, SLURM and the JVM. "Gi" is Kubernetes' spelling.
_UNITS = {
    "": 1,
    "b": 1,
    "byte": 1,
    "bytes": 1,
    **{name.lower(): factor for name, factor in _DECIMAL.items()},
    **{name.lower()[:length]: factor for name, factor in _BINARY.items() for length in (1, 2, 3)},
}
_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?)\s*([a-z]*)")


def parse_size(size: object) -> int:
    """Bytes in `8GiB`, `8 GB`, `8g`, `1.5gb` or a number. Raises ValueError with one line that names the cause."""
    amount = math.nan
    if isinstance(size, (int, float)) and not isinstance(size, bool):
        amount = size
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower().replace("_", ""))):
        number, unit = match.groups()
        if unit not in _UNITS:
            spelled = {name.lower(): name for name in (*_BINARY, *_DECIMAL)}
            nearest = next(iter(get_close_matches(unit, spelled, n=1, cutoff=0.4)), "gib")
            raise ValueError(f"{size!r} has the unknown unit {unit!r}. Did you mean '{number}{spelled[nearest]}'?")
        amount = float(number) * _UNITS[unit]
    if not 0 <= amount < math.inf:
        raise ValueError(f"{size!r} is not a size. Write one like '8GiB', '1.5 GB' or a number of bytes.")
    return round(amount)


def format_size(size_bytes: int | None) -> str:
    """Three significant digits in binary units, such as `1.88 GiB`."""
    if size_bytes is None:
        return "unknown"
    for name, factor in reversed(_BINARY.items()):
        amount = size_bytes / factor
        if abs(amount) >= 0.9995:
            return f"{amount:.{_decimals(abs(amount))}f} {name}"
    return f"{size_bytes} B"


def _decimals(amount: float) -> int:
    """How many give three significant digits, after rounding."""
    if amount < 9.995:
        return 2
    return 1 if amount < 99.95 else 0


def format_change(change_bytes: int | None) -> str:
    """A size with its sign."""
    return ("+" if change_bytes and change_bytes > 0 else "") + format_size(change_bytes)


def counted(number: int) -> str:
    """Such as "6.74 billion"."""
    for name, unit in (("trillion", 10**12), ("billion", 10**9), ("million", 10**6)):
        if number >= unit:
            return f"{number / unit:,.{2 if number < 10 * unit else 0}f} {name}"
    return f"{number:,}"


def device_label(device: str) -> str:
    return "RAM" if device == "ram" else device


def on_device(device: str) -> str:
    """`in RAM` or `on cuda:0`, to follow a size."""
    return "in RAM" if device == "ram" else f"on {device}"


def median(sizes: Iterable[int]) -> float:
    """Importing `statistics` would run a file of that name in the notebook's folder, or hide it from the notebook."""
    ordered = sorted(sizes)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def format_seconds(seconds: float) -> str:
    minutes = int(seconds // 60)
    if not minutes:
        return f"{seconds:.1f} s"
    return f"{minutes} min {int(seconds % 60)} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
