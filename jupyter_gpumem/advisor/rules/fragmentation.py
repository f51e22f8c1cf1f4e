"""The allocator had enough free memory for the request that failed, but not in one piece.

## Why it costs memory

torch takes large segments from the driver and cuts tensors out of them. A segment can go back only when all of it is
free. When sizes change from step to step, as they do with texts of different lengths, small live tensors are left
scattered over segments whose gaps are too small for the next large one.

## Example

```python
blocks = [torch.empty(n, device="cuda") for n in changing_sizes]
del blocks[::2]
torch.empty(large, device="cuda")  # fails, though "reserved but unallocated" is larger
```

## Fix

Restart the kernel, and run this before the first use of CUDA, so that segments can grow and shrink:

```python
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
```

Windows and ROCm before version 7 do not have that setting. There, and where it is already on, keep sizes the same from
step to step.

## When results change

They do not.

## False alarms

The step may need more than the gaps hold, and then fails again a little later. The next report says so.
"""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.proof.commands import leaves_the_notebook_alone
from jupyter_gpumem.advisor.proof.conditions import offer
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.model.report import Finding
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "fragmentation"

_LEAST_SHARE = 0.25  # of the reserved memory; some gaps are normal, and closing them would not save the step
_SETTING = 'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"'


def check(evidence: Evidence) -> Iterator[Claim]:
    failure, device = evidence.snapshot.failure, evidence.failed_device
    if failure is None or device is None:
        return
    cached, requested = failure.cached_bytes or 0, failure.requested_bytes
    if not requested or cached < max(requested, _LEAST_SHARE * (cached + (failure.allocated_bytes or 0))):
        return
    expand = f"Restart the kernel, and set `{_SETTING}` before the first use of CUDA"
    fixes = (
        *[offer(expand, leaves_the_notebook_alone())] * failure.can_expand_segments,
        offer("Keep sizes the same from step to step, for example by padding batches to a few fixed lengths"),
    )
    finding = Finding(
        CODE,
        "warning",
        f"torch had {format_size(cached)} free {on_device(device)}, but no single piece of {format_size(requested)}",
        "Tensors of changing sizes have left the free memory in gaps between tensors that are still in use.",
        cached,
        device,
        location=evidence.failed_line,
        fixes=fixes,
        standing=False,
    )
    yield Claim(finding, shortfall=requested)


RULE = Rule(CODE, check, Cause("fragmentation"), order=78, while_running=False)
