"""What the loops of a frame do with its variables, read from the instructions that it has run."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType
from typing import NamedTuple

from jupyter_gpumem.probes.failures import chain, traceback_of

_ACCESSES = ("LOAD", "STORE")
_COLLECTS = ("LIST_APPEND", "MAP_ADD")  # the last instruction in the loop of a comprehension


class LoopVariables(NamedTuple):
    carried: frozenset[str] = frozenset()  # a loop uses what the turn before has left in them, as `outputs.append` does
    renewed: frozenset[str] = frozenset()  # a loop that is under way binds them anew in each turn, as it does its batch


def failed_offsets(error: BaseException) -> dict[FrameType, int]:
    """The instruction at which each frame failed. Its own `f_lasti` has moved on if a handler has run since."""
    offsets = {}
    for link in chain(error):
        traceback = traceback_of(link)
        while traceback is not None:
            offsets[traceback.tb_frame] = traceback.tb_lasti
            traceback = traceback.tb_next
    return offsets


def loop_variables(frame: FrameType, offset: int) -> LoopVariables:
    instructions = list(dis.get_instructions(frame.f_code))
    carried, renewed = set[str](), set[str]()
    for start, end in _loops(instructions).items():
        if start > offset:
            continue
        first_access: dict[str, str] = {}
        for instruction in instructions:
            if start <= instruction.offset <= end:
                for access, name in _accesses(instruction):
                    first_access.setdefault(name, access)
        carried.update(name for name, access in first_access.items() if access == "LOAD")
        if offset <= end:
            renewed.update(name for name, access in first_access.items() if access == "STORE")
    return LoopVariables(frozenset(carried), frozenset(renewed))


def is_making_a_list(frame: FrameType, offset: int, callee: FrameType | None) -> bool:
    """By a comprehension, or as `list(results)` does from an iterator. Such a list has no name until it is complete."""
    instructions = list(dis.get_instructions(frame.f_code))
    ends = [end for start, end in _loops(instructions).items() if start <= offset <= end]
    before_end = {after.offset: instruction.opname for instruction, after in pairwise(instructions)}
    if any(before_end[end] in _COLLECTS for end in ends):
        return True
    if callee is None or not (callee.f_code.co_flags & inspect.CO_GENERATOR or callee.f_code.co_name == "__next__"):
        return False
    running = [instruction.opname for instruction in instructions if instruction.offset <= offset][-1]
    return running == "LIST_EXTEND" or ("CALL" in running and not {"list", "tuple"}.isdisjoint(frame.f_code.co_names))


def _loops(instructions: list[dis.Instruction]) -> dict[int, int]:
    """The last offset of each loop, by its first."""
    loops = {}
    for instruction in instructions:
        # Since 3.12 the handlers of `with` and `try` come last, and jump back to the code after their block.
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break
        is_jump = instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs
        if is_jump and instruction.argval <= instruction.offset:
            loops[instruction.argval] = instruction.offset
    return loops


def _accesses(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Since 3.13 one instruction, such as STORE_FAST_LOAD_FAST, may stand for two."""
    words = instruction.opname.split("_")
    if words[-1] in ("ATTR", "METHOD", "CONST"):
        return
    names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    for access, name in zip((word for word in words if word in _ACCESSES), names, strict=False):
        if type(name) is str:
            yield access, name
