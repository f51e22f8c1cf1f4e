"""The step at other sizes: the curve, the largest batch and length, and the limit that divides those that fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jupyter_gpumem.model.estimate import Point
from jupyter_gpumem.planner.batches import BatchTraces, largest_within
from jupyter_gpumem.planner.budget import Room
from jupyter_gpumem.planner.tracing.errors import TraceError
from jupyter_gpumem.planner.tracing.timeline import TracedStep, extrapolate

FIELDS = ("largest_batch", "curve", "room_bytes")
_POINTS = 12
_MOST_TRIES = 6  # of other lengths


class LengthRange(NamedTuple):
    asked: int
    unit: int  # those that are tried are multiples of it
    most: int  # that the model takes


def outlook(batches: BatchTraces, batch: int, room: Room | None) -> dict[str, Any]:
    largest = _largest(batches, batch, room) if room else None
    end = max(8, batch, batch * 2 if largest is None else largest) * 5 // 4
    marks = {1, batch, largest or 1, *(max(1, end * n // _POINTS) for n in range(1, _POINTS + 1))}
    curve = tuple(Point(mark, batches.near(mark).peak_bytes) for mark in sorted(marks))
    room_bytes = room.bytes if room else None
    if room and largest is not None and (too_much := batches.near(largest + 1).peak_bytes) <= room.bytes:
        # The gaps between tensors set the limit.
        room_bytes = (batches.near(largest).peak_bytes + too_much) // 2 if largest else too_much * 99 // 100
    return dict(zip(FIELDS, (largest, curve, room_bytes), strict=True))


def _largest(batches: BatchTraces, batch: int, room: Room) -> int | None:
    """The gaps between tensors do not grow evenly with the batch. The answer must agree with the verdict on `batch`."""
    largest = batches.largest(room, max(4, 2 * batch))
    if largest is None:
        return None
    if room.fits(batches.at(batch)):
        return max(batch, largest)
    return largest if largest < batch else largest_within(batches.near, room.bytes, room.fits, batch - 1)


def largest_length(trace: Callable[[int], TracedStep], lengths: LengthRange, room: Room) -> int | None:
    """One that has been traced and fits, or 0 if none does. None if the model cannot be traced at other lengths."""
    step = trace(lengths.asked)
    if max(card.standing_bytes for card in step.cards()) > room.bytes:
        return 0
    steps = {lengths.asked: step}
    # The answer is among the lengths from the longest that is known to fit, to the shortest that is known not to.
    low, high = (lengths.asked, lengths.most + 1) if room.fits(step) else (0, lengths.asked)
    candidates = (*range(lengths.unit, lengths.most, lengths.unit), lengths.most)
    for _ in range(_MOST_TRIES):
        between = [length for length in candidates if low < length < high]
        if not between or (length := _next_length(steps, between, low, room)) is None:
            return low
        try:
            steps[length] = trace(length)
        except TraceError:
            return None
        if room.fits(steps[length]):
            low = length
        else:
            high = length
    return low or None


def _next_length(steps: dict[int, TracedStep], between: list[int], low: int, room: Room) -> int | None:
    """The longest that the traces so far promise to fit. None if that gains too little to be worth a trace."""
    if len(steps) == 1:
        ((length, step),) = steps.items()
        standing = min(step.standing_bytes, step.peak_bytes - 1)
        guess = length * (room.easy_bytes - standing) / (step.peak_bytes - standing)
        return min(between, key=lambda candidate: abs(candidate - guess))

    def promised(position: int) -> TracedStep:
        length = between[position - 1]
        near, far = sorted(steps.items(), key=lambda known: abs(known[0] - length))[:2]
        return extrapolate(near, far, length)

    position = largest_within(promised, room.bytes, room.fits, len(between))
    if position == 0:
        return None if low else between[0]
    is_last = position == len(between)
    return between[position - 1] if is_last or between[position - 1] > 1.02 * low else None
