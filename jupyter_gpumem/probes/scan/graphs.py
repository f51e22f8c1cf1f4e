"""The autograd graphs of one scan, as a table. A framework's reader fills it in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

# Measured as RSS per node on chains of one operation, after backward. Slots past the second add little.
NODE_BYTES = 576
SLOT_BYTES = 192
MOST_SLOTS = 2


class Leaf(NamedTuple):
    address: int | None
    is_weight: bool


class Graphs(ABC):
    """One table of nodes for all holders, so that a node that several reach is read once."""

    def __init__(self) -> None:
        self._index: dict[int, int] = {}
        self.nodes: list[Any] = []  # keeps each node's Python wrapper, and so its id, alive
        self.inputs: list[list[int]] = []
        self.saved: dict[int, list[int]] = {}  # addresses, by node
        self.weights: dict[int, list[int]] = {}  # the same for parameters and their gradients
        self.saver: dict[int, tuple[int, tuple[int, ...]]] = {}  # the first node and shape, by address
        self.leaves: dict[int, Leaf] = {}
        self.spent: set[int] = set()
        self.unread: dict[int, list[tuple[int, str]]] = {}  # the outputs of nodes whose saved tensors are out of sight

    def index(self, node: Any) -> int | None:
        return self._index.get(id(node))

    def bytes_by(self, labels: list[int]) -> Counter[int]:
        """The size of the nodes themselves, without what they save. `labels` has one for each node."""
        examples = dict(zip(map(type, self.nodes), count()))
        sizes = {kind: NODE_BYTES + SLOT_BYTES * min(self.slots(at), MOST_SLOTS) for kind, at in examples.items()}
        totals = Counter[int]()
        for (label, kind), number in Counter(zip(labels, map(type, self.nodes), strict=False)).items():
            totals[label] += number * sizes[kind]
        return totals

    def order(self) -> list[int]:
        """Every node before those that it was computed from."""
        waiting = [0] * len(self.nodes)
        for edges in self.inputs:
            for earlier in edges:
                waiting[earlier] += 1
        order = [at for at, count in enumerate(waiting) if not count]
        for at in order:
            for earlier in self.inputs[at]:
                waiting[earlier] -= 1
                if not waiting[earlier]:
                    order.append(earlier)
        return order

    @abstractmethod
    def run(self, tips: list[Any]) -> Iterator[None]:
        """Enter all nodes behind `tips`. Yields at once, and then whenever its turn is over."""

    @abstractmethod
    def leave(self, *, is_whole: bool) -> None:
        """Called when the walk ends or is cut short, so that the graphs can still be freed."""

    @abstractmethod
    def has_node_of(self, tensor: Any) -> bool:
        """Whether the node that computed `tensor` is in the table."""

    @abstractmethod
    def operation(self, at: int) -> str:
        """The node's name, for people."""

    @abstractmethod
    def age(self, at: int) -> int:
        """A number that is higher for each node that was made later."""

    @abstractmethod
    def is_layer(self, at: int) -> bool:
        """Whether it is a matrix product or a convolution."""

    @abstractmethod
    def is_copy(self, at: int) -> bool:
        """Whether it only copies its input, maybe to another type or device."""

    @abstractmethod
    def is_step(self, at: int) -> bool:
        """Whether it adds or subtracts, as an update of a weight does."""

    @abstractmethod
    def is_addition(self, at: int) -> bool:
        """Whether it only adds up or lines up its inputs."""

    @abstractmethod
    def slots(self, at: int) -> int:
        """For how many saved tensors it has room."""
