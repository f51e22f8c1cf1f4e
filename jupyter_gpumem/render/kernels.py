"""The list of a user's kernels."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.model.evidence import Process
from jupyter_gpumem.model.masking import escaped
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.render.wording import Table

_STOPPING = (
    "A kernel keeps its memory after its tab is closed. Shut it down under Running Terminals and Kernels,"
    " or with Kernel, Shut Down Kernel in its notebook."
)


def kernel_parts(kernels: Sequence[Process], own_pid: int, has_gpu: bool) -> list[str | Table]:
    if not kernels:
        return ["No Jupyter kernel of yours is running on this machine."]
    rows: list[tuple[str, ...]] = [
        (
            escaped(kernel.name or "unknown").replace("`", "'") + " (this one)" * (kernel.pid == own_pid),
            str(kernel.pid),
            format_size(kernel.ram_bytes),
            format_size(kernel.gpu_bytes) if kernel.gpu_bytes != 0 else "none",
        )[: 3 + has_gpu]
        for kernel in kernels
    ]
    parts: list[str | Table] = [Table(("Notebook", "Process", "RAM", "GPU")[: 3 + has_gpu], rows, (1, 2, 3))]
    if not has_gpu:
        parts.append("GPU memory is not shown, since NVIDIA's driver does not tell it here.")
    return parts + [_STOPPING] * any(kernel.pid != own_pid for kernel in kernels)
