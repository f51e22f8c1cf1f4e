"""`%gpumem detach`: frees the graphs behind variables, and keeps their values."""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from operator import setitem
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from jupyter_gpumem.model.paths import Step
from jupyter_gpumem.model.sizes import MIB, device_label, format_size
from jupyter_gpumem.probes.frameworks.torch.access import loaded_torch
from jupyter_gpumem.probes.frameworks.torch.graphs.circles import circle_swaps
from jupyter_gpumem.probes.frameworks.torch.graphs.detaching import Detaching, Setter, Swap, reached_by, tuple_like
from jupyter_gpumem.probes.stored_errors import drop_tracebacks
from jupyter_gpumem.probes.user_code import user_modules
from jupyter_gpumem.shell.command import Command, Context, check_options, unknown
from jupyter_gpumem.shell.output.show import show_lines
from jupyter_gpumem.shell.typed_paths import keys_typed_as, split_path


class _Hop(NamedTuple):
    owner: Any
    step: Step
    value: Any


def run(context: Context, arguments: list[str]) -> None:
    if not arguments:
        raise UsageError("%gpumem detach takes one or more variables, as in `%gpumem detach losses`.")
    recorder, options = context.recorder, [argument for argument in arguments if argument.startswith("-")]
    check_options(COMMAND, options)
    if len(set(options)) > 1:
        raise UsageError("%gpumem detach takes --cycles or --errors, not both.")
    before = recorder.devices.read()
    paths = [argument for argument in arguments if argument not in options]
    has_errors = "--errors" in options
    if has_errors:
        count = drop_tracebacks([_find(context.shell.user_ns, path)[-1].value for path in paths])
        gc.collect()  # a frame often refers to its own error
    else:
        count = _detach(context.shell.user_ns, paths, with_cycles="--cycles" in options)
    freed = {device: before[device].level - reading.level for device, reading in recorder.devices.read().items()}
    recorder.inspect()
    if not count:
        what = "error with a traceback" if has_errors else "tensor with a graph"
        show_lines(f"No {what} was found there, so nothing has changed.")
        return
    sizes = [f"{device_label(device)}: {format_size(size)} freed." for device, size in freed.items() if size >= MIB]
    plural = "s" if count > 1 else ""
    if has_errors:
        done = f"Dropped the traceback of {count:,} error{plural}. Their types and texts stay."
    else:
        done = f"Detached {count:,} tensor{plural}. The values are the same, and `backward()` no longer applies."
    show_lines(done, *sizes or ["Little came back. `%gpumem` shows what else holds the memory."])


def _detach(namespace: dict[str, Any], paths: list[str], *, with_cycles: bool) -> int:
    routes = [_find(namespace, path) for path in paths]
    if (torch := loaded_torch()) is None:
        return 0
    detaching, circles = Detaching(torch), []
    try:
        # The longest first, so that a tuple which is named as a whole too is replaced as a whole.
        tuples: dict[int, Any] = {}
        for hops in sorted(routes, key=len, reverse=True):
            _plan(detaching, hops, tuples)
        if with_cycles:
            named = reached_by((hops[-1].value for hops in routes), torch)
            circles = circle_swaps(torch, spared=reached_by(list(namespace.values()), torch) - named)
            detaching.swaps += circles
        detaching.carry_out()
    except Exception as error:
        raise UsageError(f"%gpumem detach has changed nothing, because of {type(error).__name__}: {error}") from None
    return detaching.count + len(circles)


def _plan(detaching: Detaching, hops: list[_Hop], tuples: dict[int, Any]) -> None:
    """A tuple on the way cannot take a new item, so it is replaced too. `tuples` has those so far, by the old id."""
    new = detaching.replacement(hops[-1].value)
    for owner, step, old in reversed(hops):
        if new is old:
            return
        if not isinstance(owner, tuple):
            detaching.swaps.append(Swap(_setter(owner, step), owner, step.key, old, new))
            return
        pairs = zip(owner, tuples.get(id(owner), owner), strict=True)
        new = tuples[id(owner)] = tuple_like(owner, [new if was is old else now for was, now in pairs])


def _setter(owner: Any, step: Step) -> Setter:
    if not step.is_attribute:
        return setitem
    if is_dataclass(type(owner)) and not isinstance(owner, Mapping):
        return object.__setattr__  # it may be frozen
    return setattr


def _find(namespace: dict[str, Any], path: str) -> list[_Hop]:
    """The way to the value of a path such as `meter.total` or `log['scores']`."""
    name, steps = split_path(path)
    if name not in namespace and name not in user_modules():
        raise UsageError(
            f"%gpumem detach: {unknown('variable', name, [name for name in namespace if name[:1] != '_'])}"
        )
    if steps is None:
        raise UsageError(f"%gpumem detach cannot read {path!r}. It takes a name, with attributes and constant keys.")
    hops = [
        _Hop(namespace, Step(is_attribute=False, key=name), namespace[name] if name in namespace else sys.modules[name])
    ]
    for step in steps:
        owner, key = hops[-1].value, str(step.key)
        if not step.is_attribute:
            hops.append(_item(owner, key, path))
        elif hasattr(owner, key):
            hops.append(_Hop(owner, step, getattr(owner, key)))
        else:
            raise UsageError(f"%gpumem detach: there is no attribute {key!r} in {path!r}.")
    return hops


def _item(owner: Any, text: str, path: str) -> _Hop:
    for key in keys_typed_as(text):
        if isinstance(owner, Mapping) and key not in owner:  # or a defaultdict would gain it
            continue
        with suppress(LookupError, TypeError):
            return _Hop(owner, Step(is_attribute=False, key=key), owner[key])
    raise UsageError(f"%gpumem detach: there is no item {text!r} in {path!r}.")


COMMAND = Command(
    name="detach",
    usage="NAME ... [--cycles | --errors]",
    summary="Cut the tensors in these variables from their graphs, and keep their values",
    run=run,
    options=("--cycles", "--errors"),
)
