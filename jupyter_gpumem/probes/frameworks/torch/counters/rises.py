"""The allocations in a trace of torch's CUDA allocator that set a new high, with the Python stacks that made them."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.probes.counters.reading import Allocation, StackEntry
from jupyter_gpumem.probes.frameworks.torch.counters.replay import Entry

_BACKWARD = ("backward", "grad")


def new_highs(trace: Sequence[Entry], changes: Sequence[int]) -> tuple[Allocation, ...]:
    """`changes` are what each entry adds to the level. Allocations with the same stack are added up."""
    found: dict[tuple[StackEntry, ...], Allocation] = {}
    level = peak = 0
    caller: Sequence[Entry] = ()  # the latest frames of the thread that made the first allocation
    for entry, change in zip(trace, changes, strict=True):
        level += change
        if change <= 0:
            continue
        frames = entry.get("frames") or ()
        if frames and (not caller or frames[-1] == caller[-1]):
            caller = frames
        elif _is_in_backward(caller):
            # Backward runs on threads of its own, while its caller waits. It has just made the first gradient.
            frames = [*frames, *caller]
        if level > peak:
            stack = tuple(StackEntry(frame["filename"], frame["line"], frame["name"]) for frame in reversed(frames))
            earlier_bytes = found[stack].bytes if stack in found else 0
            found[stack] = Allocation(stack, earlier_bytes + level - peak, entry.get("time_us", 0) / 1e6)
            peak = level
    return tuple(found.values())


def _is_in_backward(frames: Sequence[Entry]) -> bool:
    return any(frame["name"] in _BACKWARD and "autograd" in frame["filename"] for frame in frames[:3])
