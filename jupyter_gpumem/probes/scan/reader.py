"""What a scan asks of a library. `probes/frameworks/` has the answers, and a reader gives only those that it has."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from jupyter_gpumem.model.evidence import CycleWay, Forward, Snapshot
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.probes.frames import Stack
from jupyter_gpumem.probes.scan.graphs import Graphs
from jupyter_gpumem.probes.scan.kinds import Kinds, LibraryType
from jupyter_gpumem.probes.scan.ledger import Ledger


class Circle(NamedTuple):
    """A `Cycle` that is yet to be sized."""

    way: CycleWay
    kind: str
    attribute: str | None
    number: int
    objects: list[Any]  # which lead to its memory


class Reader:
    """It runs none of the user's code, and keeps none of their objects. The methods are in the order of their calls."""

    def roots(self) -> Iterable[tuple[Root, object]]:
        """What the library itself keeps alive for the user."""
        return ()

    def reading(self) -> AbstractContextManager[None]:
        """Entered for the length of a scan."""
        return nullcontext()

    def recent_tensors(self) -> list[Any]:
        """Those made lately, among which are the ones that have no name yet."""
        return []

    def types(self) -> Iterable[LibraryType]:
        """The types that a walk leaves to this reader."""
        return ()

    def assign_roles(self, ledger: Ledger) -> None:
        """After the walk, say what blocks are for where no single object showed it."""

    def graphs(self, ledger: Ledger, kinds: Kinds) -> Graphs | None:
        """An empty table, if the library has autograd graphs that can be read."""
        return None

    def circles(self, tensors: list[Any]) -> Iterable[Circle]:
        """Among tensors that no root reaches, those that the library's own objects keep in a circle."""
        return ()

    def forward(self, stack: Stack) -> Forward | None:
        """The outermost forward pass that is under way in these frames."""
        return None

    def with_hidden_memory(self, snapshot: Snapshot) -> Snapshot:
        """Add what the library keeps where no walk can follow, as estimated from the counters in `snapshot`."""
        return snapshot
