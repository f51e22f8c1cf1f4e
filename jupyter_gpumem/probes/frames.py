"""Reads running and failed frames without leaving a trace in them."""

from __future__ import annotations

import dis
import gc
import inspect
import sys
from _thread import get_ident
from collections.abc import Sequence
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

Stack = Sequence[tuple[FrameType, int]]  # each frame with its line, outermost first

_READS_OWN_LOCALS = {"locals", "vars"}
_SNAPSHOT_REFERENCES = 3  # the frame, our variable and getrefcount's argument


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of the variables of a function, or of code that `exec` runs. Empty where reading could change them."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals) if _is_exec(frame) and type(frame.f_locals) is dict else {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    # Before 3.13, f_locals refills a dict that stays on the frame. That dict would keep the values alive. It is also
    # the one that locals() hands to the user, and in which `exec` and `%time` keep their variables.
    if _reads_own_locals(code) or any(map(_is_exec, _called_from(frame) or ())):
        return {}
    snapshot = frame.f_locals
    try:
        return dict(snapshot)
    finally:
        # A tracer that is at work in the frame would write the emptied dict back into it.
        is_being_traced = frame.f_trace is not None and is_running(frame)
        if sys.getrefcount(snapshot) <= _SNAPSHOT_REFERENCES and not is_being_traced:
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                snapshot.pop(name, None)


def kept_by(frame: FrameType) -> list[Any]:
    """What a frame keeps alive, without the names, and without its caller and its own function.

    A walk must use this and not `locals_of`. It reaches the dict behind `f_locals` through a generator or a coroutine,
    and while it holds that dict, `locals_of` takes it for the user's and leaves it filled.
    """
    return [
        value
        for value in gc.get_referents(frame)
        if value is not frame.f_back and value is not frame.f_trace and not _is_function_of(frame, value)
    ]


def _is_function_of(frame: FrameType, value: object) -> bool:
    return type(value) is FunctionType and value.__code__ is frame.f_code


def arguments_of(frame: FrameType) -> list[Any]:
    """The positional arguments of a call that has ended."""
    code, variables = frame.f_code, locals_of(frame)
    named = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    has_more = code.co_flags & inspect.CO_VARARGS
    more = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount]) if has_more else ()
    return [*named, *more] if type(more) is tuple else named


def package_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name.partition(".")[0] if type(name) is str else ""


def locals_in(stack: Stack, package: str, *functions: str) -> dict[str, Any]:
    """The variables of the outermost call of one of that package's functions. Empty if there is none."""
    frames = (frame for frame, _ in stack if frame.f_code.co_name in functions and package_of(frame) == package)
    return next(map(locals_of, frames), {})


def is_top_level(frame: FrameType) -> bool:
    """Whether it runs a cell, a module or a string. Some versions of IPython rename a cell's `<module>`."""
    return frame.f_code.co_name.startswith("<") and not frame.f_code.co_flags & inspect.CO_OPTIMIZED


def _is_exec(frame: FrameType) -> bool:
    """Whether it runs top-level code on variables that are not its globals."""
    return is_top_level(frame) and frame.f_locals is not frame.f_globals


def _reads_own_locals(code: CodeType) -> bool:
    """Neither `vars(thing)` counts, nor the `locals()` that pytest writes into each assert and does not keep."""
    if _READS_OWN_LOCALS.isdisjoint(code.co_names):
        return False
    steps = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    for before, step, after in zip([steps[0], *steps], steps, steps[1:], strict=False):
        if step.opcode not in dis.hasname or before.argval == "@py_builtins":
            continue
        has_argument = step.argval == "vars" and after.opname.startswith("LOAD_") and after.opname != "LOAD_CONST"
        if step.argval in _READS_OWN_LOCALS and not has_argument:
            return True
    return False


def running_stack(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    """Each frame with its line, outermost first."""
    stack = []
    while frame is not None:
        stack.append((frame, frame.f_lineno or 0))
        frame = frame.f_back
    return stack[::-1]


def is_running(frame: FrameType) -> bool:
    """Whether any thread is inside it."""
    return _called_from(frame) is not None


def _called_from(frame: FrameType) -> list[FrameType] | None:
    """The frames that a running frame waits for. Our own is left out: a frame that holds itself is a cycle."""
    for inner in _innermost_frames():
        called = []
        while inner is not None and inner is not frame:
            called.append(inner)
            inner = inner.f_back
        if inner is not None:
            return called
    return None


def _innermost_frames() -> list[FrameType | None]:
    return [sys._getframe(2), *(frame for thread, frame in sys._current_frames().items() if thread != get_ident())]


def failed_stack(traceback: TracebackType | None) -> list[tuple[FrameType, int]]:
    stack = []
    while traceback is not None:
        stack.append((traceback.tb_frame, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return stack
