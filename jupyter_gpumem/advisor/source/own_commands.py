"""Tells the cells that only talk to this extension from the user's own work."""

from __future__ import annotations

import re

_OWN_LINE = re.compile(r"%gpumem\b|%(re)?load_ext\s+jupyter_gpumem\b|%config\s+GpuMem\b")


def is_own_command(source: str | None) -> bool:
    if not source or "gpumem" not in source.lower():
        return False
    stripped = (line.strip() for line in source.splitlines())
    lines = [line for line in stripped if line and not line.startswith(("#", "%%gpumem"))]
    return bool(lines) and all(map(_OWN_LINE.match, lines))
