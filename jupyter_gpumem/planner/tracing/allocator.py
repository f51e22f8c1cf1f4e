"""Replays a step on a model of torch's CUDA caching allocator.

A step can run out well below the card's size: the allocator cuts tensors out of larger segments, and can give a
segment back only when all of it is free. The constants are those of `c10/core/AllocatorConfig.h`.
"""

from __future__ import annotations

import math
import sys
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.planner.tracing.timeline import Block, TracedStep, events, highest

_GRAIN, _SMALL, _MEDIUM = 512, MIB, 10 * MIB
_SMALL_SEGMENT, _MEDIUM_SEGMENT, _LARGE_GRAIN = 2 * MIB, 20 * MIB, 2 * MIB
_SMALL_GAPS = 1.25  # small blocks have a pool of their own, which is allowed for and not replayed
_STEPS = 4  # the layout has usually settled by the third
_STEPS_WITH_OUTPUTS = 6  # which take turns in two places

_Span = tuple[int, int]  # size and address


class _Script(NamedTuple):
    # In the order of time: a block's key, and its size or 0 when it is given back. None drops the last step's outputs.
    events: list[tuple[int | None, int]]
    outputs: frozenset[int]  # the keys of this step's


class _Full(Exception):
    pass


def _round_up(size_bytes: int, grain: int) -> int:
    return -(-size_bytes // grain) * grain


class _Allocator:
    def __init__(self, capacity_bytes: int) -> None:
        self.room_bytes = capacity_bytes
        self.was_full = False
        self.next_address = 0
        self.segments: set[_Span] = set()
        self.outputs: list[_Span] = []
        self.pool: list[_Span] = []
        self.free_from: dict[int, _Span] = {}
        self.free_until: dict[int, _Span] = {}

    def take(self, size: int) -> _Span:
        best = bisect_left(self.pool, (size, 0))
        found, address = self._unlist(self.pool[best]) if best < len(self.pool) else self._new_segment(size)
        if found - size <= _SMALL:
            return found, address
        self._list((found - size, address + size))
        return size, address

    def give_back(self, span: _Span) -> None:
        size, address = span
        if after := self.free_from.get(address + size):
            size += self._unlist(after)[0]
        if before := self.free_until.get(address):
            size, address = size + self._unlist(before)[0], before[1]
        self._list((size, address))

    def _new_segment(self, size: int) -> _Span:
        size = _MEDIUM_SEGMENT if size < _MEDIUM else _round_up(size, _LARGE_GRAIN)
        if size > self.room_bytes:
            self.was_full = True
            for idle in self.segments.intersection(self.pool):
                self.segments.remove(self._unlist(idle))
                self.room_bytes += idle[0]
        if size > self.room_bytes:
            raise _Full
        segment = size, self.next_address
        self.segments.add(segment)
        self.room_bytes -= size
        self.next_address += size + _GRAIN  # the gap keeps segments from merging
        return segment

    def _list(self, span: _Span) -> None:
        insort(self.pool, span)
        self.free_from[span[1]] = self.free_until[span[1] + span[0]] = span

    def _unlist(self, span: _Span) -> _Span:
        del self.pool[bisect_left(self.pool, span)], self.free_from[span[1]], self.free_until[span[1] + span[0]]
        return span

    def play(self, script: _Script) -> list[_Span]:
        """Returns what is still held at the end, except for the outputs and the blocks that are there for good."""
        held = {}
        for key, size in script.events:
            if key is None:
                while self.outputs:
                    self.give_back(self.outputs.pop())
            elif size:
                held[key] = self.take(size)
            else:
                self.give_back(held.pop(key))
        self.outputs += [held.pop(key) for key in script.outputs]
        return [span for key, span in held.items() if key >= 0]


def _script(blocks: Sequence[Block], for_good: Sequence[Block] = (), end_of_forward: float = 0) -> _Script:
    """A block that is there for good has a negative key."""
    both = [*for_good, *(block for block in blocks if block.size_bytes > _SMALL)]
    outputs = frozenset(at - len(for_good) for at, block in enumerate(both) if block.is_output)
    if outputs:
        both.append(Block(0, "other", born=end_of_forward))
    script: list[tuple[int | None, int]] = []
    for at, is_taken in events(both):
        size = _round_up(both[at].size_bytes, _GRAIN)
        is_assignment = bool(outputs) and at == len(both) - 1
        script.append((None if is_assignment else at - len(for_good), size if is_taken else 0))
    return _Script(script, outputs)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Run:
    loading: _Script
    first: _Script  # the passes of the first step
    passes: _Script
    later: list[_Script]  # the passes that add to the gradients
    state: _Script
    update: _Script

    def play(self, allocator: _Allocator) -> None:
        allocator.play(self.loading)
        period = 2 if self.passes.outputs else 1
        ends = []  # of the segments, after each step
        for number in range(_STEPS_WITH_OUTPUTS if self.passes.outputs else _STEPS):
            gradients = allocator.play(self.passes if number else self.first)
            for script in self.later:
                for span in allocator.play(script):
                    allocator.give_back(span)
            if number == 0:
                allocator.play(self.state)
            for span in (*allocator.play(self.update), *gradients):
                allocator.give_back(span)
            ends.append(allocator.next_address)
            if number >= period and ends[-1] == ends[-1 - period]:  # each further step would be the same
                return


def _runs(step: TracedStep) -> list[_Run]:
    passes = _script(step.passes, (), step.end_of_forward)
    later = [_script(step.later_passes(), (), step.end_of_forward)] * 2 if step.accumulates else []
    # On a device that has not been used, the workspaces arrive in mid-step, where one can pin a large segment.
    first = _script(step.passes, step.workspaces, step.end_of_forward)
    cold = _Run(
        loading=_script(step.resident),
        first=first,
        passes=passes,
        later=later,
        state=_script(step.state),
        update=_script(step.update),
    )
    # Tying or converting a weight leaves a free segment of its size.
    spare = Block(max((block.size_bytes for block in step.resident), default=0), "other", born=1, died=2)
    untidy = replace(cold, loading=_script([*step.resident, spare]))
    return [untidy, cold, replace(cold, loading=_script(step.resident, step.workspaces), first=passes)]


def _small_pool_bytes(step: TracedStep) -> int:
    small = highest([block for block in step.blocks() if block.size_bytes <= _SMALL])[0]
    return _round_up(int(small * _SMALL_GAPS), _SMALL_SEGMENT)


def reserved_bytes(step: TracedStep) -> int:
    """As `max_memory_reserved()` gives it, on an unused device with room to spare. Some published figures are that."""
    allocator = _Allocator(sys.maxsize)
    _, cold, _ = _runs(step)
    cold.play(allocator)
    return sum(size for size, _ in allocator.segments) + _small_pool_bytes(step)


class _Replays:
    """Those of one step. A search asks about it several times, and each replay takes long."""

    def __init__(self, step: TracedStep) -> None:
        self._reserved = _small_pool_bytes(step)
        self._runs = _runs(step)
        self._ample: dict[int, int] = {}  # for each run, the room from which on the allocator is never full
        self._verdicts: dict[int, bool] = {}

    def find_room_in(self, capacity: int) -> bool:
        if capacity not in self._verdicts:
            room = capacity - self._reserved
            self._verdicts[capacity] = all(self._plays(number, room) for number in range(len(self._runs)))
        return self._verdicts[capacity]

    def _plays(self, number: int, room: int) -> bool:
        if room >= self._ample.get(number, math.inf):
            return True
        allocator = _Allocator(room)
        try:
            self._runs[number].play(allocator)
        except _Full:
            return False
        if not allocator.was_full:
            self._ample[number] = room - allocator.room_bytes
        return True


_replays: WeakKeyDictionary[TracedStep, _Replays] = WeakKeyDictionary()


def runs_within(step: TracedStep, capacities: Sequence[int]) -> bool:
    """Whether the first few steps find room in each of these."""
    if step not in _replays:
        _replays[step] = _Replays(step)
    return all(map(_replays[step].find_room_in, capacities))
