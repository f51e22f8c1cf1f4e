"""The highest level in a trace of torch's CUDA allocator, as `memory_allocated()` counts it.

A trace has the bytes that were asked for. The allocator rounds them up, and hands out a free block whole where the rest
would be too small to use. So a block's size is worked out from how far away the next one began.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jupyter_gpumem.model.sizes import MIB

Entry = Mapping[str, Any]
Segment = Mapping[str, Any]

_ROUNDING_BYTES = 512
_SMALL_BYTES = MIB  # a request up to this size is never padded, and a larger one by up to this much


class Replayed(NamedTuple):
    """The sizes are lower bounds, since the setting `roundup_power2_divisions` adds padding that no address shows."""

    peak_bytes: int
    allocated_bytes: int  # by all allocations together
    changes: list[int]  # what each entry adds to the level


def block_sizes(segments: Iterable[Segment]) -> dict[int, int]:
    """Of the blocks that are taken, by address."""
    blocks = (block for segment in segments for block in segment["blocks"])
    return {block["address"]: block["size"] for block in blocks if block["state"] != "inactive"}


def replay(trace: Sequence[Entry], segments: Sequence[Segment], first_blocks: Mapping[int, int]) -> Replayed:
    """`segments` are the device's at the trace's end, and `first_blocks` the sizes from before its start.

    It goes backwards from the end, since the start of a long trace is lost.
    """
    changes = _changes(trace, segments, first_blocks)
    blocks = (block for segment in segments for block in segment["blocks"])
    level = peak = sum(block["size"] for block in blocks if block["state"] == "active_allocated")
    for change in reversed(changes):
        level -= change
        peak = max(peak, level)
    return Replayed(peak, sum(change for change in changes if change > 0), changes)


def _changes(trace: Sequence[Entry], segments: Sequence[Segment], first_blocks: Mapping[int, int]) -> list[int]:
    """What each entry adds to the level."""
    last_blocks = block_sizes(segments)
    # Where a free block has to end: at a block that is taken, or at the end of its segment.
    borders = sorted([*last_blocks, *(segment["address"] + segment["total_size"] for segment in segments)])
    changes = [0] * len(trace)
    freed_at: dict[int, int] = {}  # by address, the entry that frees a block whose size is not known yet
    is_padded = not _has_expandable_segments(trace, segments)
    for at in reversed(range(len(trace))):
        action, address, size = trace[at]["action"], trace[at].get("addr", 0), trace[at]["size"]
        if action == "alloc":
            _remove(borders, address)
            changes[at] = last_blocks.pop(address, 0) or _block_size(address, size, borders, is_padded=is_padded)
            if address in freed_at:
                changes[freed_at.pop(address)] = -changes[at]
        elif action == "free_requested":
            changes[at], freed_at[address] = -_rounded(size), at
        elif action == "free_completed":
            insort(borders, address)
        elif action == "segment_alloc":
            _remove(borders, address + size)
        elif action == "segment_free":
            insort(borders, address + size)
    for address, at in freed_at.items():
        if address in first_blocks:
            changes[at] = -first_blocks[address]
    return changes


def _has_expandable_segments(trace: Sequence[Entry], segments: Sequence[Segment]) -> bool:
    if any(segment["is_expandable"] for segment in segments):
        return True
    return any(entry["action"] == "segment_map" for entry in trace)


def _block_size(address: int, requested: int, borders: list[int], *, is_padded: bool) -> int:
    size, following = _rounded(requested), bisect_right(borders, address)
    if not is_padded or size <= _SMALL_BYTES or following == len(borders):
        return size
    room = borders[following] - address
    return room if size <= room <= size + _SMALL_BYTES else size


def _rounded(requested: int) -> int:
    return -(-requested // _ROUNDING_BYTES) * _ROUNDING_BYTES


def _remove(borders: list[int], address: int) -> None:
    at = bisect_left(borders, address)
    if at < len(borders) and borders[at] == address:
        del borders[at]
