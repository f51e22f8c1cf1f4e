"""The working state of one scan. It refers to live objects, so it must not outlive the scan."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any

from jupyter_gpumem.model.evidence import Layers
from jupyter_gpumem.model.holdings import ItemKind, Pile
from jupyter_gpumem.model.paths import Root, Step
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.probes.scan import estimators
from jupyter_gpumem.probes.scan.kinds import Form, Kind, Storage
from jupyter_gpumem.probes.scan_thread import is_interruption

_CACHED_FUNCTION = type(cache(len))


class Role(IntEnum):
    """What a block of memory is for. Where it has several roles, the lowest counts."""

    PARAMETERS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    ACTIVATIONS = 3
    OTHER = 4


@dataclass(slots=True, eq=False)
class ModelState:
    """An outermost model, as one path reaches it."""

    model: object
    kind: str
    tally: Tally
    _: KW_ONLY
    steps: tuple[Step, ...] | None
    training: bool = False
    stateful: bool = False
    hooked: bool = False

    @property
    def root(self) -> Root:
        return self.tally.root


@dataclass(slots=True, eq=False)
class Estimator:
    """An outermost estimator, or dict of weights, that IPython keeps."""

    value: object
    kind: str
    steps: tuple[Step, ...] | None
    _: KW_ONLY
    is_dict: bool
    tallies: list[Tally]  # together they have all that lies inside it, and nothing else
    members: dict[int, bool | None] = field(default_factory=dict)  # by id, whether each estimator in it is fitted


@dataclass(slots=True, eq=False)
class Tally:
    """What has been found below one path."""

    root: Root
    steps: tuple[Step, ...]
    kind: str
    _: KW_ONLY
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
    has_written_view: bool = False
    has_model: bool = False
    has_optimizer: bool = False
    weight_writes: int = 0
    gradient_mark: int = 0
    capacity: int | None = None
    is_error: bool = False
    errors: Tally | None = None  # for the frames of the exceptions that are stored here
    is_fitted: bool = False
    has_native_memory: bool = False
    estimator: Estimator | None = None  # the one that this path is part of
    pile: Pile | None = None


@dataclass(slots=True, kw_only=True)
class Ledger:
    tallies: list[Tally] = field(default_factory=list)
    # A block is a storage, an array's buffer or a large Python object. Its address names it.
    blocks: dict[int, tuple[int, str]] = field(default_factory=dict)  # size and device
    buffers: set[int] = field(default_factory=set)  # the blocks that are one range of addresses in RAM
    mapped: set[int] = field(default_factory=set)  # those among them that are known to map a file
    starts: list[int] = field(default_factory=list)  # of the buffers in order, once `settle` has merged them
    ends: list[int] = field(default_factory=list)
    untouched: dict[int, int] = field(default_factory=dict)  # the bytes of a buffer that were never written
    roles: dict[int, Role] = field(default_factory=dict)
    models: dict[int, list[ModelState]] = field(default_factory=dict)  # by the address of each weight
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of blocks whose role only their shape can tell
    layers_done: int | None = None  # of the step under way, where that has no graph to count them in
    met_models: list[ModelState] = field(default_factory=list)
    pinned_estimators: list[Estimator] = field(default_factory=list)
    own_estimators: set[int] = field(default_factory=set)  # ids of those that the user's variables reach
    estimator_kinds: dict[int, bool] = field(default_factory=dict)  # by the id of a class, whether it is one
    optimized: set[int] = field(default_factory=set)
    model_names: set[str] = field(default_factory=set)
    optimizers: set[str] = field(default_factory=set)
    hooks: dict[str, int] = field(default_factory=dict)
    layers: Layers = field(default_factory=Layers)
    counted: set[int] = field(default_factory=set)  # ids of the objects in some tally's loose bytes
    tensors: set[int] = field(default_factory=set)  # ids of the tensors that some path reaches
    unreadable: set[str] = field(default_factory=set)  # the type names of objects that raised an error when read
    has_unread_gradients: bool = False

    def block_at(self, address: int) -> int | None:
        """The settled buffer in which an address lies."""
        at = bisect_right(self.starts, address) - 1
        return self.starts[at] if at >= 0 and address < self.ends[at] else None

    def add(self, address: int, size: int, device: str, role: Role) -> int:
        """Gives the address under which the block is known."""
        if self.starts and device == RAM and (start := self.block_at(address)) is not None:
            address = start
        elif (known := self.blocks.get(address)) is None or known[0] < size:
            self.blocks[address] = (size, device)
        if role < self.roles.get(address, Role.OTHER):
            self.roles[address] = role
        return address

    def hold(self, tally: Tally, storage: Storage, role: Role, viewed: int | None = None, view: str = "tensor") -> None:
        """Enter a buffer that `tally` reaches. A `view` of it sees only `viewed` bytes."""
        address, size, device = storage
        viewed = size if viewed is None else viewed
        address = self.add(address, size, device, role)
        if device == RAM:
            self.buffers.add(address)
        if 2 * viewed < size and view not in tally.view_kinds:
            tally.view_kinds |= {view}
        tally.blocks[address] = tally.blocks.get(address, 0) + viewed

    def hold_scattered(
        self, tally: Tally, identity: int, size: int, device: str = RAM, role: Role = Role.OTHER
    ) -> None:
        """Enter memory whose addresses are not known. Holders that give the same `identity` share it."""
        key = -abs(identity)  # which is no address
        self.add(key, size, device, role)
        tally.blocks[key] = size

    def note_unreadable(self, kind: str, error: Exception) -> None:
        """One object that cannot be read costs only its own size."""
        if isinstance(error, MemoryError) or is_interruption(error):
            raise error
        self.unreadable.add(kind)

    def open_tally(self, root: Root, steps: tuple[Step, ...], value: object, kind: Kind) -> Tally:
        length = kind.base.__len__(value) if kind.form in (Form.COLLECTION, Form.MAPPING) else None
        is_model, is_optimizer = kind.form is Form.MODEL, kind.form is Form.OPTIMIZER
        tally = Tally(
            root, steps, kind.name, identity=id(value), length=length, is_model=is_model, is_optimizer=is_optimizer
        )
        if kind.base is deque:
            tally.capacity = deque.maxlen.__get__(value)
        elif type(value) is _CACHED_FUNCTION:
            tally.capacity = _CACHED_FUNCTION.cache_info(value).maxsize
        self.tallies.append(tally)
        if not steps and self.is_estimator(value, kind, may_be_dict=True):
            self.note_estimator(value, kind, tally, steps)
        return tally

    def is_estimator(self, value: object, kind: Kind, *, may_be_dict: bool) -> bool:
        """Whether it is a model that no reader knows."""
        if kind.form is Form.MAPPING:
            return may_be_dict and estimators.holds_weights(value, kind)
        if kind.form is not Form.OBJECT:
            return False
        if (known := self.estimator_kinds.get(id(type(value)))) is None:
            known = self.estimator_kinds[id(type(value))] = estimators.is_estimator_class(type(value))
        return known

    def note_estimator(self, value: object, kind: Kind, tally: Tally, steps: tuple[Step, ...] | None) -> None:
        """If only IPython keeps it, `tally` is its own, or that of the estimator around it."""
        tally.has_model = True
        is_dict = kind.form is Form.MAPPING
        if not tally.root.is_pin:
            self.own_estimators.add(id(value))
        elif tally.estimator is None:
            tally.estimator = Estimator(value, kind.name, steps, is_dict=is_dict, tallies=[tally])
            self.pinned_estimators.append(tally.estimator)
        if is_dict:
            return
        is_fitted = estimators.is_fitted(value, kind)
        tally.is_fitted |= bool(is_fitted)
        tally.has_native_memory |= estimators.has_native_memory(value, kind)
        if tally.estimator is not None:
            tally.estimator.members[id(value)] = is_fitted

    def errors_of(self, tally: Tally) -> Tally:
        """The tally for the frames of stored errors. They count apart, since the errors' text could replace them."""
        if tally.is_error or tally.root.is_pin:
            return tally
        if tally.errors is None:
            tally.errors = Tally(tally.root, tally.steps, tally.kind, identity=tally.identity, is_error=True)
            self.tallies.append(tally.errors)
        return tally.errors
