"""The list of a user's kernels."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.model.evidence import Process
from jupyter_gpumem.model.masking import escaped
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.render.wording.tables import Table

_STOPPING = (
    "A kernel keeps its memory after its tab is closed. Shut it down under Running Terminals and Kernels,"
    " or with Kernel, Shut Down Kernel in its notebook."
)


def kernel_parts(kernels: Sequence[Process], own_pid: int, *, has_gpu: bool) -> list[str | Table]:
    if not kernels:
        return ["No Jupyter kernel of yours is running on this machine."]
    header = ("Notebook", "Process", "RAM", "GPU") if has_gpu else ("Notebook", "Process", "RAM")
    rows = [_row(kernel, own_pid)[: len(header)] for kernel in kernels]
    parts: list[str | Table] = [Table(header, rows, numeric=(1, 2, 3))]
    if not has_gpu:
        parts.append("GPU memory is not shown, since NVIDIA's driver does not tell it here.")
    if any(kernel.pid != own_pid for kernel in kernels):
        parts.append(_STOPPING)
    return parts


def _row(kernel: Process, own_pid: int) -> tuple[str, ...]:
    name = escaped(kernel.name or "unknown").replace("`", "'")
    if kernel.pid == own_pid:
        name += " (this one)"
    on_gpu = "none" if kernel.gpu_bytes == 0 else format_size(kernel.gpu_bytes)
    return name, str(kernel.pid), format_size(kernel.ram_bytes), on_gpu
