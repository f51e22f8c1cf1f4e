"""Replays a step on a model of torch's CUDA caching allocator.

A step can run out well below the card's size: the allocator cuts tensors out of larger segments, and can give a
segment back only when all of it is free. The constants are those of `c10/core/AllocatorConfig.h`.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence

from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.planner.tracing.timeline import Block, Step, events

_GRAIN, _SMALL, _MEDIUM = 512, MIB, 10 * MIB
_SMALL_SEGMENT, _MEDIUM_SEGMENT, _LARGE_GRAIN = 2 * MIB, 20 * MIB, 2 * MIB
_STEPS = 4  # the layout has usually settled by the third

_Span = tuple[int, int, bool]  # size, address, and whether it belongs to the pool of small blocks


class _Full(Exception):
    pass


def _round_up(size_bytes: int, grain: int) -> int:
    return -(-size_bytes // grain) * grain


class _Allocator:
    def __init__(self, capacity_bytes: int) -> None:
        self.room_bytes = capacity_bytes
        self.next_address = 0
        self.segments: set[_Span] = set()
        self.pools: dict[bool, list[_Span]] = {True: [], False: []}
        self.free_from: dict[int, _Span] = {}
        self.free_until: dict[int, _Span] = {}

    def take(self, size_bytes: int) -> _Span:
        size = _round_up(max(size_bytes, 1), _GRAIN)
        small = size <= _SMALL
        pool = self.pools[small]
        best = bisect_left(pool, (size, 0, False))
        found, address, _ = self._unlist(pool[best]) if best < len(pool) else self._new_segment(size, small)
        if found - size < (_GRAIN if small else _SMALL + 1):
            return found, address, small
        self._list((found - size, address + size, small))
        return size, address, small

    def give_back(self, span: _Span) -> None:
        size, address, small = span
        if after := self.free_from.get(address + size):
            size += self._unlist(after)[0]
        if before := self.free_until.get(address):
            size, address = size + self._unlist(before)[0], before[1]
        self._list((size, address, small))

    def _new_segment(self, size: int, small: bool) -> _Span:
        size = _SMALL_SEGMENT if small else _MEDIUM_SEGMENT if size < _MEDIUM else _round_up(size, _LARGE_GRAIN)
        if size > self.room_bytes:
            for idle in self.segments.intersection(self.free_from.values()):
                self.segments.remove(self._unlist(idle))
                self.room_bytes += idle[0]
        if size > self.room_bytes:
            raise _Full
        segment = size, self.next_address, small
        self.segments.add(segment)
        self.room_bytes -= size
        self.next_address += size + _GRAIN  # the gap keeps segments from merging
        return segment

    def _list(self, span: _Span) -> None:
        insort(self.pools[span[2]], span)
        self.free_from[span[1]] = self.free_until[span[1] + span[0]] = span

    def _unlist(self, span: _Span) -> _Span:
        pool = self.pools[span[2]]
        del pool[bisect_left(pool, span)], self.free_from[span[1]], self.free_until[span[1] + span[0]]
        return span

    def play(self, blocks: Sequence[Block], for_good: Sequence[Block] = ()) -> list[_Span]:
        """Returns those of `blocks` that are still held at the end."""
        held, both = {}, [*blocks, *for_good]
        for index, taken in events(both):
            if taken:
                held[index] = self.take(both[index].size_bytes)
            else:
                self.give_back(held.pop(index))
        return [span for index, span in held.items() if index < len(blocks)]


def runs_within(step: Step, capacity_bytes: int, *, cold: bool) -> bool:
    """Whether the first few steps of training find room.

    On a `cold` device the workspaces arrive in mid-step, where one can land in a large segment and pin it.
    """
    allocator = _Allocator(capacity_bytes)
    later = [step.later_passes()] * 2 if step.accumulates else []
    try:
        allocator.play(step.resident, () if cold else step.workspaces)
        for number in range(_STEPS):
            gradients = allocator.play(step.passes, step.workspaces if cold and number == 0 else ())
            for passes in later:
                for span in allocator.play(passes):
                    allocator.give_back(span)
            if number == 0:
                allocator.play(step.state)
            for span in (*allocator.play(step.update), *gradients):
                allocator.give_back(span)
    except _Full:
        return False
    return True
