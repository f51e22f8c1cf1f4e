"""Which module a tensor belongs to, with repeated layers folded into one."""

from __future__ import annotations

import sys
from collections import Counter
from types import FrameType

import torch

from jupyter_gpumem.planner.tracing.timeline import OUTSIDE, ModulePlace

_CALL = torch.nn.Module._call_impl.__code__
_LISTS = (torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ModuleDict)


class Places:
    """Of a repeated layer, each direct part is one place. Elsewhere each module is."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._root = f"{type(model).__name__} itself"
        self._names: dict[int, tuple[str, str]] = {}  # and paths, by the id of a module, a weight or a buffer
        self._repeats: Counter[str] = Counter()
        self._enter(model, "", "", is_repeated=False, is_whole=False)
        self._places = {key: ModulePlace(name, self._repeats[name], path) for key, (name, path) in self._names.items()}

    def of(self, tensor: torch.Tensor) -> ModulePlace:
        return self._places.get(id(tensor), OUTSIDE)

    def running(self) -> ModulePlace:
        """The innermost module that is being called. Hooks would take some layers off their fast paths."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if frame.f_code is _CALL and (place := self._places.get(id(frame.f_locals["self"]))):
                return place
            frame = frame.f_back
        return OUTSIDE

    def _enter(
        self, module: torch.nn.Module, folded_path: str, path: str, *, is_repeated: bool, is_whole: bool
    ) -> None:
        if id(module) in self._names:
            return
        name = folded_path or self._root
        self._repeats[name] += 1
        for part in module.modules() if is_whole else [module]:
            for member in (part, *part.parameters(recurse=False), *part.buffers(recurse=False)):
                self._names.setdefault(id(member), (name, path))
        children = [] if is_whole else list(module.named_children())
        alike = Counter(_kind(child) for key, child in children if key.isdecimal())
        for key, child in children:
            is_folded = key.isdecimal() and alike[_kind(child)] > 1
            childs_path = f"{path}.{key}".lstrip(".")
            if is_folded:
                key = "*" if len(alike) == 1 else f"* ({type(child).__name__})"
            is_part = is_repeated and not is_folded and not isinstance(child, _LISTS)
            childs_folded_path = f"{folded_path}.{key}".lstrip(".")
            self._enter(child, childs_folded_path, childs_path, is_repeated=is_repeated or is_folded, is_whole=is_part)


def _kind(module: torch.nn.Module) -> object:
    """Blocks of one class are alike. Lone layers must also be of one size, or a giant would hide among them."""
    return type(module), tuple(parameter.shape for parameter in module.parameters(recurse=False))
