"""Tells what a failed load or constructor has left in a traceback from the models that are worth keeping."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from jupyter_gpumem.probes.frames import Stack, is_running, locals_of, package_of
from jupyter_gpumem.probes.scan.kinds import Form, Kinds, class_variables
from jupyter_gpumem.probes.scan.reader import Reader, kinds_for
from jupyter_gpumem.probes.user_code import module_variables

_LOADERS = {"from_pretrained", "from_config", "_from_config", "from_single_file", "load_from_checkpoint"}
_LOADERS |= {"load", "load_model", "create_model", "clone_model", "deepcopy"}
_FINISHING_METHODS = {"to", "cuda", "half", "bfloat16", "float", "to_empty", "load_state_dict", "load_weights"}
# Its frames have the estimator that it was given, and besides that only clones and single trees.
_FITS_IN_PARTS = "sklearn"
_TRAINING_WORD = re.compile(r"(?<!pre)train|fit|tune|learn|optimi[sz]e|backward|(?<!_)grad|step|update")


@dataclass(frozen=True)
class FailedMaking:
    parts: frozenset[FrameType]  # the frames that were putting the model together
    older: list[object] = field(repr=False)  # what they were given, and what the frames above them have
    is_untrained: bool  # no code that could have trained a model has run in the statement that failed


def failed_making(stacks: Sequence[Stack], readers: Sequence[Reader]) -> FailedMaking | None:
    """`stacks` has the frames of each error in a chain, the last raised first. None if no model was being made."""
    kinds = kinds_for(readers)
    parts: set[FrameType] = set()
    older: list[object] = []
    above: list[list[FrameType]] = []
    is_fit = False
    for stack in stacks:
        frames = [frame for frame, _ in stack if not is_running(frame)]
        if frames and frames[0] in parts:
            parts.update(frames)
            continue
        start = _start_of_making(frames, kinds)
        above.append(frames[:start])
        if start < len(frames):
            is_fit |= package_of(frames[start]) == _FITS_IN_PARTS
            older += _given(frames[start:])
            parts.update(frame for frame in frames[start:] if not (is_fit and _is_users(frame, kinds)))
    if not parts:
        return None
    older += [value for frames in above for frame in frames for value in locals_of(frame).values()]
    is_untrained = not is_fit and not any(_may_have_trained(frames, kinds) for frames in above)
    return FailedMaking(frozenset(parts), older, is_untrained)


def _start_of_making(frames: list[FrameType], kinds: Kinds) -> int:
    """The index of the outermost frame that makes a model, with its decorators. Past the end if there is none."""
    for at, frame in enumerate(frames):
        name, is_library = frame.f_code.co_name, not _is_users(frame, kinds)
        is_loader = is_library and (name in _LOADERS or package_of(frame) == _FITS_IN_PARTS)
        is_method = name == "__init__" or (is_library and name in _FINISHING_METHODS)
        if is_loader or (is_method and kinds.of(locals_of(frame).get("self")).form is Form.MODEL):
            while at and frames[at - 1].f_code.co_flags & inspect.CO_VARARGS and not _is_users(frames[at - 1], kinds):
                at -= 1
            return at
    return len(frames)


def _given(frames: list[FrameType]) -> list[object]:
    """The arguments of the first frame, but for an object that is being constructed."""
    code, variables = frames[0].f_code, locals_of(frames[0])
    count = code.co_argcount + code.co_kwonlyargcount
    if code.co_flags & inspect.CO_VARARGS:
        count += 1
    if code.co_flags & inspect.CO_VARKEYWORDS:
        count += 1
    if code.co_name == "deepcopy":  # its other arguments hold the parts that are already copied
        count = 1
    arguments = [variables.get(name) for name in code.co_varnames[:count]]
    arguments = [item for argument in arguments for item in (argument if type(argument) is tuple else [argument])]
    unfinished = {id(locals_of(frame).get("self")) for frame in frames if frame.f_code.co_name == "__init__"}
    return [argument for argument in arguments if id(argument) not in unfinished]


def _is_users(frame: FrameType, kinds: Kinds) -> bool:
    return kinds.is_users_module(frame.f_globals.get("__name__"))


def _may_have_trained(frames: list[FrameType], kinds: Kinds) -> bool:
    """By the names in the code that these frames have run, and in the user's functions that those stand for."""
    frames = [frame for frame in frames if _is_users(frame, kinds) or not _only_passes_on(frame)]
    first = next((at for at, frame in enumerate(frames) if _is_users(frame, kinds)), len(frames))
    frames = frames[first:]
    if any(not _is_users(frame, kinds) for frame in frames[: _last_of_users(frames, kinds)]):
        return True  # a library that calls the user's code, as a sweep does, may have done so before
    pending: list[tuple[str, dict[str, Any]]] = []
    for frame, callee in zip(frames, [*frames[1:], None], strict=True):
        if _is_users(frame, kinds):
            pending += [(name, frame.f_globals) for name in _names_so_far(frame, callee)]
    seen: set[tuple[str, int]] = set()
    for name, namespace in pending:
        if _TRAINING_WORD.search(name):
            return True
        if (name, id(namespace)) not in seen:
            seen.add((name, id(namespace)))
            for function in _functions_of(namespace.get(name), kinds):
                pending += [(name, function.__globals__) for name in _names_in(function.__code__)]
    return False


def _only_passes_on(frame: FrameType) -> bool:
    """A magic such as `%%time`, or a decorator such as `torch.no_grad()`."""
    code = frame.f_code
    is_decorator = not code.co_argcount and bool(code.co_flags & inspect.CO_VARARGS)
    return is_decorator or package_of(frame) == "IPython"


def _last_of_users(frames: list[FrameType], kinds: Kinds) -> int:
    return max((at for at, frame in enumerate(frames) if _is_users(frame, kinds)), default=0)


def _names_so_far(frame: FrameType, callee: FrameType | None) -> list[str]:
    """The names in the code that the frame has run, or all its names if it is in a loop.

    The call that is under way is left out, since its own frame shows how far it has come.
    """
    code, last = frame.f_code, frame.f_lasti
    steps = list(dis.get_instructions(code))
    if any(step.opcode in (*dis.hasjrel, *dis.hasjabs) and step.argval <= last < step.offset for step in steps):
        return list(_names_in(code))
    names = []
    for step in (step for step in steps if step.offset <= last):
        if step.opcode in dis.hasname:
            names.append(step.argval)
        elif type(step.argval) is CodeType:
            names += _names_in(step.argval)
    if callee is not None and callee.f_code.co_name in names:
        names.remove(callee.f_code.co_name)
    return names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _functions_of(value: Any, kinds: Kinds) -> list[FunctionType]:
    """The user's functions that code can run by using `value`. A model's class runs only its constructor."""
    members: list[Any]
    if type(value) is FunctionType:
        members = [value]
    elif type(value) is MethodType:
        members = [value.__func__]
    elif type(value) is ModuleType:
        variables = module_variables(value)
        members = list(variables.values()) if kinds.is_users_module(variables.get("__name__")) else []
    else:
        cls = value if issubclass(type(value), type) else type(value)
        methods = class_variables(cls) if kinds.is_users(cls) else {}
        is_model_class = cls is value and kinds.of_type(cls).form is Form.MODEL
        members = [methods.get("__init__")] if is_model_class else list(methods.values())
    functions = (member for member in members if type(member) is FunctionType)
    return [function for function in functions if kinds.is_users_module(function.__globals__.get("__name__"))]
