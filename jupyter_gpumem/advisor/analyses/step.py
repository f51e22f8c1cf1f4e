"""The step that ran out of memory: its model, its batch, and what it would have needed to reach its end."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from jupyter_gpumem.advisor.analyses.batch_sizes import BatchSize, batch_sizes
from jupyter_gpumem.advisor.analyses.evidence import Evidence, once
from jupyter_gpumem.advisor.analyses.failure import calling_stop, operations_at, stops
from jupyter_gpumem.advisor.shapes.evaluation import Operation
from jupyter_gpumem.advisor.source.syntax import names_in
from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.facts.jobs import Call, Generation, Training
from jupyter_gpumem.model.facts.values import Array, Lengths, Loader, Model, Optimizer, Shape, Trainer
from jupyter_gpumem.model.report import Breakdown
from jupyter_gpumem.model.sizes import median
from jupyter_gpumem.sizing import steps
from jupyter_gpumem.sizing.weights import Standing, for_training

Kind = TypeVar("Kind")

FULL_SHARE = 0.97  # of a device, that tensors can fill

_FLOAT_BYTES = 4


@dataclass(frozen=True, eq=False)
class Step:
    device: str
    limit: int
    model: Model | None
    optimizer: Optimizer | None
    trainer: Trainer | None
    trains: bool
    shape: Shape  # of its first input; empty if that is not known
    axis: int | None  # of the batch; None if the input is not one
    setting: BatchSize | None  # where the source sets that
    lengths: Lengths | None
    held: int  # when it failed: all that does not grow with the batch
    reached: int  # and all that does, with the request
    whole: float  # what that would have come to
    to_come: int  # gradients and optimizer state that did not exist yet
    others: int  # the part of `held` that is not this model's

    @property
    def batch(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def room(self) -> int:
        """For what grows with the batch."""
        return self.limit - self.held - self.to_come

    @property
    def shortfall(self) -> int:
        return max(1, round(self.held + self.to_come + self.whole - FULL_SHARE * self.limit))

    @property
    def standing(self) -> Standing:
        if self.model is None:
            return Standing(0)
        return for_training(self.model, self.optimizer) if self.trains else Standing(self.model.bytes)

    def batch_for(self, room: float) -> int | None:
        return steps.batch_that_fits(self.batch, room * steps.USABLE_SHARE, self.whole, divides=self.trains)


@once
def failed_step(evidence: Evidence) -> Step | None:
    """None unless a model was at work."""
    snapshot, facts, device = evidence.snapshot, evidence.facts, evidence.failed_device
    usage, failure = evidence.memory.get(device or ""), snapshot.failure
    if failure is None or device is None or usage is None or usage.after is None or facts.phase == "loading":
        return None
    trainer = facts.job.trainer if isinstance(facts.job, Training) else None
    call, forward = _call(evidence), snapshot.forward
    model = (trainer and trainer.model) or (call and call.model) or _model_of_scan(snapshot)
    parts, seen = snapshot.breakdown.get(device, Breakdown()), _own_bytes(evidence, device, usage.after)
    trains = trainer is not None or facts.phase in ("backward", "optimizer") or _builds_graph(evidence, model)
    if not (facts.phase or forward or trainer or (trains and (call or 10 * seen >= usage.after))):
        return None
    model = model or max(_described(evidence, Model), key=lambda it: it.bytes, default=None)
    held = usage.after - seen
    if model and model.on and device not in model.on:  # Lightning moves it off the device after an error
        held += model.bytes
        parts = replace(parts, parameters=parts.parameters + model.bytes)
    requested = failure.requested_bytes or 0
    reached = max(seen, (failure.allocated_bytes or 0) - held - earlier_traceback_bytes(evidence)) + requested
    inputs = call.inputs if call else ()
    shape = inputs[0].shape if inputs else forward.input_shape if forward else snapshot.first_input or ()
    axis, setting = _batch_axis(evidence, shape, inputs, model)
    optimizer = (trainer and trainer.optimizer) or _optimizer(evidence, parts, model)
    standing = for_training(model, optimizer) if model and trains else Standing(model.bytes if model else 0)
    lengths = (trainer and trainer.lengths) or _lengths(evidence)
    own = min(parts.parameters, standing.weights) + (parts.gradients or 0) + parts.optimizer
    step = Step(
        device,
        usage.limit or 0,
        model,
        optimizer,
        trainer,
        trains,
        shape,
        axis,
        setting,
        lengths,
        held,
        reached,
        reached,
        to_come=max(0, standing.gradients - (parts.gradients or 0)) + max(0, standing.state - parts.optimizer),
        others=max(0, held - own),
    )
    return replace(step, whole=_whole(evidence, step, takes_ids=bool(inputs) and not inputs[0].is_floating))


def earlier_traceback_bytes(evidence: Evidence) -> int:
    """What the error before this one held while the cell ran. It was let go when this one took its place."""
    previous = evidence.previous if evidence.cell.status == "oom" else None
    frames = [at for at, it in enumerate(previous.holdings) if it.root.kind == "traceback"] if previous else []
    return previous.exclusive_amounts(frames).get(evidence.failed_device or "", 0) if previous else 0


def growing_bytes(snapshot: Snapshot, device: str) -> int:
    """Of what a scan saw, the part that belongs to the step under way."""
    in_flight = (it for it in snapshot.holdings if it.root.kind in ("temporary", "traceback"))
    unnamed = sum(it.owned.get(device, 0) for it in in_flight if not it.is_model and it.kind not in snapshot.optimizers)
    return max(snapshot.breakdown.get(device, Breakdown()).activations or 0, unnamed)


def projected_bytes(snapshot: Snapshot, shape: Shape, trains: bool, reached: int, requested: int) -> float:
    """What a step needs by its end, from how far it has come."""
    forward = snapshot.forward
    widths = forward.widths if forward else ()
    rows = math.prod(shape if forward and forward.takes_ids else shape[:-1])
    widest = rows * max(widths, default=0) * _FLOAT_BYTES * (0 not in widths)
    widest = max(requested, snapshot.largest_saved_bytes, widest)
    if not trains:
        # A functional Keras model keeps every layer's output until its call returns.
        outputs = rows * sum(widths) * _FLOAT_BYTES if forward and forward.is_keras else 0
        return max(1.5 * reached, 3 * widest + outputs)
    done, ahead = widths[: snapshot.layers_done + 1], widths[snapshot.layers_done + 1 :]
    if 0 in widths:  # convolutions, whose output size we cannot tell from their weights
        rest = reached * len(ahead) / len(done)
    else:
        # A vocabulary's layer keeps its scores and their softmax. Any other is taken to cost as those before it did.
        wide = 8 * median(widths) if widths else 0
        rest = sum(2 * rows * it * _FLOAT_BYTES if it > wide else reached * it / sum(done) for it in ahead)
    return reached + rest + 2 * widest  # backward has two gradients in flight


def model_call(evidence: Evidence) -> Operation | None:
    """In the source: the last call of a model with weights, up to the statement that failed."""
    stop = calling_stop(evidence)
    operations = operations_at(evidence, stop, with_earlier=True) if stop else []
    return next((it for it in reversed(operations) if it.model and it.model.parameters), None)


def _call(evidence: Evidence) -> Call | None:
    """In a backward pass the model's frames are gone, or are those of one checkpointed layer."""
    facts, job = evidence.facts, evidence.facts.job
    if isinstance(job, Training) and job.trainer.model and job.inputs:
        return Call(job.trainer.model, job.inputs)
    if isinstance(job, Generation):
        return Call(job.model, (Array((job.prompts, job.prompt_tokens), "int64", 8),))
    if facts.phase == "forward" and facts.outermost:
        return facts.outermost
    found = model_call(evidence)
    return Call(found.model, tuple(it for _, it in found.operands)) if found and found.model else None


def _model_of_scan(snapshot: Snapshot) -> Model | None:
    forward = snapshot.forward
    if forward is None:
        return None
    return Model(forward.model, bytes=forward.weight_bytes, trainable_bytes=forward.trainable_bytes)


def _own_bytes(evidence: Evidence, device: str, in_use: int) -> int:
    snapshot = evidence.snapshot
    parts = snapshot.breakdown.get(device, Breakdown())
    leaked = snapshot.graph_amounts([at for at in evidence.explained if not snapshot.holdings[at].root.is_pin])
    most = in_use - parts.parameters - (parts.gradients or 0) - parts.optimizer - leaked.get(device, 0)
    return max(0, min(most, growing_bytes(snapshot, device)))


def _builds_graph(evidence: Evidence, model: Model | None) -> bool:
    """An operation that fails takes its own graph with it, so the source is asked too."""
    snapshot, stop = evidence.snapshot, calling_stop(evidence)
    if evidence.facts.job is not None:
        return False
    place = evidence.program.record.places.get(stop.statement) if stop else None
    if place and place.no_grad:
        return False
    if snapshot.layers_done > 0 or snapshot.first_input is not None:
        return True
    return bool(model and model.trainable_bytes and place and place.stmt in evidence.program.training_statements)


def _described(evidence: Evidence, kind: type[Kind]) -> list[Kind]:
    return [it for frame in evidence.facts.frames for it in frame.values() if isinstance(it, kind)]


def _optimizer(evidence: Evidence, parts: Breakdown, model: Model | None) -> Optimizer | None:
    if found := max(_described(evidence, Optimizer), key=lambda it: it.weight_bytes, default=None):
        return found
    snapshot = evidence.snapshot
    trained = min(parts.parameters, snapshot.optimized_bytes) or (model.trainable_bytes if model else 0)
    options = [Optimizer(it, trained) for it in sorted(snapshot.optimizers)]
    return max(options, key=lambda it: for_training(Model(""), it).state, default=None)


def _lengths(evidence: Evidence) -> Lengths | None:
    """Of the samples in the loader that the failed loop goes through."""
    for stop in reversed(stops(evidence)):
        loaders = (stop.variables.get(it) for it in sorted(names_in(stop.loop.iter))) if stop.loop else ()
        if loader := next((it for it in loaders if isinstance(it, Loader)), None):
            return loader.lengths
    return None


def _batch_axis(
    evidence: Evidence, shape: Shape, inputs: tuple[Array, ...], model: Model | None
) -> tuple[int | None, BatchSize | None]:
    """The axis whose size the source sets. Without one, the first, or the second where the model takes time first."""
    if not shape or any(it.is_sparse or _is_edge_list(it, shape) for it in inputs[1:]):
        return None, None
    layer = evidence.facts.innermost
    takes_time_first = layer is None or (layer.model.is_time_first and layer.inputs[0].shape[:2] == shape[:2])
    is_time_first = bool(model and model.is_time_first and takes_time_first and len(shape) > 1)
    axes = [1, 0] if is_time_first else [0, 1][: len(shape)]
    sizes = batch_sizes(evidence) if stops(evidence) else []
    found = next(((at, it) for at in axes for it in sizes if it.size == shape[at]), None)
    # A data set that is smaller than its batch size comes as one batch.
    return found or (axes[0], next((it for it in sizes[:1] if it.size > shape[axes[0]] > 1), None))


def _is_edge_list(array: Array, nodes: Shape) -> bool:
    """The rows of a graph's nodes refer to each other, and so are no batch."""
    return not array.is_floating and len(array.shape) == 2 and 2 in array.shape and nodes[0] not in array.shape


def _whole(evidence: Evidence, step: Step, takes_ids: bool) -> float:
    snapshot, model, shape, failure = evidence.snapshot, step.model, step.shape, evidence.snapshot.failure
    requested = (failure and failure.requested_bytes) or 0
    is_padded = step.lengths and step.axis is not None and len(shape) > 1 and step.lengths.median < step.lengths.longest
    longer = (
        max(1, step.lengths.longest / shape[1 - step.axis])
        if is_padded and step.lengths and step.axis is not None
        else 1
    )
    if evidence.facts.phase == "optimizer":  # the activations are gone, and did fit
        measured = 0.0
    elif model and model.transformer and takes_ids and len(shape) == 2:
        measured = step.reached + requested
    else:
        measured = projected_bytes(snapshot, shape, step.trains, step.reached, requested)
    if model and model.transformer and takes_ids and len(shape) == 2:
        is_mixed = bool(step.trainer and step.trainer.is_mixed) or any(
            "autocast" in it.code.text for it in snapshot.stack
        )
        return max(
            measured * longer, steps.transformer_step(model, shape[0], round(shape[1] * longer), step.trains, is_mixed)
        )
    is_recurrent = model and step.trains and len(shape) > 1 and measured
    return longer * max(measured, steps.recurrent_step(model, shape[0] * shape[1]) if model and is_recurrent else 0)
