"""The files that this process has open for writing."""

from __future__ import annotations

import psutil


def files_being_written() -> set[tuple[str, int]]:
    """Each with its position. A log that is only appended to is left out. Only Linux tells a file's mode."""
    files = psutil.Process().open_files()
    return {(it.path, getattr(it, "position", 0)) for it in files if getattr(it, "mode", "w") in ("w", "r+")}
