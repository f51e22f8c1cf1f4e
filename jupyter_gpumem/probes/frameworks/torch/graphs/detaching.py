"""Cuts the tensors in a variable from their graphs. Only `%gpumem detach` does this, when the user asks for it."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from types import CellType
from typing import Any

from jupyter_gpumem.probes.frameworks.torch.access import Torch
from jupyter_gpumem.probes.scan.kinds import Form, Kinds, LibraryType, variables_of


class Detaching:
    def __init__(self, torch: Torch) -> None:
        self._torch, self._kinds = torch, Kinds([LibraryType(torch.tensor_type, Form.TENSOR)])
        self._done: dict[int, tuple[Any, Any]] = {}  # each object, which keeps its id taken, and what replaces it
        self._pending: list[Any] = []
        self.count = 0

    def run(self, value: Any) -> Any:
        """Gives the value itself, or what must take its place: a view or a tuple cannot be changed."""
        result = self._replacement(value)
        while self._pending:
            self._enter(self._pending.pop())
        return result

    def _replacement(self, value: Any) -> Any:
        kind = self._kinds.of(value)
        if kind.form in (Form.ATOM, Form.SKIP):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = (value, value)
            if kind.form is Form.TENSOR:
                self._done[id(value)] = (value, self._detached(value))
            elif kind.base is tuple:
                items = [*map(self._replacement, tuple.__iter__(value))]
                if any(new is not old for new, old in zip(items, tuple.__iter__(value), strict=True)):
                    rebuild = getattr(type(value), "_make", type(value))
                    self._done[id(value)] = (value, rebuild(items))
            elif kind.form is not Form.CLASS or self._kinds.is_users(value):
                self._pending.append(value)
        return self._done[id(value)][1]

    def _detached(self, tensor: Any) -> Any:
        if self._torch.grad_fn(tensor) is None:
            return tensor
        self.count += 1
        return tensor.detach_() if self._torch.view_base(tensor) is None else tensor.detach()

    def _enter(self, value: Any) -> None:
        kind = self._kinds.of(value)
        if kind.base in (list, deque, dict):
            items = list(dict.items(value) if kind.base is dict else enumerate(kind.base.__iter__(value)))
            for key, old in items:
                if (new := self._replacement(old)) is not old:
                    kind.base.__setitem__(value, key, new)
        if kind.form is Form.FUNCTION:
            self._pending += [*(value.__closure__ or ()), *(value.__defaults__ or ())]
        elif type(value) is CellType:
            with suppress(ValueError):  # it is empty
                value.cell_contents = self._replacement(value.cell_contents)
        elif kind.form is Form.CLASS:
            self._set(value, dict(vars(value)), type.__setattr__)
        elif kind.form is not Form.TENSOR:
            self._set(value, variables_of(value, kind), object.__setattr__)

    def _set(self, owner: Any, variables: dict[Any, Any], set_attribute: Any) -> None:
        for name, old in list(variables.items()):
            if (new := self._replacement(old)) is not old:
                set_attribute(owner, name, new)
