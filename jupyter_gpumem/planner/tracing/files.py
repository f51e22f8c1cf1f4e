"""Keeps a traced step from replacing files. Its weights are stand-ins, and it is called several times."""

from __future__ import annotations

import io
import os
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from jupyter_gpumem.planner.tracing.errors import TraceError
from jupyter_gpumem.probes.user_code import module_variables

Target = Callable[..., Any]  # from a call's arguments, the file that it would destroy

_ALIASES = ("open", "io_open", "_builtin_open", "bltn_open", "replace", "rename", "remove", "unlink", "rmtree")


def _opened(file: Any = None, mode: Any = "r", *arguments: Any, **keywords: Any) -> Any:
    return file if "w" in mode or ("r" in mode and "+" in mode) else None


def _moved(src: Any = None, dst: Any = None, **keywords: Any) -> Any:
    return dst if os.path.exists(dst) else src


def _removed(path: Any = None, *arguments: Any, **keywords: Any) -> Any:
    return path


_TARGETS: dict[Any, Target] = {io.open: _opened, os.replace: _moved, os.rename: _moved}
_TARGETS |= dict.fromkeys((os.remove, os.unlink, shutil.rmtree), _removed)


class FileGuard:
    """For one plan. A file that its own calls of the step made is not the user's."""

    def __init__(self) -> None:
        self._made: set[str] = set()
        by_id = {id(function): function for function in _TARGETS}
        # Many modules have these functions under a name of their own, IPython's `open` among them.
        tables = [
            module_variables(module) for name, module in list(sys.modules.items()) if name not in (os.name, "_io")
        ]
        self._aliases = [(table, name) for table in tables for name in _ALIASES if id(table.get(name)) in by_id]

    def enter(self, exits: ExitStack) -> None:
        for table, name in self._aliases:
            self._replace(exits, table, name, _TARGETS[table[name]], only_existing=True)
        # These write from C++ and Rust. Even a new file of theirs would pass for a checkpoint.
        self._replace(exits, vars(torch.serialization), "_open_zipfile_writer", _removed, only_existing=False)
        if "serialize_file" in (table := module_variables(sys.modules.get("safetensors.torch"))):
            self._replace(exits, table, "serialize_file", lambda data, filename, **_: filename, only_existing=False)

    def _replace(
        self, exits: ExitStack, table: dict[str, Any], name: str, target: Target, *, only_existing: bool
    ) -> None:
        original, thread, is_active = table[name], threading.get_ident(), True

        def guarded(*arguments: Any, **keywords: Any) -> Any:
            path = target(*arguments, **keywords) if threading.get_ident() == thread and is_active else None
            if isinstance(path, (str, bytes, os.PathLike)):
                self._check(os.path.abspath(os.fsdecode(path)), only_existing=only_existing)
            return original(*arguments, **keywords)

        def restore() -> None:
            nonlocal is_active
            table[name], is_active = original, False  # a module that was imported meanwhile may keep `guarded`

        exits.callback(restore)
        table[name] = guarded

    def _check(self, path: str, *, only_existing: bool) -> None:
        has_content = os.path.isdir(path) or (os.path.isfile(path) and os.path.getsize(path) > 0)
        if not only_existing or (has_content and path not in self._made):
            raise TraceError(
                f"The step writes or removes `{os.path.basename(path)}`, which has been left as it was. The step is"
                " called several times, on stand-ins for the weights, so take the saving out of it."
            )
        self._made.add(path)
