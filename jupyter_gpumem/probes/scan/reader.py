"""What a scan asks of a library. `probes/frameworks/` has the answers, and a reader gives only those that it has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from jupyter_gpumem.model.evidence import CycleWay, Snapshot
from jupyter_gpumem.model.facts.contents import Narrowing
from jupyter_gpumem.model.facts.jobs import Call, Facts
from jupyter_gpumem.model.facts.values import Array, Described, Lengths, Model
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import Root, Step
from jupyter_gpumem.probes.contents import Deadline
from jupyter_gpumem.probes.frames import Stack
from jupyter_gpumem.probes.scan.graphs import Graphs
from jupyter_gpumem.probes.scan.kinds import Kinds, LibraryType
from jupyter_gpumem.probes.scan.ledger import Ledger


class OnSteps(Protocol):
    def __call__(self, count: int, *, is_now: bool) -> None:
        """`is_now` says that these optimizer steps are being taken at this moment."""


class Circle(NamedTuple):
    """A `Cycle` that is yet to be sized."""

    way: CycleWay
    kind: str
    attribute: str | None
    number: int
    objects: list[Any]  # which lead to its memory


class Describer(Protocol):
    """How one library's reader asks about the objects of another."""

    kinds: Kinds
    with_layers: bool  # whether a model's description says how it is put together, which takes longer

    def describe(self, value: object) -> Described | None: ...

    def get(self, value: object, *names: str) -> Any:
        """Follows stored attributes and keys, and runs no property. None where one is missing."""

    def is_a(self, value: object, package: str, name: str) -> bool:
        """Whether its class is, or extends, the one of that name in that package."""

    def model(self, value: object) -> Model | None: ...

    def arrays(self, value: object) -> tuple[Array, ...]:
        """Those in a batch or among a call's arguments, the main one first."""

    def length(self, dataset: object) -> int | None: ...

    def lengths(self, dataset: object) -> Lengths | None: ...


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

    def outermost_call(self, stack: Stack, describer: Describer) -> Call | None:
        """The outermost call in these frames of a model that has weights."""
        return None

    def typed_steps(self, holding: Holding, root_kind: str) -> tuple[Step, ...]:
        """The path as a user would type it, past the insides of this library's wrappers."""
        return holding.steps

    def describe(self, value: object, describer: Describer) -> Described | None:
        """None for a value that is not this library's."""
        return None

    def objects_in(self, data: Any) -> list[Any]:
        """The Python objects in one of its arrays, where the garbage collector does not see them."""
        return []

    def narrowings(self, value: Any, describer: Describer, deadline: Deadline) -> list[Narrowing] | None:
        """The narrower types that fit all its data, which is read in small pieces. None if it is not this library's."""
        return None

    def are_equal(self, one: Any, other: Any, describer: Describer, deadline: Deadline) -> bool:
        """Whether both are this library's, and have the same type, shape and values."""
        return False

    def amend(self, model: Model, value: object, describer: Describer) -> Model:
        """Add what this library knows of a model that another has described."""
        return model

    def read_failure(self, facts: Facts, stack: Stack, describer: Describer) -> Facts:
        """Add what this library was doing in the frames of an out-of-memory error."""
        return facts

    def counting_steps(self, variables: Mapping[str, object], on_steps: OnSteps) -> AbstractContextManager[None]:
        """Entered for the length of a second try. By its end it has told of the optimizer steps that were taken."""
        return nullcontext()

    def with_hidden_memory(self, snapshot: Snapshot) -> Snapshot:
        """Add what the library keeps where no walk can follow, as estimated from the counters in `snapshot`."""
        return snapshot


def kinds_for(readers: Sequence[Reader], *, enters_logging: bool = False) -> Kinds:
    """A table of kinds that knows the types of these readers' libraries."""
    library_types = (library_type for reader in readers for library_type in reader.types())
    return Kinds(library_types, enters_logging=enters_logging)


def graphs_for(readers: Sequence[Reader], ledger: Ledger, kinds: Kinds) -> Graphs | None:
    """An empty table from the first reader whose library has autograd graphs."""
    for reader in readers:
        if graphs := reader.graphs(ledger, kinds):
            return graphs
    return None
