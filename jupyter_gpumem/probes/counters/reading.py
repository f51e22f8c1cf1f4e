"""What every memory counter gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from jupyter_gpumem.model.report import Usage


class Reading(NamedTuple):
    level: int  # bytes in use
    footprint: int | None = None  # with what the allocator keeps in reserve: RSS, or reserved bytes
    high_water: int | None = None  # the system's own peak counter, which we only read
    ever_allocated: int | None = None
    droppable: int = 0  # of RSS, the pages of mapped files, which the system takes back when RAM runs short
    failures: int | None = None  # allocations that have failed so far
    imported: int = 0  # of `level`, what imports have been seen to take so far
    requested: int | None = None  # of RAM, the writable address space, whether or not its pages have been touched
    heap_counts: int = 0  # until this changes, `level` misses what was taken from malloc's free blocks

    @property
    def needed(self) -> int:
        """The part of the footprint that can make RAM run out."""
        return (self.footprint or self.level) - self.droppable


class StackEntry(NamedTuple):
    filename: str
    line: int
    function: str


class Allocation(NamedTuple):
    """By how much the allocations with one Python stack have raised the peak."""

    stack: tuple[StackEntry, ...]  # outermost first
    bytes: int
    time: float  # of the last, in seconds since the epoch


class Peak(NamedTuple):
    bytes: int
    is_exact: bool
    new_highs: tuple[Allocation, ...] = ()  # empty if the start of the history is lost
    ram_bytes: int = 0  # about what the history itself has taken


class Backend(ABC):
    """The counters of one framework's devices. A backend imports no framework and starts no runtime."""

    name: str
    reserves_the_card: str | None = None  # the framework's name, if it takes most of a card when it starts

    @abstractmethod
    def read(self) -> dict[str, Reading]:
        """By device. Empty until the user's code has started the runtime. Called often, and from any thread."""

    @abstractmethod
    def describe(self, device: str, reading: Reading, *, fresh: bool) -> Usage:
        """The limit and the other figures that do not come from readings over time."""

    @abstractmethod
    def empty_cache(self) -> None: ...

    def follow_peaks(self) -> None:  # noqa: B027
        """Start to note every allocation, if that can be done without touching the user's counters."""

    def followed_peaks(self) -> dict[str, Peak]:
        """Stop that, and give the highest level of each device since."""
        return {}

    def take_history(self) -> bytes | None:
        """What `followed_peaks` last read, as a compressed pickle of the framework's own snapshot."""
        return None

    def processes(self, device: str) -> dict[int, int | None]:
        """The bytes of each process on that card, as far as the driver tells."""
        return {}

    def cached_ram_bytes(self) -> int:
        """Freed RAM that the framework's own allocator keeps, and that malloc therefore takes to be in use."""
        return 0
