"""`estimate()` and `largest_batch()`: the planner, with the notebook's settings. The first call imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jupyter_gpumem.shell.ipython_compat import running_shell

if TYPE_CHECKING:
    from jupyter_gpumem.planner.plan import Plan
    from jupyter_gpumem.planner.result import Estimate


def estimate(
    step: Callable[..., Any],
    *,
    model: Any,
    optimizer: Any = None,
    memory: int | str | None = None,
    target: str | None = None,
    measure: bool = False,
    **sizes: Any,
) -> Estimate:
    """The steady-state peak of zero_grad, forward, backward and the optimizer's step, weights included.

    `step(**sizes)` builds a batch and returns the loss. The model, the optimizer and the random state end as they
    began. The result shows as a table and a chart, and has the figure as `peak_bytes`.

    memory: the limit, such as "15GiB". By default, that of the device which the model is on.
    target: "cuda" predicts for an NVIDIA GPU, even on a machine that has none.
    measure: extrapolate from real runs of 2 and 3 samples, for a step that needs its data.
    """
    return _plan(step, model, optimizer, memory, target, measure).estimate(sizes)


def largest_batch(
    step: Callable[..., Any],
    *,
    model: Any,
    optimizer: Any = None,
    memory: int | str | None = None,
    target: str | None = None,
    measure: bool = False,
    **sizes: Any,
) -> int:
    """The largest `batch` at which `step(batch=..., **sizes)` trains within `memory`, or 0 if none does.

    The arguments are those of `estimate`.
    """
    return _plan(step, model, optimizer, memory, target, measure).largest_batch(sizes)


def _plan(step: Any, model: Any, optimizer: Any, memory: int | str | None, target: str | None, measure: bool) -> Plan:
    if "torch" not in sys.modules:
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    from jupyter_gpumem.planner.plan import Plan

    return Plan(step, model, optimizer, memory, target, measure, _configured_ram_limit())


def _configured_ram_limit() -> int | None:
    """What `%config GpuMem.ram_limit` has set, if the extension is loaded."""
    if running_shell() is None:
        return None
    from jupyter_gpumem.shell import extension

    loaded = extension.current()
    return loaded.recorder.options.ram_limit if loaded else None
