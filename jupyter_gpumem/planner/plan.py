"""From the user's arguments to a prediction."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from jupyter_gpumem.model.estimate import Point
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.model.sizes import format_size, parse_size
from jupyter_gpumem.planner.batches import MOST, Batches
from jupyter_gpumem.planner.budget import find_budget, fits
from jupyter_gpumem.planner.result import Estimate
from jupyter_gpumem.planner.tracing.timeline import Step
from jupyter_gpumem.planner.tracing.tracer import Tracer
from jupyter_gpumem.planner.ways import ways_out

_BATCH_NAMES = ("batch", "batch_size")
_POINTS = 12
_MOST_TRACED = 64  # where no batch size was asked for


class Plan:
    def __init__(
        self,
        step: Callable[..., Any],
        model: Any,
        optimizer: Any,
        memory: int | str | None,
        target: str | None,
        measure: bool,
        ram_limit_bytes: int | None = None,
    ) -> None:
        _check(step, model, optimizer, target)
        memory_bytes = None if memory is None else parse_size(memory)
        self.tracer = Tracer(step, model, optimizer, target, measure)
        self.budget = find_budget(self.tracer, memory_bytes, ram_limit_bytes)
        self.fits = partial(fits, budget=self.budget, on_cuda=self.tracer.for_cuda) if self.budget else None

    def largest_batch(self, sizes: dict[str, Any]) -> int:
        if self.fits is None:
            raise ValueError('There is no device here to take the limit from. Give its size, as in memory="15GiB".')
        if given := next((name for name in _BATCH_NAMES if name in sizes), None):
            raise TypeError(f"largest_batch() chooses {given} itself, so leave it out.")
        parameters = inspect.signature(self.tracer.step).parameters
        name = next((name for name in _BATCH_NAMES if name in parameters), "batch")
        _check_call(self.tracer.step, {**sizes, name: 1})
        batch = Batches(self.tracer, sizes, name).largest(self.fits, _MOST_TRACED)
        self.tracer.check_nothing_is_left()
        if batch is None:
            raise ValueError(
                f"The step's memory stops growing with {name}, so there is no largest. Does it use {name}?"
            )
        return batch

    def estimate(self, sizes: dict[str, Any]) -> Estimate:
        tracer = self.tracer
        _check_call(tracer.step, sizes)
        more: dict[str, Any] = {}
        if name := next((name for name in _BATCH_NAMES if name in sizes), None):
            batches, batch = Batches(tracer, sizes, name), _whole(name, sizes[name])
            step = batches.at(batch)
            more = self._around(batches, batch)
        else:
            step = tracer.trace(sizes)
        tracer.check_nothing_is_left()
        verdict = self.fits(step) if self.fits else None
        if self.budget and not verdict and step.traced_peak_bytes < min(step.peak_bytes, self.budget.usable_bytes):
            verdict = None  # only the allowance stands in the way
        if verdict and tracer.spread and not tracer.as_cuda:
            verdict = None  # the other devices were not traced
        phase, breakdown, activations = step.at_peak()
        return Estimate(
            peak_bytes=step.peak_bytes,
            device="cuda" if tracer.as_cuda else RAM if tracer.device.type == "cpu" else str(tracer.device),
            sizes={name: _brief(value) for name, value in sizes.items()},
            phase=phase,
            breakdown=breakdown,
            activations=activations[:5],
            budget=self.budget,
            fits=verdict,
            measured=tracer.measure,
            notes=tuple(self._notes(name, step)),
            **more,
        )

    def _around(self, batches: Batches, batch: int) -> dict[str, Any]:
        """The curve, the largest batch and the ways out."""
        try:
            largest = batches.largest(self.fits, max(4, 2 * batch)) if self.fits else None
            end = max(8, batch, largest or batch * 2) * 5 // 4
            marks = {1, batch, largest or 1, *(max(1, end * n // _POINTS) for n in range(1, _POINTS + 1))}
            curve = tuple(Point(mark, batches.near(mark).peak_bytes) for mark in sorted(marks))
        except Exception:  # the step runs at the user's batch size and not at ours, which takes nothing from its peak
            return {"batch": batch}
        ways = tuple(ways_out(batches, batch, self.fits))
        return {"batch": batch, "largest_batch": largest, "curve": curve, "ways": ways}

    def _notes(self, batch_name: str | None, step: Step) -> Iterator[str]:
        if self.tracer.spread and not self.tracer.as_cuda:
            yield f"The model is spread over several devices. This is {self.tracer.device}, which holds the most."
        if self.tracer.optimizer is None:
            yield "No optimizer was given, so its state and its step are left out."
        if not self.tracer.model.training and self.tracer.optimizer is not None:
            yield "The model is in eval mode. This plans for `model.train()`, in which dropout takes more."
        if (allowed := step.peak_bytes - step.traced_peak_bytes) > step.peak_bytes / 50:
            yield f"Of the peak, {format_size(allowed)} is an allowance for workspaces that cannot be traced."
        if self.budget is None:
            yield 'To see whether it fits, give the size of the card, as in `memory="15GiB"`.'
        if batch_name is None:
            yield "To compare batch sizes and ways out, let the step take `batch`."


def _check(step: object, model: object, optimizer: object, target: object) -> None:
    if not callable(step) or isinstance(step, torch.nn.Module):
        raise TypeError(f"step must be a function that builds a batch and returns the loss, not {type(step).__name__}.")
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if target not in (None, "cuda"):
        raise ValueError(f'target must be "cuda", or left out for the device of the model, not {target!r}.')
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("A TorchScript module cannot be traced. Pass the model that it was made from.")
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers whose size is not yet known. Run it once first.")


def _check_call(step: Callable[..., Any], sizes: dict[str, Any]) -> None:
    try:
        inspect.signature(step).bind(**sizes)
    except TypeError as error:
        raise TypeError(f"step cannot be called as step({', '.join(f'{n}=...' for n in sizes)}): {error}.") from None


def _whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= operator.index(value) <= MOST:
        raise ValueError(f"{name} must be a whole number from 1 to {MOST:,}, not {_brief(value)}.")
    return operator.index(value)


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else type(value).__name__
