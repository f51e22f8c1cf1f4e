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

Turn torch's expandable segments on, which can grow and shrink. The finding has the code that does so in the running
kernel, and `%gpumem retry` tries it. It keeps the allocator's other settings.

That helps with all memory that is taken from then on. It cannot close the gaps between tensors that your variables
already hold. For those, and for later sessions, run this before torch is imported:

```python
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
```

Windows and ROCm before version 7 do not have that setting. There, and where it is already on, keep sizes the same from
step to step.

## When results change

They do not.

## False alarms

The request that failed would have fitted without the gaps, but the rest of the step may not. So fragmentation is given
as the cause only where the gaps are larger than all that the step had taken, or where earlier training steps have
fitted and this one should too. That is a guess, so a smaller batch is the next fix. Otherwise fragmentation is only a
second possible cause.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.account import Account, account_of
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import failed_step
from jupyter_gpumem.advisor.fixes.steps import FREE, failed_cell, what_is_repeated
from jupyter_gpumem.advisor.proof.commands import leaves_the_notebook_alone
from jupyter_gpumem.advisor.proof.conditions import offer
from jupyter_gpumem.advisor.rule import GAPS, Claim, Rule
from jupyter_gpumem.advisor.switches.table import fixes_for
from jupyter_gpumem.model.evidence import Failure
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device
from jupyter_gpumem.sizing.cards import FULL_SHARE

CODE = "fragmentation"

_LEAST_SHARE = 0.1  # of the reserved memory; some gaps are normal, and closing them would not save the step
_VARIABLE = 'os.environ["PYTORCH_CUDA_ALLOC_CONF"]'
_SETTING = f'{_VARIABLE} = "expandable_segments:True"'


def check(evidence: Evidence) -> Iterator[Claim]:
    failure, account = evidence.snapshot.failure, account_of(evidence)
    if failure is None or account is None or not account.requested or account.missing > 0:
        return
    gaps = failure.cached_bytes or 0
    if gaps < _LEAST_SHARE * (account.in_use + gaps):
        return
    free = max(gaps, account.limit - account.in_use)
    fixes = [offer("Keep sizes the same from step to step, for example by padding batches to a few fixed lengths")]
    why = "Tensors of changing sizes have left the free memory in gaps between tensors that are still in use."
    spoils_step = failure.can_expand_segments and _step_would_fit(evidence, account)
    if failure.can_expand_segments:
        why += f" In later sessions, run `{_SETTING}` before torch is imported."
        title = "Restart the kernel with that setting, which also closes the gaps between your variables"
        restart, now = offer(title, leaves_the_notebook_alone()), _expand_now(evidence, failure)
        if spoils_step:
            fixes = [now, *fixes_for(evidence, "batch"), restart, *fixes]
        elif account.data + account.pile > account.step + account.freed:  # those tensors stay where they are
            fixes = [restart, now, *fixes]
        else:
            fixes = [now, restart, *fixes]
    finding = Finding(
        CODE,
        "warning",
        f"torch had {format_size(free)} free {on_device(account.device)},"
        f" but no single piece of {format_size(account.requested)}",
        why=why,
        bytes=gaps,
        device=account.device,
        location=evidence.failed_line,
        fixes=tuple(fixes),
        standing=False,
    )
    yield Claim(finding, is_waste=spoils_step, shortfall=account.requested)


def _step_would_fit(evidence: Evidence, account: Account) -> bool:
    """Earlier steps have fitted, as the optimizer's state shows, and by a guess this one lacks only its margin."""
    step = failed_step(evidence)
    if step is None or not step.trains or not account.optimizer or evidence.facts.phase == "optimizer":
        return False
    return step.shortfall <= (1 - FULL_SHARE) * account.limit


def _expand_now(evidence: Evidence, failure: Failure) -> Fix:
    """Setting one option puts most others back to their defaults, so those are given again."""
    others = [
        word for word in failure.allocator_settings.split(",") if word and not word.startswith("expandable_segments")
    ]

    def code(*, is_on: bool) -> tuple[str, ...]:
        settings = ",".join([*others, f"expandable_segments:{is_on}"])
        return "import os, torch", f'{_VARIABLE} = "{settings}"', f"{failure.allocator_setter}({_VARIABLE})"

    title = "Turn on torch's `expandable_segments` in this kernel, which lets it join the free pieces"
    fix = offer(title, leaves_the_notebook_alone(), run="\n".join([*code(is_on=True), FREE]))
    failed = failed_cell(evidence)
    if failed is None or failed.execution_count is None:
        return fix
    fix = replace(fix, rerun=(failed.execution_count,), remark=what_is_repeated(evidence, failed))
    return evidence.trials.note(fix, first=code(is_on=True), undo=code(is_on=False))


RULE = Rule(CODE, check, GAPS, order=78, while_running=False)
