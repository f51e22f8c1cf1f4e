"""Reads running and failed frames without leaving a trace in them."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Sequence
from types import CodeType, FrameType, TracebackType
from typing import Any

Stack = Sequence[tuple[FrameType, int]]  # each frame with its line, outermost first

_READS_OWN_LOCALS = {"locals", "vars"}
_SNAPSHOT_REFERENCES = 3  # the frame, our variable and getrefcount's argument


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a function frame's variables. Other frames give none: theirs is a namespace."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    # Before 3.13, f_locals refills a dict that stays on the frame. That dict would keep the values alive,
    # and it is the very one that locals() hands to the user.
    if _reads_own_locals(code):
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if sys.getrefcount(snapshot) <= _SNAPSHOT_REFERENCES and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def _reads_own_locals(code: CodeType) -> bool:
    """Neither `vars(thing)` counts, nor the `locals()` that pytest writes into each assert and does not keep."""
    if _READS_OWN_LOCALS.isdisjoint(code.co_names):
        return False
    steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    return any(
        one.argval in _READS_OWN_LOCALS
        for before, one, after in zip([steps[0], *steps], steps, steps[1:], strict=False)
        if one.opcode in dis.hasname and before.argval != "@py_builtins"
        if not (one.argval == "vars" and after.opname.startswith("LOAD_") and after.opname != "LOAD_CONST")
    )


def running_stack(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    """Each frame with its line, outermost first."""
    stack = []
    while frame is not None:
        stack.append((frame, frame.f_lineno or 0))
        frame = frame.f_back
    return stack[::-1]


def is_running(frame: FrameType) -> bool:
    """Whether this thread is inside it."""
    caller = sys._getframe().f_back
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is not None


def failed_stack(traceback: TracebackType | None) -> list[tuple[FrameType, int]]:
    stack = []
    while traceback is not None:
        stack.append((traceback.tb_frame, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return stack
