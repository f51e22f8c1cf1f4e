"""`%gpumem detach`: frees the graphs behind variables, and keeps their values."""

from __future__ import annotations

import gc
import sys
from operator import setitem
from typing import Any

from IPython.core.error import UsageError

from jupyter_gpumem.model.sizes import MIB, device_label, format_size
from jupyter_gpumem.probes.frameworks.torch.access import loaded_torch
from jupyter_gpumem.probes.frameworks.torch.graphs.circles import break_circles
from jupyter_gpumem.probes.frameworks.torch.graphs.detaching import Detaching
from jupyter_gpumem.probes.stored_errors import drop_tracebacks
from jupyter_gpumem.probes.user_code import user_modules
from jupyter_gpumem.shell.command import Command, Context, check_options, unknown
from jupyter_gpumem.shell.output.show import show_lines


def run(context: Context, arguments: list[str]) -> None:
    if not arguments:
        raise UsageError("%gpumem detach takes one or more variables, as in `%gpumem detach losses`.")
    recorder, options = context.recorder, [it for it in arguments if it.startswith("-")]
    check_options(COMMAND, options)
    if len(set(options)) > 1:
        raise UsageError("%gpumem detach takes --cycles or --errors, not both.")
    before = recorder.devices.read()
    paths, has_errors = [it for it in arguments if it not in options], "--errors" in options
    if has_errors:
        count = drop_tracebacks([_find(context.shell.user_ns, it)[2] for it in paths])
        gc.collect()  # a frame often refers to its own error
    else:
        count = _detach(context.shell.user_ns, paths)
        count += break_circles(torch) if options and (torch := loaded_torch()) else 0
    freed = {device: before[device].level - it.level for device, it in recorder.devices.read().items()}
    recorder.inspect()
    if not count:
        what = "error with a traceback" if has_errors else "tensor with a graph"
        show_lines(f"No {what} was found there, so nothing has changed.")
        return
    sizes = [f"{device_label(device)}: {format_size(size)} freed." for device, size in freed.items() if size >= MIB]
    done = f"Detached {count:,} tensor{'s' * (count > 1)}. The values are the same, and `backward()` no longer applies."
    if has_errors:
        done = f"Dropped the traceback of {count:,} error{'s' * (count > 1)}. Their types and texts stay."
    show_lines(done, *sizes or ["Little came back. `%gpumem` shows what else holds the memory."])


def _detach(namespace: dict[str, Any], paths: list[str]) -> int:
    found = [_find(namespace, it) for it in paths]  # all of them first, so that a wrong name changes nothing
    if (torch := loaded_torch()) is None:
        return 0
    detaching = Detaching(torch)
    for owner, name, old in found:
        if (new := detaching.run(old)) is not old:
            (setitem if owner is namespace else setattr)(owner, name, new)
    return detaching.count


def _find(namespace: dict[str, Any], path: str) -> tuple[Any, str, Any]:
    """The owner, the last name and the value of a path such as `meter.total`."""
    name, *attributes = path.split(".")
    if name not in namespace and name not in user_modules():
        raise UsageError(f"%gpumem detach: {unknown('variable', name, [it for it in namespace if it[:1] != '_'])}")
    owner: Any = namespace
    value: Any = namespace[name] if name in namespace else sys.modules[name]
    for name in attributes:
        if not hasattr(value, name):
            raise UsageError(f"%gpumem detach: there is no attribute {name!r} in {path!r}.")
        owner, value = value, getattr(value, name)
    return owner, name, value


COMMAND = Command(
    "detach",
    "NAME ... [--cycles | --errors]",
    "Cut the tensors in these variables from their graphs, and keep their values",
    run,
    ("--cycles", "--errors"),
)
