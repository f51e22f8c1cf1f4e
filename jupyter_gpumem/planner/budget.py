"""How much memory a step may take, and whether it stays within that."""

from __future__ import annotations

import psutil
import torch

from jupyter_gpumem.model.estimate import Budget
from jupyter_gpumem.model.sizes import MIB, format_size
from jupyter_gpumem.planner.tracing.allocator import runs_within
from jupyter_gpumem.planner.tracing.timeline import Step
from jupyter_gpumem.planner.tracing.tracer import Tracer
from jupyter_gpumem.probes.counters.limits import ram_limit

CARD_OVERHEAD_BYTES = 600 * MIB  # the driver's reserve and the CUDA context; real ones vary with the card
_SPARE = 0.02  # for scratch inside kernels, which no trace sees


def find_budget(tracer: Tracer, memory_bytes: int | None, ram_limit_bytes: int | None) -> Budget | None:
    if memory_bytes is not None:
        overhead = CARD_OVERHEAD_BYTES if tracer.for_cuda else 0
        source = f"a card of that size, less {format_size(overhead)} for CUDA itself" if overhead else "as given"
        return Budget(memory_bytes, max(0, memory_bytes - overhead), source)
    if tracer.device.type == "cuda":
        return _this_card(tracer)
    if tracer.as_cuda or tracer.device.type != "cpu":
        return None
    limit = ram_limit(ram_limit_bytes).bytes
    held, used = tracer.held_bytes(), psutil.Process().memory_info().rss
    usable = min(limit - max(0, used - held), psutil.virtual_memory().available + held)
    return Budget(limit, max(0, usable), "RAM, less what else is in use")


def _this_card(tracer: Tracer) -> Budget:
    device = tracer.device
    free, total = torch.cuda.mem_get_info(device)  # the model is there, so the context exists already
    with torch.cuda.device(device):  # torch 2.6 to 2.9 would leave that device the current one
        allowed = round(total * torch.cuda.get_per_process_memory_fraction(device))
    others = max(0, torch.cuda.memory_allocated(device) - tracer.held_bytes())
    usable = min(allowed, free + torch.cuda.memory_reserved(device)) - others
    return Budget(allowed, max(0, usable), f"{device}, less what else is in use")


def fits(step: Step, budget: Budget, *, on_cuda: bool) -> bool:
    if step.peak_bytes > budget.usable_bytes * (1 - _SPARE):
        return False
    # The gaps between tensors turn on details that no model has, so a layout that only just works is not trusted.
    rooms = int(budget.usable_bytes * (1 - _SPARE)), budget.usable_bytes
    return not on_cuda or all(runs_within(step, room, cold=cold) for room in rooms for cold in (True, False))
