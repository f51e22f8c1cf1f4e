"""`%gpumem kernels`: which notebook has the memory."""

from __future__ import annotations

import os

from jupyter_gpumem.probes.kernels import kernels
from jupyter_gpumem.render.kernels import kernel_parts
from jupyter_gpumem.render.wording.tables import Table
from jupyter_gpumem.shell.command import Command, Context, no_arguments
from jupyter_gpumem.shell.output.show import show_parts


def run(context: Context, words: list[str]) -> None:
    no_arguments("kernels", words)
    show_parts(context.typed_keys, *listing(context))


def listing(context: Context) -> list[str | Table]:
    on_gpu = context.recorder.devices.processes()
    return kernel_parts(kernels(on_gpu), os.getpid(), has_gpu=on_gpu is not None)


COMMAND = Command(
    name="kernels", usage="", summary="Your kernels on this machine, with their RAM and GPU memory", run=run
)
