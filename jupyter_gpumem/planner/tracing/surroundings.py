"""The user's objects that a step can reach, which end as they began: a meter, a list of losses, a cache."""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from operator import is_
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch

from jupyter_gpumem.planner.tracing.errors import TraceError
from jupyter_gpumem.probes.scan.kinds import Form, Kinds, class_variables, variables_of
from jupyter_gpumem.probes.user_code import is_user_file, module_variables

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 1000  # that are entered in one container
_MOST_COPIED = 100_000  # of a longer list, only what was appended is taken back
_MOST_SEARCHED = 500_000


class Surroundings:
    """Breadth first from the step: the variables that it names, those that the user's functions name, and so on."""

    def __init__(self, step: Callable[..., Any], exits: ExitStack) -> None:
        self.models: list[object] = []
        self.arrays: list[tuple[int, int]] = []  # the address range of each NumPy array that was there before
        self._exits, self._kinds = exits, Kinds()
        pending, seen = deque([step]), {id(step)}
        while pending:
            for inner in self._enter(pending.popleft(), is_step=len(seen) == 1):
                if id(inner) not in seen and len(seen) < _MOST_OBJECTS and self._kinds.of(inner).form is not Form.ATOM:
                    seen.add(id(inner))
                    pending.append(inner)

    def _enter(self, value: Any, is_step: bool) -> list[Any]:
        cls, kind, numpy = type(value), self._kinds.of(value), sys.modules.get("numpy")
        if issubclass(cls, torch.Tensor):
            if not value.requires_grad:  # `total += loss` would give it a fake graph
                self._exits.callback(_detach, value)
        elif numpy and issubclass(cls, numpy.ndarray):
            self.arrays.append((start := value.__array_interface__["data"][0], start + value.nbytes))
        elif issubclass(cls, (torch.nn.Module, torch.amp.GradScaler)):
            self.models.append(value)
            return [cls]
        elif cls is FunctionType:
            is_users = is_step or value.__module__ == "__main__" or is_user_file(value.__code__.co_filename)
            return self._function(value) if is_users else [vars(value).get("__wrapped__")]
        elif cls in (MethodType, partial):
            return gc.get_referents(value)
        elif kind.form is Form.CLASS:
            return list(class_variables(value).values()) if self._kinds.is_users(value) else []
        elif kind.form in (Form.COLLECTION, Form.MAPPING):
            return self._container(value, kind.base)
        elif kind.form is Form.OBJECT and not issubclass(cls, torch.optim.Optimizer):
            variables = variables_of(value, kind)
            if kind.is_users or cls.__name__ == "SimpleNamespace":
                return [cls, *self._container(variables, dict)]
            # A library's object is not put back, but a data set or a loader leads to the user's arrays.
            return [it for it in variables.values() if type(it).__module__.startswith(("numpy", "torch.utils.data"))]
        return []

    def _function(self, function: FunctionType) -> list[Any]:
        codes = [function.__code__]
        for code in codes:
            codes += [it for it in code.co_consts if type(it) is CodeType]
        scope = function.__globals__
        named = {name: scope[name] for code in codes for name in code.co_names if name in scope}
        self._exits.callback(scope.update, named)
        values = [*named.values(), function.__defaults__, function.__kwdefaults__, vars(function).get("__wrapped__")]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                values.append(cell.cell_contents)
                self._exits.callback(setattr, cell, "cell_contents", cell.cell_contents)
        return values

    def _container(self, container: Any, base: Any) -> list[Any]:
        if (length := base.__len__(container)) > _MOST_COPIED:
            if base is list:
                self._exits.callback(list.__delitem__, container, slice(length, None))
            return []
        items = list(dict.values(container) if base is dict else base.__iter__(container))
        if base is dict:
            self._exits.callback(_restore_dict, container, list(dict.keys(container)), items)
        elif base in (list, deque, set):
            self._exits.callback(_restore_items, container, base, items)
        return items[:_MOST_ITEMS]


def _detach(tensor: torch.Tensor) -> None:
    if tensor.grad_fn is not None and tensor._base is None:
        tensor.detach_()


def _is_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _restore_dict(mapping: Any, keys: list[Any], values: list[Any]) -> None:
    if not (_is_same(list(dict.keys(mapping)), keys) and _is_same(list(dict.values(mapping)), values)):
        base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict  # which keeps its order apart
        base.clear(mapping)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(mapping, key, value)


def _restore_items(container: Any, base: Any, items: list[Any]) -> None:
    if not _is_same(list(base.__iter__(container)), items):
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)


def refuse_leftovers(step: Callable[..., Any], is_left: Callable[[object], bool]) -> None:
    """Raises TraceError with the variables that still lead to a fake tensor."""
    scopes = (getattr(step, "__globals__", {}), module_variables(sys.modules.get("__main__")))
    variables = {name: it for scope in scopes for name, it in list(scope.items()) if not name.startswith("_")}
    if names := [f"`{name}`" for name in _holders(variables, is_left)]:
        raise TraceError(
            f"The step left a fake tensor, which has no values, in {', '.join(names)}, and it could not be taken back."
            " Make that variable again, and let the step keep nothing."
        )


def _holders(variables: dict[str, Any], is_left: Callable[[object], bool]) -> Iterator[str]:
    kinds, seen = Kinds(), {id(it) for it in variables.values()}
    pending = deque(variables.items())
    found: set[str] = set()
    while pending:
        name, value = pending.popleft()
        form = kinds.of(value).form
        if is_left(value) and name not in found:
            found.add(name)
            yield name
        elif form not in (Form.SKIP, Form.ATOM) and len(seen) < _MOST_SEARCHED and not _is_scope(value, kinds):
            fresh = [it for it in gc.get_referents(value) if id(it) not in seen]
            seen.update(map(id, fresh))
            pending += [(name, it) for it in fresh]


def _is_scope(value: Any, kinds: Kinds) -> bool:
    """It would lead to the whole process."""
    is_library_class = kinds.of(value).form is Form.CLASS and not kinds.is_users(value)
    return is_library_class or type(value) is FrameType or (type(value) is dict and "__name__" in value)
