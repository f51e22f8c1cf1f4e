"""`%gpumem free`: gives back what only IPython and the allocators keep."""

from __future__ import annotations

import gc
from collections import Counter
from functools import partial
from itertools import chain, count

from IPython.core.error import UsageError

from jupyter_gpumem.advisor.phrases import named
from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.holdings import SoleModel
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.model.sizes import MIB, device_label, format_size
from jupyter_gpumem.probes.counters.reading import Reading
from jupyter_gpumem.probes.scan_thread import on_scan_thread
from jupyter_gpumem.recording.recorder import Recorder
from jupyter_gpumem.shell import ipython_compat
from jupyter_gpumem.shell.command import Command, Context, check_options
from jupyter_gpumem.shell.output.show import show_parts

_BUDGET_S = 5.0
_MOST_NAMED = 8


def run(context: Context, arguments: list[str]) -> None:
    check_options(COMMAND, arguments)
    if "--cache" in arguments and "--all" in arguments:
        raise UsageError("%gpumem free takes --cache or --all, not both.")
    lines = return_caches(context.recorder) if "--cache" in arguments else free(context, "--all" in arguments)
    show_parts(context.typed_keys, *lines)


def return_caches(recorder: Recorder) -> list[str]:
    before = recorder.devices.read()
    gc.collect()  # a deleted optimizer and its scheduler refer to each other
    recorder.devices.empty_caches()
    return _figures(recorder, before) or ["The allocators had nothing that they could hand back."]


def what_would_go(context: Context) -> list[str]:
    """What `free` would drop and keep. It changes nothing."""
    snapshot = on_scan_thread(partial(context.recorder.workspace.scan, budget_s=_BUDGET_S, thorough=True, rescued=[]))
    large = _large_results(snapshot)
    lines = [f"This drops what only IPython holds: {_named(large)}."] * bool(large)
    lines.append(
        "The output cache is emptied, so `Out` and `_` no longer give earlier results."
        + " Nothing large was found that only it holds." * (not large and not snapshot.truncated)
    )
    lines += ["The scan was cut short, so more than this may go."] * snapshot.truncated
    lines += ["`%debug` loses the last error."] * bool(ipython_compat.errors(context.shell))
    lines += [f"The only copy of {it.named} is kept." for it in snapshot.sole_models]
    return [*lines, "Your variables stay. Memory that the allocators keep for reuse is handed back."]


def free(context: Context, drops_all: bool = False) -> list[str]:
    recorder, shell = context.recorder, context.shell
    had_error = bool(ipython_compat.errors(shell))
    models: list[object] = []
    snapshot = on_scan_thread(partial(recorder.workspace.scan, budget_s=_BUDGET_S, thorough=True, rescued=models))
    if drops_all:
        models.clear()
    before = recorder.devices.read()
    ipython_compat.drop_outputs_and_errors(shell)
    places = ipython_compat.keep_as_outputs(shell, models)
    gc.collect()  # an exception and its frames refer to each other
    recorder.devices.empty_caches()
    lines = _figures(recorder, before) or ["Nothing came back. `%gpumem` shows what holds the memory."]
    taken = set(shell.user_ns)
    lines += [_kept(it, place, taken) for it, place in zip(snapshot.sole_models, places, strict=False)]
    lines += ["`%gpumem free --all` drops what was kept."] * bool(models)
    if gone := [*(it.named for it in snapshot.sole_models if drops_all), *_large_results(snapshot)]:
        lines.append(f"Only IPython held these, so they are gone: {_named(gone)}.")
    cache = "The rest of the output cache is gone" if models else "The output cache is empty"
    lines.append(cache + (", and `%debug` no longer has the last error." if had_error else "."))
    recorder.inspect()
    return lines


def _named(things: list[str]) -> str:
    return ", ".join(things[:_MOST_NAMED]) + f", and {len(things) - _MOST_NAMED} more" * (len(things) > _MOST_NAMED)


def _figures(recorder: Recorder, before: dict[str, Reading]) -> list[str]:
    lines = []
    for device, after in recorder.devices.read().items():
        freed = before[device].level - after.level
        returned = (before[device].footprint or 0) - (after.footprint or 0)
        if max(freed, returned) >= MIB:
            receiver = "the system" if device == RAM else "the driver"
            first = f"{format_size(freed)} freed, and " * (freed >= MIB)
            lines.append(f"{device_label(device)}: {first}{format_size(max(0, returned))} handed back to {receiver}.")
    return lines


def _kept(model: SoleModel, place: str, taken: set[str]) -> str:
    """The name that it suggests is new to `taken`, and is added to it."""
    wish = model.path if model.path and model.path.isidentifier() and not model.path.startswith("_") else "model"
    name = next(it for it in chain([wish], (f"{wish}_{number}" for number in count(2))) if it not in taken)
    taken.add(name)
    return (
        f"Kept the only copy of {model.named}, with {format_size(model.bytes)} of weights."
        f" To use it, run `{name} = {place}`."
    )


def _large_results(snapshot: Snapshot) -> list[str]:
    """Besides models. Each byte that only IPython holds counts for one of its holders."""
    holdings, sizes = snapshot.holdings, Counter[Root]()
    first = {it.root: it for it in holdings}
    kinds = {it.root: it.kind for it in holdings if not it.steps}
    for part in snapshot.parts:
        if not part.is_graph and all(holdings[at].root.is_pin for at in part.holders):
            sizes[holdings[min(part.holders)].root] += part.bytes
    for model in snapshot.sole_models:
        sizes[model.root] -= model.bytes
    models = {it.root for it in holdings if it.is_model and not it.steps}
    return [
        f"{named(first[root], root.name)} ({kinds.get(root, 'object')}, {format_size(size)})"
        for root, size in sizes.most_common()
        if size >= MIB and root not in models
    ]


COMMAND = Command(
    "free",
    "[--all | --cache]",
    "Drop what only IPython keeps alive but for models, and empty the allocators' caches",
    run,
    ("--all", "--cache"),
)
