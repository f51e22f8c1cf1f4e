"""An allocator's history as a file for PyTorch's viewer, with no path or text of the user's in it."""

from __future__ import annotations

import pickle
import re
import zlib
from typing import Any

from jupyter_gpumem.model.masking import short_path
from jupyter_gpumem.probes.counters.reading import StackEntry
from jupyter_gpumem.probes.user_code import is_ours
from jupyter_gpumem.recording.lines.allocations import spot_of
from jupyter_gpumem.recording.lines.spots import Spots
from jupyter_gpumem.render.export import SNAPSHOT_MARK

_PROTOCOL = 4  # the newest that the viewer reads
_TEXTS = ("action", "state", "segment_type")  # any other string may be a note of the user's
_INSIDE_LIBRARIES = re.compile(r".*(?:-packages|[/\\]lib[/\\]python[\d.]+)[/\\]")


def viewer_file(history: bytes, spots: Spots) -> bytes:
    """`history` is from `Devices.take_history`, and never from a file."""
    snapshot, frames = pickle.loads(zlib.decompress(history)), _Frames(spots)

    def cleaned(record: dict[str, Any]) -> dict[str, Any]:
        kept = {
            key: value for key, value in record.items() if key in _TEXTS or not isinstance(value, (str, list, dict))
        }
        if "blocks" in record:
            kept["blocks"] = [cleaned(block) for block in record["blocks"]]
        return {**kept, "frames": frames.shown(record.get("frames", ()))}

    contents = {
        SNAPSHOT_MARK: 1,
        "segments": [cleaned(segment) for segment in snapshot["segments"]],
        "device_traces": [[cleaned(entry) for entry in trace] for trace in snapshot["device_traces"]],
    }
    return pickle.dumps(contents, _PROTOCOL)


class _Frames:
    """Equal stacks share one list, which keeps the file small."""

    def __init__(self, spots: Spots) -> None:
        self._spots = spots
        self._stacks: dict[tuple[int, ...], list[dict[str, Any]]] = {}

    def shown(self, frames: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Innermost first, and without the host's frames around the user's."""
        key = tuple(map(id, frames))  # torch makes one dict for each distinct frame
        if key not in self._stacks:
            entries = [StackEntry(frame["filename"], frame["line"], frame["name"]) for frame in frames]
            users = [at for at, entry in enumerate(entries) if spot_of(entry, self._spots)]
            inner = entries[: users[-1] + 1] if users else entries
            self._stacks[key] = [self._frame(entry) for entry in inner if not is_ours(entry.filename)]
        return self._stacks[key]

    def _frame(self, entry: StackEntry) -> dict[str, Any]:
        filename, line = _INSIDE_LIBRARIES.sub("", entry.filename), entry.line
        if spot := spot_of(entry, self._spots):
            filename, line = spot.code.file or f"cell [{spot.code.execution_count}]", spot.line
        return {"filename": short_path(filename), "line": line, "name": entry.function}
