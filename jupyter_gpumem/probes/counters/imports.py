"""The RAM that imports have taken, so that no estimate from the counters blames it on a variable."""

from __future__ import annotations

import sys

# An import holds its module's lock from start to end. No public call tells of that, and without these nothing counts.
_LOCKS = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})


class Imports:
    """Adds up the growth between two readings that were both taken during an import, on any thread.

    So it misses the first and last moments of each, and never counts what the code around it takes.
    """

    def __init__(self) -> None:
        self._bytes = 0
        self._last_level: int | None = None  # None unless the last reading was taken during an import

    def bytes_so_far(self, level: int) -> int:
        last_level = self._last_level
        self._last_level = level if _LOCKS and _is_importing() else None
        if last_level is not None and self._last_level is not None:
            self._bytes += level - last_level
        return self._bytes


def _is_importing() -> bool:
    return any(getattr(reference(), "owner", None) is not None for reference in list(_LOCKS.values()))
