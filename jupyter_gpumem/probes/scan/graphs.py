"""The autograd graphs of one scan, as a table. A framework's reader fills it in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

NODE_BYTES = 576  # the smallest kind of node, measured as RSS per node on a chain of additions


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
    def leave(self, is_whole: bool) -> None:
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
    def is_cast(self, at: int) -> bool:
        """Whether it only converts its input to another type or device."""

    @abstractmethod
    def is_addition(self, at: int) -> bool:
        """Whether it only adds up or lines up its inputs."""
