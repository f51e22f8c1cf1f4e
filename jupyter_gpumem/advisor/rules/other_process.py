"""The device ran out of memory because another process holds much of it.

## Why it costs memory

A kernel keeps its GPU memory until it is shut down. Closing a notebook's tab does not do that, and on a shared machine
other people's jobs use the same card.

## Example

Two notebooks each load a model on `cuda:0`. The second one fails with most of its own memory unused.

## Fix

The finding names the largest of them. `%gpumem kernels` lists all your kernels, and `!nvidia-smi` every process. Shut
down the kernels that you no longer need, in JupyterLab under "Running Terminals and Kernels", or choose another card
with `CUDA_VISIBLE_DEVICES`.

## When results change

They do not.

## False alarms

In a container NVML may not tell this process from the others. The figure then includes this process's own CUDA
context, so it is reported only when it is far larger than a context can be. With TensorFlow or JAX in the same
kernel it is not reported there at all, since each of them reserves most of the card.
"""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.account import LARGEST_CONTEXT_BYTES
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.phrases import listed
from jupyter_gpumem.advisor.proof.commands import leaves_the_notebook_alone
from jupyter_gpumem.advisor.proof.conditions import offer
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.model.evidence import Process
from jupyter_gpumem.model.masking import escaped
from jupyter_gpumem.model.report import Finding, Usage
from jupyter_gpumem.model.sizes import format_size

CODE = "other-process"

_MOST_NAMED = 3
_LEAST_SHARE = 0.2  # of the card


def check(evidence: Evidence) -> Iterator[Claim]:
    failure, device = evidence.snapshot.failure, evidence.failed_device
    usage = evidence.memory.get(device or "")
    if failure is None or device is None or usage is None or usage.limit_source != "device" or not usage.device_total:
        return
    size = _bytes_of_others(usage)
    if size is None or size < max(failure.requested_bytes or 0, _LEAST_SHARE * usage.device_total):
        return
    hedge = "at least " if usage.other_processes is None else ""
    message = f"Other processes hold {hedge}{format_size(size)} of the {format_size(usage.device_total)} on {device}"
    if processes := evidence.snapshot.neighbours[:_MOST_NAMED]:
        message += f": {listed([_named(process) for process in processes])}"
    title = (
        "Shut down the kernels that you no longer need, or choose another card;"
        " `%gpumem kernels` lists yours, and `!nvidia-smi` all processes"
    )
    finding = Finding(
        CODE,
        "warning",
        message,
        why="Another notebook or job uses the same card, and a kernel keeps its memory until it is shut down.",
        bytes=size,
        device=device,
        fixes=(offer(title, leaves_the_notebook_alone()),),
        standing=False,
    )
    yield Claim(finding)


def _bytes_of_others(usage: Usage) -> int | None:
    """Where NVML does not tell this process from the others, it is a lower bound."""
    if usage.other_processes is not None:
        return usage.other_processes
    if usage.shared_with or usage.device_used is None or usage.reserved is None:
        return None
    return usage.device_used - usage.reserved - LARGEST_CONTEXT_BYTES


def _named(process: Process) -> str:
    name = escaped(process.name or "").replace("`", "'")
    if not name:
        who = "a kernel of yours" if process.is_kernel else "a program"
    elif process.is_kernel:
        who = f"the notebook {name}"
    else:
        who = name
    return f"{who} (process {process.pid}, {format_size(process.gpu_bytes)})"


RULE = Rule(CODE, check, Cause("other-process"), order=70, while_running=False)
