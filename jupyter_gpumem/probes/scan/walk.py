"""Follows references from one root to the tensors, arrays and large data below it.

No code of the user's runs: containers are read through their built-in base, instances through `__dict__` and slots,
and anything else through the garbage collector.
"""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import repeat
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from jupyter_gpumem.model.holdings import ItemKind
from jupyter_gpumem.model.paths import HOOK_TABLES, Root, Step
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.probes.frames import is_running, locals_of
from jupyter_gpumem.probes.frameworks.tensorflow import objects as tensorflow_objects
from jupyter_gpumem.probes.frameworks.tensorflow.objects import Piece
from jupyter_gpumem.probes.frameworks.torch.access import Torch
from jupyter_gpumem.probes.frameworks.torch.hooks import count_hooks
from jupyter_gpumem.probes.scan import plain_data
from jupyter_gpumem.probes.scan.kinds import Form, Kind, Kinds, class_variables, variables_of
from jupyter_gpumem.probes.scan.ledger import Ledger, ModelState, Role, Tally

_TURN = 1500  # objects that one root visits before the next has its turn
_FEW = 8  # a container this small is a record with named parts, and not a collection
_LONGEST_PATH = 10
_LARGE_ATOM_BYTES = 2**16
_TABLES = {id(OrderedDict), id(dict), id(set)}
_MAY_BE_TRIVIAL = _TABLES | {id(type(None)), id(bool), id(int), id(float)}
_OF_THE_MODEL = {"_parameters", "_buffers", "_modules"}
_ITEM_KINDS: dict[int, ItemKind] = {id(dict): "dict", id(tuple): "tuple", id(list): "list"}

Children = Iterable[tuple[Step | None, Any]]


class Split(Enum):
    """Which children of an object become holders of their own."""

    ALL = auto()  # the attributes of the user's objects: `meter.history`
    CONTAINERS = auto()  # the lists in a small dict: `history['loss']`
    LATER = auto()  # inside a library's object, none until the user's own objects come again
    NEVER = auto()  # the items of a collection


class Context(NamedTuple):
    tally: Tally
    steps: tuple[Step, ...] | None  # the path so far, while one could type it
    split: Split
    role: Role = Role.OTHER
    model: ModelState | None = None
    item: ItemKind | None = None  # what lies between the tally's object and a tensor found here


class Walk:
    def __init__(self, ledger: Ledger, kinds: Kinds, torch: Torch | None, thorough: bool) -> None:
        self._ledger, self._kinds = ledger, kinds
        self._torch: Any = torch
        self._sample_above = 2048 if thorough else 128
        self._sift_up_to = sys.maxsize if thorough else 20_000
        self._seen: set[int] = set()
        self._queue: deque[tuple[Children, Context]] = deque()

    def run(self, root: Root, value: object) -> Iterator[None]:
        """Breadth first, so each object is found by its shortest path. Yields whenever its turn is over."""
        kind = self._kinds.of(value)
        self._visit(value, kind, Context(self._tally(root, (), value, kind), (), Split.ALL))
        kind_of, seen, visited = self._kinds.of, self._seen, 0
        while self._queue:
            children, context = self._queue.popleft()
            try:
                for step, child in children:
                    kind = kind_of(child)
                    if kind.form is Form.ATOM:
                        self._atom(child, context.tally)
                    elif kind.form is not Form.SKIP and id(child) not in seen:
                        self._visit(child, kind, self._enter(context, step, child, kind))
                    visited += 1
                    if visited % _TURN == 0:
                        yield
            except RuntimeError:  # another thread changed the container
                continue

    def _tally(self, root: Root, steps: tuple[Step, ...], value: object, kind: Kind) -> Tally:
        length = kind.base.__len__(value) if kind.form in (Form.COLLECTION, Form.MAPPING) else None
        tally = Tally(root, steps, kind.name, id(value), length, kind.form is Form.MODEL, kind.form is Form.OPTIMIZER)
        self._ledger.tallies.append(tally)
        return tally

    def _enter(self, outer: Context, step: Step | None, child: object, kind: Kind) -> Context:
        if outer.steps is None or step is None or len(outer.steps) >= _LONGEST_PATH:
            item = outer.item if kind.form is Form.TENSOR else _deeper(outer.item, child)
            if outer.steps is None and item == outer.item:
                return outer
            return Context(outer.tally, None, Split.NEVER, outer.role, outer.model, item)
        steps = (*outer.steps, step)
        if kind.form is Form.MODEL:
            own_holder = outer.model is None
        elif outer.split is Split.CONTAINERS:
            own_holder = kind.is_users or type(child) in (list, deque, dict)
        else:
            own_holder = outer.split is Split.ALL
        if own_holder:
            return Context(self._tally(outer.tally.root, steps, child, kind), steps, Split.ALL, outer.role, outer.model)
        split = Split.ALL if kind.form is Form.MODEL or (kind.is_users and kind.form is Form.OBJECT) else Split.LATER
        item = outer.item if kind.form in (Form.TENSOR, Form.MODEL) else _deeper(outer.item, child)
        return Context(outer.tally, steps, split, outer.role, outer.model, item)

    def _visit(self, value: Any, kind: Kind, context: Context) -> None:
        form = kind.form
        if form is Form.TENSOR:
            self._tensor(value, kind, context)
        elif form is Form.ATOM:
            self._atom(value, context.tally)
        elif form is Form.ARRAY:
            self._array(value, context)
        elif form is Form.OPAQUE:
            self._block(context.tally, value.address, value.size, RAM, value.size, Role.OTHER)
        elif form is Form.STORAGE:
            for address, size, device in self._torch.describe_storage(value):
                self._block(context.tally, address, size, device, size, context.role)
        elif form is not Form.SKIP and not _is_namespace(value):
            self._seen.add(id(value))
            if kind.piece is not None:
                self._tensorflow(value, kind, context)
            elif form is Form.MODEL:
                self._model(value, kind, context)
            elif form is Form.OPTIMIZER:
                self._optimizer(value, kind, context)
            elif form in (Form.COLLECTION, Form.MAPPING):
                self._container(value, kind, context)
            elif form is Form.FUNCTION:
                self._unnamed([value.__closure__, value.__defaults__, value.__kwdefaults__], context)
                self._attributes(value.__dict__, context)
            elif type(value) is FrameType:
                if not is_running(value):  # or else its variables would be alive without the traceback too
                    self._unnamed(list(locals_of(value).values()), context)
            elif form is Form.CLASS:
                if self._kinds.is_users(value):
                    self._attributes(class_variables(value), context)
            else:
                self._object(value, kind, context)

    def _block(
        self, tally: Tally, address: int, size: int, device: str, viewed: int, role: Role, view: str = "tensor"
    ) -> None:
        self._ledger.add(address, size, device, role)
        if 2 * viewed < size and view not in tally.view_kinds:
            tally.view_kinds |= {view}
        tally.blocks[address] = tally.blocks.get(address, 0) + viewed

    def _loose(self, value: object, kind: Kind, tally: Tally) -> None:
        if id(value) not in self._ledger.counted:
            self._ledger.counted.add(id(value))
            tally.loose_bytes += plain_data.own_size(value, kind)

    def _atom(self, value: object, tally: Tally) -> None:
        size = sys.getsizeof(value)
        if size >= _LARGE_ATOM_BYTES:
            self._block(tally, id(value), size, RAM, size, Role.OTHER)
        elif size > 32:  # numbers and None are mostly shared
            tally.loose_bytes += size

    def _tensor(self, tensor: Any, kind: Kind, context: Context) -> None:
        torch, ledger, tally, role = self._torch, self._ledger, context.tally, context.role
        storages = torch.storages(tensor)
        node = torch.grad_fn(tensor)
        if issubclass(type(tensor), torch.parameter_type):
            role = Role.PARAMETERS
        elif node is not None:
            role = min(role, Role.ACTIVATIONS)
        ledger.tensors.add(id(tensor))
        tally.arrays += 1
        for address, size, device in storages:
            self._block(tally, address, size, device, torch.viewed_bytes(tensor), role)
            if role is Role.PARAMETERS and context.model is not None:
                ledger.models.setdefault(address, []).append(context.model)
        if node is not None:
            tally.tips.append(node)
            tally.scalar |= len(torch.shape(tensor)) == 0
            tally.item = context.item or "tensor"
        elif torch.requires_grad(tensor) and (gradient := torch.grad(tensor)) is not None:
            for address, size, device in torch.storages(gradient):
                self._block(tally, address, size, device, size, Role.GRADIENTS)
        if not storages and id(tensor) not in self._seen:  # a wrapper subclass keeps its real tensors as attributes
            self._seen.add(id(tensor))
            self._unnamed(list(variables_of(tensor, kind).values()), context._replace(role=role))

    def _array(self, array: Any, context: Context) -> None:
        ndarray = self._kinds.array_type
        owner, base = array, ndarray.base.__get__(array)
        while issubclass(type(base), ndarray):
            owner, base = base, ndarray.base.__get__(base)
        if self._kinds.of(base).name == "mmap":  # the file holds the data, and the system can drop its pages
            return
        viewed, size = ndarray.nbytes.__get__(array), ndarray.nbytes.__get__(owner)
        context.tally.arrays += 1
        if self._kinds.of(base).form is Form.TENSOR:
            for address, size, device in self._torch.storages(base):
                self._block(context.tally, address, size, device, viewed, context.role, "array")
        elif type(base) in (bytes, bytearray):
            self._block(context.tally, id(base), sys.getsizeof(base), RAM, viewed, context.role, "array")
        elif size:
            if ndarray.dtype.__get__(owner).kind == "O" and id(owner) not in self._seen:
                self._seen.add(id(owner))
                contents = self._objects_in(owner, context)
                viewed, size = viewed + contents * viewed // size, size + contents
            address = ndarray.__array_interface__.__get__(owner)["data"][0]
            self._block(context.tally, address, size, RAM, viewed, context.role, "array")

    def _objects_in(self, array: Any, context: Context) -> int:
        """The size of an object array's plain items. Items that are not plain are queued instead."""
        ndarray = self._kinds.array_type
        length = ndarray.size.__get__(array)
        picked = [ndarray.item(array, index) for index in range(0, length, max(1, length // 32))]
        size = plain_data.contents_size(picked, length, self._kinds)
        if size is None:
            self._unnamed((ndarray.item(array, index) for index in range(length)), context._replace(item=None))
        return size or 0

    def _container(self, container: Any, kind: Kind, context: Context) -> None:
        length, tally = kind.base.__len__(container), context.tally
        if kind.get_variables is not None:
            self._attributes(variables_of(container, kind), context._replace(split=Split.LATER))
        if length > self._sample_above:
            picked = plain_data.sample(container, kind)
            contents = plain_data.contents_size(picked, length, self._kinds)
            if contents is not None:
                size = contents + plain_data.own_size(container, kind)
                self._block(tally, id(container), size, RAM, size, Role.OTHER)
                if length <= self._sift_up_to:
                    self._unnamed(plain_data.odd_members(container, kind, picked, self._kinds), context)
                return
        self._loose(container, kind, tally)
        named = context.steps is not None and length <= _FEW
        if named and kind.form is Form.MAPPING:
            split = Split.CONTAINERS if context.split is Split.ALL else Split.LATER
            items = [(Step(False, key) if type(key) in (str, int) else None, it) for key, it in dict.items(container)]
            self._queue.append((items, context._replace(split=split)))
        elif named and context.split is Split.LATER and kind.base in (list, tuple):
            self._queue.append(([(Step(False, i), it) for i, it in enumerate(kind.base.__iter__(container))], context))
        elif length:
            self._unnamed(plain_data.members(container, kind), context)
        if kind.form is Form.MAPPING and length and type(next(dict.__iter__(container))) not in (str, int):
            self._unnamed(dict.keys(container), context)

    def _object(self, value: object, kind: Kind, context: Context) -> None:
        self._loose(value, kind, context.tally)
        variables = variables_of(value, kind)
        if not kind.is_users and type(value) is not SimpleNamespace and context.split is Split.ALL:
            context = context._replace(split=Split.LATER)
        self._attributes(variables, context)
        if not kind.is_users or not variables:
            # Generators, closures' cells, partials, caches and frames keep their references in C.
            self._unnamed([it for it in gc.get_referents(value) if it is not variables], context)

    def _model(self, module: object, kind: Kind, context: Context) -> None:
        variables, context = variables_of(module, kind), self._in_model(context)
        state = context.model
        assert state is not None
        training = variables.get("training") is True
        state.training |= training
        # A module has a dozen flags and empty tables, which are not worth a visit each.
        others = {
            name: it
            for name, it in variables.items()
            if (id(type(it)) not in _MAY_BE_TRIVIAL or (it and id(type(it)) in _TABLES)) and name not in _OF_THE_MODEL
        }
        for hooks in [it for it in map(others.get, HOOK_TABLES) if type(it) is OrderedDict] if others else ():
            state.hooked = True
            count_hooks(hooks, self._kinds, self._ledger.hooks)
        for parameter in table(variables, "_parameters").values():
            if (found := self._kinds.of(parameter)).form is Form.TENSOR:
                self._tensor(parameter, found, context)
        for name, buffer in table(variables, "_buffers").items():
            if (found := self._kinds.of(buffer)).form is not Form.TENSOR:
                continue
            if self._torch.grad_fn(buffer) is not None:
                others[name], state.stateful = buffer, True
            else:
                self._tensor(buffer, found, context)
                state.stateful |= training and self._torch.keeps_changing(buffer)
        if others:
            self._attributes(others, context)
        if submodules := table(variables, "_modules"):
            keyed = kind.name == "ModuleDict"
            steps = [Step(False, int(n)) if n.isdecimal() else Step(not keyed, n) for n in submodules]
            self._queue.append((list(zip(steps, submodules.values(), strict=True)), context))

    def _optimizer(self, optimizer: object, kind: Kind, context: Context) -> None:
        variables = variables_of(optimizer, kind)
        self._ledger.optimizers.add(kind.name)
        groups, state = variables.get("param_groups"), table(variables, "state")
        for group in groups if type(groups) is list else ():
            weights = group.get("params") if type(group) is dict else None
            for weight in weights if type(weights) is list else ():
                if (found := self._kinds.of(weight)).form is Form.TENSOR:
                    self._tensor(weight, found, context._replace(role=Role.PARAMETERS, model=None))
                    self._ledger.optimized.update(address for address, _, _ in self._torch.storages(weight))
        self._unnamed(list(state.values()), context._replace(role=Role.OPTIMIZER))
        self._unnamed([it for name, it in variables.items() if name not in ("param_groups", "state")], context)

    def _tensorflow(self, value: Any, kind: Kind, context: Context) -> None:
        if kind.piece is Piece.LAYER:
            context = self._in_model(context)
        found = tensorflow_objects.note(
            self._ledger, context.tally, kind.piece, value, variables_of(value, kind), context.role, context.model
        )
        if kind.piece is Piece.LAYER and kind.is_users:
            self._attributes(tensorflow_objects.public_parts(variables_of(value, kind)), context)
        self._unnamed(found.values, context._replace(role=found.role, model=found.model))

    def _in_model(self, context: Context) -> Context:
        if context.model is not None:
            return context
        name = context.steps[-1].key if context.steps else context.tally.root.name
        if context.steps is not None and type(name) is str:
            self._ledger.model_names.add(name)
        return context._replace(model=ModelState())

    def _attributes(self, variables: Any, context: Context) -> None:
        if context.steps is None:
            self._unnamed(list(variables.values()), context)
        elif variables:
            named = [(Step(True, name) if type(name) is str else None, it) for name, it in list(variables.items())]
            self._queue.append((named, context))

    def _unnamed(self, values: Iterable[Any], context: Context) -> None:
        if context.steps is not None:
            context = context._replace(steps=None, split=Split.NEVER)
        self._queue.append((zip(repeat(None), values), context))


def _is_namespace(value: object) -> bool:
    """A module's globals lead to the whole process. The user's own are roots already."""
    return type(value) is dict and ("__builtins__" in value or "__spec__" in value)


def _deeper(item: ItemKind | None, child: object) -> ItemKind:
    return "nested" if item else _ITEM_KINDS.get(id(type(child)), "object")


def table(variables: dict[Any, Any], name: str) -> dict[Any, Any]:
    found = variables.get(name)
    if type(found) is dict:
        return found
    return dict(dict.items(found)) if issubclass(type(found), dict) else {}  # type: ignore[arg-type]
