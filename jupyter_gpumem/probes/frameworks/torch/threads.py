"""Reads gradients and saved tensors only while no other thread can be freeing them.

Backward frees saved tensors without the interpreter lock, and `p.grad = None` lets the lock go halfway. A read at
such a moment is a segfault. Checking the other threads first is not enough, since one can start backward right after
that. So each read is one chain of C calls, which no thread can come between, and its first link checks that every other
thread still stands where it was judged harmless.
"""

from __future__ import annotations

import dis
import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from itertools import compress, repeat
from operator import attrgetter, eq, not_, or_
from types import FrameType, SimpleNamespace
from typing import Any

from jupyter_gpumem.probes.user_code import is_ours

Steps = Callable[[Iterator[Any]], Iterator[Any]]  # must be lazy, and built of C functions alone

_PLACE = attrgetter("f_back", "f_code", "f_lasti")
_ANYWHERE = SimpleNamespace(f_back=None, f_code=None, f_lasti=None)  # stands for this thread
_GRADIENT_NAMES = {"grad", "_grad"}
_ENGINE_CALL = "run_backward"  # through which `backward()` and `grad()` enter C++
_ATTEMPTS = 8


class Busy(Exception):
    """Another thread is in a backward pass, or is dropping a gradient."""


class Gate:
    """For one scan, on one thread. Once it has met a busy thread it stays shut."""

    def __init__(self) -> None:
        self._own = {get_ident(): _ANYWHERE}
        self._unmoved: Iterator[bool] = repeat(False)
        self._is_shut = False

    def read(self, value: object, steps: Steps) -> list[Any]:
        """What `steps` make of `value`."""
        for _ in range(_ATTEMPTS):
            if self._is_shut:
                break
            passed: list[object] = []
            noted = map(not_, map(passed.append, compress((True,), self._unmoved)))  # one True if the check holds
            found = list(steps(compress((value,), noted)))
            if passed:
                return found
            self._judge()
        raise Busy

    def _judge(self) -> None:
        frames = map(or_, iter(sys._current_frames, None), repeat(self._own))
        places = map(list, map(map, repeat(_PLACE), map(dict.values, frames)))
        now = next(places)
        self._is_shut = any(_is_freeing(*place) for place in now)
        self._unmoved = map(eq, places, repeat(now))


def _is_freeing(caller: FrameType | None, code: Any, instruction: int) -> bool:
    """Its callers count too: a hook or a finalizer can be waiting in the middle of their work.

    torch calls no code of ours, so a frame that waits for ours stands between two of its own steps. That is where a
    scan during a cell stops the cell's thread, and very often just after backward has returned.
    """
    waits_for_us = False
    while code is not None:
        if not waits_for_us and _may_free(code, instruction):
            return True
        waits_for_us = is_ours(code.co_filename)
        caller, code, instruction = _PLACE(caller or _ANYWHERE)
    return False


def _may_free(code: Any, instruction: int) -> bool:
    if _ENGINE_CALL in code.co_names:
        return True
    if not _GRADIENT_NAMES.isdisjoint(code.co_names) and _sets_gradient(code, instruction):
        return True
    by_name = "setattr" in code.co_names or "delattr" in code.co_names
    return by_name and any(type(constant) is str and constant in _GRADIENT_NAMES for constant in code.co_consts)


def _sets_gradient(code: Any, instruction: int) -> bool:
    reached = [step for step in dis.get_instructions(code) if step.offset <= instruction]
    if not reached:
        return False
    running = reached[-1]
    return running.opname in ("STORE_ATTR", "DELETE_ATTR") and running.argval in _GRADIENT_NAMES
