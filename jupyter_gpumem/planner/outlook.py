"""The step at other batch sizes: the curve, the largest batch, and the limit that divides those that fit."""

from __future__ import annotations

from typing import Any

from jupyter_gpumem.model.estimate import Point
from jupyter_gpumem.planner.batches import Batches, largest_within
from jupyter_gpumem.planner.budget import Room

FIELDS = ("largest_batch", "curve", "room_bytes")
_POINTS = 12


def outlook(batches: Batches, batch: int, room: Room | None) -> dict[str, Any]:
    largest = _largest(batches, batch, room) if room else None
    end = max(8, batch, batch * 2 if largest is None else largest) * 5 // 4
    marks = {1, batch, largest or 1, *(max(1, end * n // _POINTS) for n in range(1, _POINTS + 1))}
    curve = tuple(Point(mark, batches.near(mark).peak_bytes) for mark in sorted(marks))
    room_bytes = room.bytes if room else None
    if room and largest is not None and (too_much := batches.near(largest + 1).peak_bytes) <= room.bytes:
        # The gaps between tensors set the limit.
        room_bytes = (batches.near(largest).peak_bytes + too_much) // 2 if largest else too_much * 99 // 100
    return dict(zip(FIELDS, (largest, curve, room_bytes), strict=True))


def _largest(batches: Batches, batch: int, room: Room) -> int | None:
    """The gaps between tensors do not grow evenly with the batch. The answer must agree with the verdict on `batch`."""
    largest = batches.largest(room, max(4, 2 * batch))
    if largest is None:
        return None
    if room.fits(batches.at(batch)):
        return max(batch, largest)
    return largest if largest < batch else largest_within(batches.near, room.bytes, room.fits, batch - 1)
