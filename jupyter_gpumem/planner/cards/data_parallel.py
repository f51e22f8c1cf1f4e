"""DDP and FSDP: each card works on a batch of its own, so all cards hold the same.

The sharding is worked out from a trace on one card. Tracing it would need a default process group, and a process has
only one, which is the user's. The tests compare these figures with runs in torch's fake process group.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.planner.tracing.timeline import NEVER, Block, ModulePlace, TracedStep, enclosing

_BUCKETS = ModulePlace("(DDP's copy of the gradients)")
_SENT = ModulePlace("(DDP's first copy of the weights)")
_BROADCAST_BYTES = 250 * MIB  # DDP's `broadcast_bucket_size`
_GATHERED = ModulePlace("(FSDP's whole layers)")


def replicated(step: TracedStep, model: Any) -> TracedStep:
    """DDP sums the gradients in buckets of its own. Before the first step it sends all weights to the other cards."""
    size = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    sent = Block(_most_in_flight(model), "other", phase="forward", born=0.01, died=0.02, place=_SENT)
    return replace(step, resident=[*step.resident, Block(size, "other", place=_BUCKETS)], passes=[sent, *step.passes])


def _most_in_flight(model: Any) -> int:
    """The weights leave in flat copies, two at a time. With a small adapter, that can take more than a step."""
    copies = [0]
    for weight in model.parameters():
        if copies[-1] >= _BROADCAST_BYTES:
            copies.append(0)
        copies[-1] += weight.nbytes
    return max(map(sum, pairwise([0, *copies])))


@dataclass
class _Unit:
    """What FSDP gathers at once: a layer, or all that lies outside the layers."""

    weight_bytes: int = 0
    gradients: list[Block] = field(default_factory=list)
    moments: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # of its operations, by phase


def sharded(step: TracedStep, model: Any, cards: int) -> TracedStep:
    """As `fully_shard` does it, on each layer and then on the model."""

    def shard(block: Block) -> Block:
        return replace(block, size_bytes=-(-block.size_bytes // cards))

    paths = [path for path, module in model.named_modules() if type(module).__name__ in model._no_split_modules]
    root, layers = _Unit(), {path: _Unit() for path in paths}
    for block in step.resident:
        if block.role == "parameters":
            layers.get(enclosing(block.place, layers) or "", root).weight_bytes += block.size_bytes
    passes: list[Block] = []
    for block in step.passes:
        unit = layers.get(enclosing(block.place, layers) or "", root)
        unit.moments[block.phase].append(block.born)
        if block.role == "gradients":
            unit.gradients.append(block)
        else:
            passes.append(block)

    end = max(block.born if block.died == NEVER else block.died for block in step.passes) + 1
    passes += _forward(root, _in_order(layers, "forward"), step.end_of_forward, end)
    passes += _backward(root, _in_order(layers, "backward"), step.end_of_forward, end, cards)
    resident = [shard(block) if block.role == "parameters" else block for block in step.resident]
    state, update = list(map(shard, step.state)), list(map(shard, step.update))
    return replace(step, resident=resident, passes=passes, state=state, update=update)


def _in_order(layers: dict[str, _Unit], phase: str) -> list[_Unit]:
    active = [layer for layer in layers.values() if layer.moments[phase]]
    return sorted(active, key=lambda layer: layer.moments[phase][0])


def _gathered(size: int, phase: str, born: float, died: float) -> Block:
    return Block(size, "other", phase=phase, born=born, died=died, place=_GATHERED)


def _forward(root: _Unit, layers: list[_Unit], end_of_forward: float, end: float) -> Iterator[Block]:
    """Weights arrive in one flat buffer, and are copied out of it. It goes once the next one has been copied out."""
    starts = [layer.moments["forward"][0] for layer in layers] + [end_of_forward]
    yield _gathered(root.weight_bytes, "forward", 0.1, starts[0] - 0.05)
    yield _gathered(root.weight_bytes, "forward", 0.2, end)
    for layer, start, next_start in zip(layers, starts, starts[1:], strict=False):
        yield _gathered(layer.weight_bytes, "forward", start - 0.3, next_start - 0.05)
        yield _gathered(layer.weight_bytes, "forward", start - 0.2, layer.moments["forward"][-1] + 0.1)


def _backward(root: _Unit, layers: list[_Unit], start: float, end: float, cards: int) -> Iterator[Block]:
    """A layer's weights are fetched while the one before it works. Its gradients leave in one flat buffer."""
    ends = [layer.moments["backward"][-1] for layer in layers] + [end]
    fetched = start + 0.1
    for layer, its_end in zip(layers, ends, strict=False):
        its_start = layer.moments["backward"][0]
        yield _gathered(layer.weight_bytes, "backward", fetched, its_start - 0.2)
        yield _gathered(layer.weight_bytes, "backward", its_start - 0.3, its_end + 0.05)
        fetched = its_start - 0.1
    for unit, its_end, next_end in zip([*layers, root], ends, [*ends[1:], end + 1], strict=True):
        gradient_bytes = sum(gradient.size_bytes for gradient in unit.gradients)
        yield _gathered(gradient_bytes, "backward", its_end + 0.15, next_end + 0.1)
        for gradient in unit.gradients:
            yield replace(gradient, role="other", died=max(its_end, gradient.born) + 0.2, place=_GATHERED)
            yield replace(gradient, size_bytes=-(-gradient.size_bytes // cards), born=its_end + 0.3)
