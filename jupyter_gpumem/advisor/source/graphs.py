"""The one search through a graph: of syntax nodes, of abstract values or of names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def reachable(
    starts: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]], enter: Callable[[Item], bool] | None = None
) -> Iterator[Item]:
    """The starts and all that they lead to, each once, nearest first. The search skips what fails `enter`."""
    found = [item for item in dict.fromkeys(starts) if enter is None or enter(item)]
    seen = set(found)
    for item in found:
        yield item
        for other in neighbours(item):
            if other not in seen:
                seen.add(other)
                if enter is None or enter(other):
                    found.append(other)
