"""Lines from an allocator's history, which has the Python stack of every allocation."""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict

from jupyter_gpumem.model.report import Line
from jupyter_gpumem.probes.counters.reading import Peak, StackEntry
from jupyter_gpumem.recording.lines.calls import call_on_stack, main_call
from jupyter_gpumem.recording.lines.spots import Spot, Spots


def lines_of(device: str, peak: Peak, spots: Spots, started: float) -> list[Line]:
    """`started` is when the cell did, in seconds since the epoch."""
    calls: defaultdict[Spot, Counter[str | None]] = defaultdict(Counter)
    seconds: dict[Spot, float] = {}
    for allocation in peak.new_highs:
        for at in reversed(range(len(allocation.stack))):
            if spot := spot_of(allocation.stack[at], spots):
                spot = spots.statement(spot)
                call = call_on_stack(spots.node(spot), allocation.stack[at + 1 :], spots.classes(spot))
                calls[spot][call] += allocation.bytes
                seconds[spot] = max(seconds.get(spot, 0), round(allocation.time - started, 3))
                break
    return [
        Line(
            spots.location(spot),
            device,
            bytes=sizes.total(),
            call=main_call(sizes),
            is_exact=peak.is_exact,
            seconds=seconds[spot],
        )
        for spot, sizes in calls.items()
    ]


def spot_of(entry: StackEntry, spots: Spots) -> Spot | None:
    # IPython puts each cell into `linecache`, with no time of change.
    cached = linecache.cache.get(entry.filename, ())
    is_cell = len(cached) > 1 and cached[1] is None
    if is_cell and "run_cell_magic" in linecache.getline(entry.filename, entry.line):
        return None
    return spots.spot(entry.filename, entry.line, in_notebook=is_cell or entry.filename.startswith("<timed "))
