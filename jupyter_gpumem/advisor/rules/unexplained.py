"""Memory that no variable, model or step accounts for has filled the device.

## Why it costs memory

A library can keep memory where no Python variable leads to it: in C or C++ code, in a cache of compiled graphs, or in
its own global state. A second framework in the same kernel, such as TensorFlow or JAX beside torch, reserves most of
the card as soon as it starts. A smaller batch only delays the failure if that memory keeps growing.

## Example

```python
for picture in pictures:
    tracker.update(model(picture))   # written in C++, and keeps every tensor
```

## Fix

The finding gives the lines that took the memory. Look at what those hand to a library, and whether it has a way to
reset or clear what it keeps. Hand it `.detach().cpu()` of a tensor where you can. Restarting the kernel gives all of it
back. For TensorFlow set `TF_FORCE_GPU_ALLOW_GROWTH=true`, and for JAX `XLA_PYTHON_CLIENT_PREALLOCATE=false`, before you
import them.

## When results change

It offers no edit.

## False alarms

It appears only after running out of memory, and says what could not be seen, not that something is wrong. The memory
may be needed, as a library's workspace is.
"""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.account import account_of
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.rule import UNEXPLAINED, Claim, Rule
from jupyter_gpumem.model.report import Finding, Usage
from jupyter_gpumem.model.sizes import GIB, format_size, on_device

CODE = "unexplained"

_LARGEST_CONTEXT_BYTES = 2 * GIB


def check(evidence: Evidence) -> Iterator[Claim]:
    if (account := account_of(evidence)) is None:
        return
    usage, size, location = evidence.memory[account.device], account.unexplained, None
    line = next((line for line in evidence.lines if line.device == account.device and 4 * line.bytes > size), None)
    if (outside := _outside_the_allocator(usage)) > size:
        size, what = outside, "is held in this kernel, but not by torch"
        why = f"Most likely {usage.shared_with or 'another library'} has reserved it. "
        why += "Set that to take only what it needs, and restart the kernel."
    elif not account.is_complete:
        return
    elif 2 * evidence.snapshot.unexplained_growth.get(account.device, 0) < size:
        what = "belongs to no variable, model or step that can be seen"
        why = "Most of it was there before this cell. `%gpumem history` shows which cell took it."
    else:
        what, location = "belongs to no variable, model or step that can be seen", line.location if line else None
        inside = f", inside `{line.call}`" if line and line.call else ""
        why = f"That line took about {format_size(line.bytes)}{inside}." if line else "It grew in this cell."
        why += " A library may be keeping what it was given: look for a way to reset or clear it."
    if size >= evidence.warn_above:
        message = f"{format_size(size)} {on_device(account.device)} {what}"
        finding = Finding(CODE, "warning", message, why, size, account.device, location=location, standing=False)
        yield Claim(finding, shortfall=max(1, account.missing))


def _outside_the_allocator(usage: Usage) -> int:
    """Where the driver does not tell this process from others, only a second framework makes it likely."""
    outside = usage.context or 0
    if usage.context is None and usage.shared_with and usage.device_used and usage.reserved is not None:
        outside = usage.device_used - usage.reserved
    return outside if outside > _LARGEST_CONTEXT_BYTES else 0


RULE = Rule(CODE, check, UNEXPLAINED, order=110, while_running=False)
