"""Saved tensors on torch 2.6 to 2.9, where the only way to read one is to unpack it.

Unpacking is harmless unless the slot has hooks: then it runs the user's code, and under checkpointing a whole
forward pass. These versions have no call that tells which, so two pointers are read from the C++ `SavedVariable`,
whose layout they share. Nothing is ever written, and a trial on slots of known state comes first. If that trial
fails, nothing is unpacked at all.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from jupyter_gpumem.probes.frameworks.torch.threads import Gate

UNREAD = object()  # stands for what a node keeps behind hooks

_DATA_OFFSET = 0  # of `data_` and `hooks_`, in torch/csrc/autograd/saved_variable.h
_HOOKS_OFFSET = 56
_VERSIONS = ("2.6.", "2.7.", "2.8.", "2.9.")


def _pointer(slot: Any, offset: int) -> int | None:
    # pybind11 keeps the address of the C++ object right behind the Python header.
    variable = ctypes.c_size_t.from_address(id(slot) + object.__basicsize__).value
    return ctypes.c_void_p.from_address(variable + offset).value


class OldSlots:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._tried = False
        self._no_tensor: int | None = None  # what `data_` points to in an empty slot, once the trial has passed
        self.empty_means_spent: set[type] = set()

    def saved(self, node: Any, names: Sequence[str], gate: Gate) -> tuple[list[Any], bool]:
        """What a node keeps in the `_raw_saved_*` slots `names`, and whether a backward has already freed it."""
        if not self._tried:
            self._tried = True
            # A new thread has none of the user's modes and hooks, and its nodes leave their numbering alone.
            trial = threading.Thread(target=self._try_layout, name="jupyter-gpumem trial")
            trial.start()
            trial.join()
        kept: list[Any] = []
        empty = []
        for name in names:
            try:
                (found,) = gate.read(node, partial(map, attrgetter(name)))
            except RuntimeError:  # a list of tensors raises once it is freed
                return [], True
            slots = [slot for slot in (found if type(found) is tuple else (found,)) if slot is not None]
            if slots and (self._no_tensor is None or any(_pointer(slot, _HOOKS_OFFSET) for slot in slots)):
                kept.append(UNREAD)
            elif any(_pointer(slot, _DATA_OFFSET) != self._no_tensor for slot in slots):
                # One that was changed in place raises. That is mostly a weight, which has a holder of its own.
                with suppress(RuntimeError):
                    kept += self._unpack(node, name, gate)
            elif slots:
                empty.append(name)
        return kept, not kept and self._is_spent(node, empty, gate)

    def _unpack(self, node: Any, name: str, gate: Gate) -> list[Any]:
        with self._torch._C._DisableTorchDispatch():  # a subclass would be asked for a detached copy
            get = attrgetter(name.removeprefix("_raw").replace("_saved_tensors", "saved_tensors"))
            (found,) = gate.read(node, partial(map, get))
        return [tensor for tensor in (found if type(found) is tuple else (found,)) if tensor is not None]

    def _is_spent(self, node: Any, empty: list[str], gate: Gate) -> bool:
        # An empty slot is either freed or was never needed. Only a freed one raises, and that is slow, so ask once.
        if empty and type(node) not in self.empty_means_spent:
            try:
                for name in empty:
                    self._unpack(node, name, gate)
            except RuntimeError:
                self.empty_means_spent.add(type(node))
        return bool(empty) and type(node) in self.empty_means_spent

    def _try_layout(self) -> None:
        torch = self._torch
        if not torch.__version__.startswith(_VERSIONS) or ctypes.sizeof(ctypes.c_void_p) != 8:
            return
        with suppress(Exception):
            leaf, constant = torch.ones(1, device="cpu", requires_grad=True), torch.ones(1, device="cpu")
            product, plain, hooked = leaf * constant, leaf.exp(), leaf.exp()
            hooked.grad_fn._raw_saved_result.register_hooks(lambda tensor: 0, lambda packed: constant)
            slots = [product.grad_fn._raw_saved_other, product.grad_fn._raw_saved_self]
            slots += [plain.grad_fn._raw_saved_result, hooked.grad_fn._raw_saved_result]
            given, unneeded, result, packed = (_pointer(slot, _DATA_OFFSET) for slot in slots)
            has_hooks = [bool(_pointer(slot, _HOOKS_OFFSET)) for slot in slots]
            if given == constant._cdata and result != unneeded == packed and has_hooks == [False, False, False, True]:
                self._no_tensor = unneeded
