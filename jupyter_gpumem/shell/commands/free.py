"""`%gpumem free`: gives back what only IPython and the allocators keep."""

from __future__ import annotations

import gc

from jupyter_gpumem.advisor.phrases import named
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.model.sizes import MIB, device_label, format_size
from jupyter_gpumem.shell import ipython_compat
from jupyter_gpumem.shell.command import Command, Context, no_arguments
from jupyter_gpumem.shell.show import show_lines


def run(context: Context, arguments: list[str]) -> None:
    no_arguments("free", arguments)
    recorder = context.recorder
    had_error = bool(ipython_compat.errors(context.shell))
    recorder.inspect()
    locals_ = recorder.snapshot.lost_with_traceback() if recorder.snapshot else []
    lost = [f"{named(it)} ({it.kind})" for it in locals_]
    before = recorder.devices.read()
    ipython_compat.drop_outputs_and_errors(context.shell)
    gc.collect()  # an exception and its frames refer to each other
    recorder.devices.empty_caches()
    lines = []
    for device, after in recorder.devices.read().items():
        freed = before[device].level - after.level
        returned = (before[device].footprint or 0) - (after.footprint or 0)
        if max(freed, returned) >= MIB:
            receiver = "the system" if device == RAM else "the driver"
            sizes = [format_size(max(0, size)) for size in (freed, returned)]
            lines.append(f"{device_label(device)}: {sizes[0]} freed, and {sizes[1]} handed back to {receiver}.")
    lines = lines or ["Nothing came back: your own variables hold the memory. `%gpumem` shows which."]
    lines.append("The output cache is empty" + (", and `%debug` no longer has the last error." if had_error else "."))
    if lost:
        lines.append(f"Only the traceback held these, so they are gone: {', '.join(lost)}.")
    recorder.inspect()
    show_lines(*lines)


COMMAND = Command("free", "", "Drop what only IPython keeps alive, and empty the allocators' caches", run)
