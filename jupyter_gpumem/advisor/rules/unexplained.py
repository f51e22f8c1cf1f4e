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

from jupyter_gpumem.advisor.analyses.account import LARGEST_CONTEXT_BYTES, Account, account_of
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.rule import UNEXPLAINED, Claim, Rule
from jupyter_gpumem.model.report import Finding, Location, Usage
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "unexplained"

_LEAST_LINE_SHARE = 1 / 4  # of the unexplained memory, that a line must have taken to be named


def check(evidence: Evidence) -> Iterator[Claim]:
    if (account := account_of(evidence)) is None:
        return
    usage, location = evidence.memory[account.device], None
    if (outside_bytes := _outside_the_allocator(usage)) > account.unexplained:
        size, predicate = outside_bytes, "is held in this kernel, but not by torch"
        why = (
            f"Most likely {usage.shared_with or 'another library'} has reserved it."
            " Set that to take only what it needs, and restart the kernel."
        )
    elif account.is_complete:
        size, predicate = account.unexplained, "belongs to no variable, model or step that can be seen"
        why, location = _origin(evidence, account)
    else:
        return
    if size < evidence.warn_above:
        return
    finding = Finding(
        CODE,
        "warning",
        f"{format_size(size)} {on_device(account.device)} {predicate}",
        why=why,
        bytes=size,
        device=account.device,
        location=location,
        standing=False,
    )
    yield Claim(finding, shortfall=max(1, account.missing))


def _origin(evidence: Evidence, account: Account) -> tuple[str, Location | None]:
    """Sentences on when the unexplained memory was taken, and the line that took it if that is known."""
    size = account.unexplained
    if evidence.snapshot.unexplained_growth.get(account.device, 0) < size / 2:
        return "Most of it was there before this cell. `%gpumem history` shows which cell took it.", None
    hint = "A library may be keeping what it was given: look for a way to reset or clear it."
    for line in evidence.lines:
        if line.device == account.device and line.bytes > _LEAST_LINE_SHARE * size:
            inside = f", inside `{line.call}`" if line.call else ""
            return f"That line took about {format_size(line.bytes)}{inside}. {hint}", line.location
    return f"It grew in this cell. {hint}", None


def _outside_the_allocator(usage: Usage) -> int:
    """Where the driver does not tell this process from others, only a second framework makes it likely."""
    outside = usage.context or 0
    if usage.context is None and usage.shared_with and usage.device_used and usage.reserved is not None:
        outside = usage.device_used - usage.reserved
    return outside if outside > LARGEST_CONTEXT_BYTES else 0


RULE = Rule(CODE, check, UNEXPLAINED, order=110, while_running=False)
