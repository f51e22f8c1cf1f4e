"""The exact peak of a cell on CUDA, from the allocator's history of allocations.

torch's peak counter says nothing of a cell that stays below an earlier peak, and it is the user's, so we may not
reset it.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from jupyter_gpumem.probes.counters.reading import Peak

MOST_ENTRIES = 100_000  # the allocator keeps the latest; reading this many takes about 0.3 s

_BLOCK_BYTES = 512  # the history has the bytes that were asked for, and the allocator rounds them up


class History:
    def __init__(self) -> None:
        self._is_ours = False

    def start(self, cuda: Any) -> None:
        """CUDA must have started. A history that the user is recording stays theirs."""
        if cuda.get_allocator_backend() == "native" and not sys.modules["torch"]._C._cuda_isHistoryEnabled():
            self._is_ours = True
            cuda.memory._record_memory_history("all", context=None, max_entries=MOST_ENTRIES)

    def stop(self, cuda: Any, levels: Mapping[int, int]) -> dict[int, Peak]:
        """`levels` are the bytes that each device has allocated now."""
        was_ours, self._is_ours = self._is_ours, False
        if not was_ours or not sys.modules["torch"]._C._cuda_isHistoryEnabled():
            return {}
        traces: list[list[dict[str, Any]]] = []
        try:
            traces = cuda.memory._snapshot()["device_traces"]
        finally:
            # We record no stacks. With them, a library has taken the history over during the cell.
            is_taken = any(entry.get("frames") for trace in traces for entry in trace)
            if not is_taken:
                cuda.memory._record_memory_history(None)
        return {} if is_taken else {at: _peak(trace, levels[at]) for at, trace in enumerate(traces) if at in levels}


def _peak(trace: list[dict[str, Any]], level: int) -> Peak:
    """Backwards from the present level, since the start of a long trace is lost."""
    peak = level
    for entry in reversed(trace):
        sign = {"alloc": -1, "free_requested": 1}.get(entry["action"])
        if sign:
            level += sign * -(-entry["size"] // _BLOCK_BYTES) * _BLOCK_BYTES
            peak = max(peak, level)
    return Peak(peak, len(trace) < MOST_ENTRIES)
