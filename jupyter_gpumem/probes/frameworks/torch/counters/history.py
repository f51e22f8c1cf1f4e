"""Records the allocator's history of allocations for one cell on CUDA, unless other code wants it.

torch's peak counter says nothing of a cell that stays below an earlier peak, and it is the user's, so we may not
reset it. The history shows that peak, and the line of each allocation.
"""

from __future__ import annotations

import pickle
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from jupyter_gpumem.probes.collector import unnoticed
from jupyter_gpumem.probes.counters.reading import Peak, Reading
from jupyter_gpumem.probes.frameworks.torch.counters.replay import block_sizes, replay
from jupyter_gpumem.probes.frameworks.torch.counters.rises import new_highs

MOST_ENTRIES = 100_000  # the allocator keeps the latest; reading this many takes about 0.5 s
_ENTRY_BYTES = 600  # with a third of a stack, since only allocations have one
_NO_COMPILER = object()

# A process has one history, and torch does not tell who has set it up. All of its own calls end in one of these.
_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy", "_cuda_isHistoryEnabled")


class History:
    """While it records, it stands in for `_SWITCHES`. A call of one ends our history, and finds torch as it was."""

    def __init__(self) -> None:
        self._cuda: Any = None  # `torch.cuda`, while the history is ours
        self._replaced: dict[str, tuple[Any, Any]] = {}  # torch's function and ours, by name
        self._first: Mapping[int, Reading] = {}
        self._first_blocks: dict[int, int] = {}
        self._snapshot: bytes | None = None  # until it is taken

    def start(self, cuda: Any, readings: Mapping[int, Reading]) -> None:
        """CUDA must have started. A history that the user is recording stays theirs."""
        native = sys.modules["torch"]._C
        if cuda.get_allocator_backend() != "native" or native._cuda_isHistoryEnabled():
            return
        self._first, self._first_blocks = readings, block_sizes(_snapshot_of(cuda)["segments"])
        cuda.memory._record_memory_history("all", context="alloc", stacks="python", max_entries=MOST_ENTRIES)
        self._cuda = cuda
        for name in _SWITCHES:
            if original := getattr(native, name, None):
                self._replaced[name] = (original, self._giving_way_to(original))
                setattr(native, name, self._replaced[name][1])

    def stop(self, readings: Mapping[int, Reading]) -> dict[int, Peak]:
        """By device. Empty if other code has taken the history over."""
        if self._cuda is None:
            return {}
        # A long history is so many objects that collections would take most of the time.
        return unnoticed(partial(self._read, readings))

    def _read(self, readings: Mapping[int, Reading]) -> dict[int, Peak]:
        try:
            snapshot = _snapshot_of(self._cuda)
        finally:
            self._switch_off()
        peaks = {}
        for index, trace in enumerate(snapshot["device_traces"]):
            segments = [segment for segment in snapshot["segments"] if segment["device"] == index]
            is_whole = len(trace) < MOST_ENTRIES
            replayed = replay(trace, segments, self._first_blocks if is_whole else {})
            # No size is ever too high, so if they add up to torch's own total, each is right and none is missing.
            is_exact = replayed.allocated_bytes == _allocated_between(self._first.get(index), readings.get(index))
            if index in readings:
                highs = new_highs(trace, replayed.changes) if is_whole else ()
                peaks[index] = Peak(replayed.peak_bytes, is_exact, highs, ram_bytes=len(trace) * _ENTRY_BYTES)
        has_allocated = any(
            entry["action"] in ("alloc", "oom") for trace in snapshot["device_traces"] for entry in trace
        )
        # Packed, since as Python's objects it can take 100 MiB.
        self._snapshot = zlib.compress(pickle.dumps(snapshot), level=1) if has_allocated else None
        return peaks

    def take_snapshot(self) -> bytes | None:
        snapshot, self._snapshot = self._snapshot, None
        return snapshot

    def _giving_way_to(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def switch(*arguments: Any, **keywords: Any) -> Any:
            self._switch_off()
            return original(*arguments, **keywords)

        return switch

    def _switch_off(self) -> None:
        cuda, self._cuda = self._cuda, None
        native = sys.modules["torch"]._C
        while self._replaced:
            name, (original, ours) = self._replaced.popitem()
            if getattr(native, name) is ours:  # or else a mock has been put over it
                setattr(native, name, original)
        if cuda is not None:
            cuda.memory._record_memory_history(None)


def _snapshot_of(cuda: Any) -> Any:
    """To write out a stack, torch asks for its attribute `_inductor`, and so would import over 100 MiB of compiler."""
    variables = vars(sys.modules["torch"])
    variables.setdefault("_inductor", _NO_COMPILER)
    try:
        return cuda.memory._snapshot()
    finally:
        if variables.get("_inductor") is _NO_COMPILER:
            del variables["_inductor"]


def _allocated_between(first: Reading | None, last: Reading | None) -> int | None:
    if first is None or last is None or first.ever_allocated is None or last.ever_allocated is None:
        return None
    return last.ever_allocated - first.ever_allocated
