"""The working state of one scan. It refers to live objects, so it must not outlive the scan."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from jupyter_gpumem.model.holdings import ItemKind
from jupyter_gpumem.model.paths import Root, Step
from jupyter_gpumem.probes.scan.kinds import Form, Kind, Storage


class Role(IntEnum):
    """What a block of memory is for. Where it has several roles, the lowest counts."""

    PARAMETERS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    ACTIVATIONS = 3
    OTHER = 4


@dataclass(slots=True)
class ModelState:
    training: bool = False
    stateful: bool = False
    hooked: bool = False


@dataclass(slots=True, eq=False)
class Tally:
    """What has been found below one path."""

    root: Root
    steps: tuple[Step, ...]
    kind: str
    identity: int
    length: int | None = None
    is_model: bool = False
    is_optimizer: bool = False
    blocks: dict[int, int] = field(default_factory=dict)  # the bytes in view, by address
    loose_bytes: int = 0  # small Python objects, counted for the first path that reaches them
    arrays: int = 0
    tips: list[Any] = field(default_factory=list)  # the grad_fn of each tensor that has one
    scalar: bool = False
    view_kinds: frozenset[str] = frozenset()
    has_tape: bool = False
    stateful: bool = False
    item: ItemKind = "tensor"


@dataclass(slots=True)
class Ledger:
    tallies: list[Tally] = field(default_factory=list)
    # A block is a storage, an array's buffer or a large Python object. Its address names it, so that
    # a tensor and an array over the same memory count once.
    blocks: dict[int, tuple[int, str]] = field(default_factory=dict)  # size and device
    roles: dict[int, Role] = field(default_factory=dict)
    models: dict[int, list[ModelState]] = field(default_factory=dict)  # by the address of each weight
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of blocks whose role only their shape can tell
    layers_done: int | None = None  # of the step under way, where that has no graph to count them in
    optimized: set[int] = field(default_factory=set)
    model_names: set[str] = field(default_factory=set)
    optimizers: set[str] = field(default_factory=set)
    hooks: dict[str, int] = field(default_factory=dict)
    counted: set[int] = field(default_factory=set)  # ids of the objects in some tally's loose bytes
    tensors: set[int] = field(default_factory=set)  # ids of the tensors that some path reaches

    def add(self, address: int, size: int, device: str, role: Role) -> None:
        known = self.blocks.get(address)
        if known is None or known[0] < size:
            self.blocks[address] = (size, device)
        if role < self.roles.get(address, Role.OTHER):
            self.roles[address] = role

    def hold(self, tally: Tally, storage: Storage, role: Role, viewed: int | None = None, view: str = "tensor") -> None:
        """Enter a block that `tally` reaches. A `view` of it sees only `viewed` bytes."""
        address, size, device = storage
        viewed = size if viewed is None else viewed
        self.add(address, size, device, role)
        if 2 * viewed < size and view not in tally.view_kinds:
            tally.view_kinds |= {view}
        tally.blocks[address] = tally.blocks.get(address, 0) + viewed

    def open_tally(self, root: Root, steps: tuple[Step, ...], value: object, kind: Kind) -> Tally:
        length = kind.base.__len__(value) if kind.form in (Form.COLLECTION, Form.MAPPING) else None
        tally = Tally(root, steps, kind.name, id(value), length, kind.form is Form.MODEL, kind.form is Form.OPTIMIZER)
        self.tallies.append(tally)
        return tally
