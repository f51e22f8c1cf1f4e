"""Keeps track of the memory that no variable explains, and says when that has earned a search for cycles."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from jupyter_gpumem.model.evidence import Amounts, Snapshot, total
from jupyter_gpumem.recording.options import Options
from jupyter_gpumem.recording.span import Span


class Unexplained:
    def __init__(self, options: Options) -> None:
        self._options = options
        # By device, what was unexplained after the last search at a cell's end. It falls when a cell ends with less.
        self._searched: dict[str, int] = {}
        self._in_vain = Counter[str]()  # the most beyond that, at a search during a cell that found nothing
        self._has_searched = self._has_found = False

    def wants_search(self, found: Snapshot, span: Span, *, is_running: bool, is_asked: bool) -> bool:
        """A step's own buffers have no name either, so during a cell each search needs twice as much as the last."""
        is_due = self._has_found or (is_asked and not self._has_searched)
        for device, rest in _rest(found, span.levels).items():
            base = self._searched.setdefault(device, span.before(device))
            twice_the_last = 2 * self._in_vain[device] if is_running else 0
            is_due |= rest - base >= max(self._options.warn_above, twice_the_last)
            if not is_running:
                self._searched[device] = min(base, rest)
        return is_due

    def settled(self, snapshot: Snapshot, previous: Snapshot | None, span: Span, *, was_searched: bool) -> Snapshot:
        """Notes the search, and adds how much of the cell's growth is still unexplained."""
        in_cycles = sum((Counter(cycle.amounts) for cycle in snapshot.cycles), Counter[str]())
        if was_searched:
            self._note_search(snapshot, in_cycles)
        now = total(snapshot.parts)
        before = total(previous.parts) if previous else {}
        growth = {}
        for device, level in snapshot.levels.items():
            change = level - span.before(device)
            rest = change - (now.get(device, 0) - before.get(device, 0)) - in_cycles[device]
            if min(rest, change) >= self._options.warn_above and 4 * rest >= change:
                growth[device] = min(rest, change)
        return replace(snapshot, unexplained_growth=growth)

    def _note_search(self, snapshot: Snapshot, in_cycles: Counter[str]) -> None:
        self._has_searched = True
        self._has_found = in_cycles.total() >= self._options.warn_above // 2
        for device, rest in _rest(snapshot, snapshot.levels).items():
            if not snapshot.running:
                base = rest - in_cycles[device]
                lasting = max(0, base - self._searched.get(device, base))  # as after an import
                self._searched[device] = base
                self._in_vain[device] = max(0, self._in_vain[device] - lasting)
            elif not self._has_found:
                self._in_vain[device] = max(self._in_vain[device], rest - self._searched.get(device, rest))


def _rest(snapshot: Snapshot, levels: Amounts) -> dict[str, int]:
    """Fresh garbage looks like a value in flight, so those count as unexplained unless they are part of a graph."""
    unnamed = {at for at, holding in enumerate(snapshot.holdings) if holding.root.kind == "temporary"}
    named = total(part for part in snapshot.parts if part.is_graph or not part.holders <= unnamed)
    return {device: level - named.get(device, 0) for device, level in levels.items()}
