"""When each block of memory of a step is taken and given back. Numbers only."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from jupyter_gpumem.model.estimate import ModuleShare
from jupyter_gpumem.model.report import Activation, Breakdown

Role = Literal["parameters", "gradients", "optimizer", "activations", "other"]
NEVER = math.inf
ALLOWANCE = "allowance"  # the operation of a block that is assumed, not traced
LAST_OUTPUTS = "the last step's outputs"
MARK = "mark"  # the operation of an empty block, which only notes a moment
_OF_THE_WEIGHTS = ("parameters", "gradients")


class ModulePlace(NamedTuple):
    """A module, or all the repeats of one layer."""

    name: str
    repeats: int = 1
    path: str = ""  # of this very module, as `named_modules` has it


def enclosing(place: ModulePlace, paths: Container[str]) -> str | None:
    """The one among the paths that is this module's, or that of the nearest module around it."""
    path = place.path
    while path and path not in paths:
        path = path.rpartition(".")[0]
    return path or None


OUTSIDE, UPDATE = ModulePlace("(outside the modules)"), ModulePlace("(the optimizer's step)")


@dataclass(slots=True)
class Block:
    size_bytes: int
    role: Role
    phase: str = ""
    born: float = 0
    died: float = NEVER
    operation: str = ""
    shape: tuple[int, ...] = ()
    place: ModulePlace = OUTSIDE
    tensor: int = 0  # the id of a weight or a buffer
    is_output: bool = False  # a variable of the loop keeps it until the next forward pass has ended

    def resized(self, size_bytes: int, shape: tuple[int, ...]) -> Block:
        """A search makes many thousands of these. Keywords take three times as long, and `replace` five times."""
        return Block(
            size_bytes,
            self.role,
            self.phase,
            self.born,
            self.died,
            self.operation,
            shape,
            self.place,
            self.tensor,
            self.is_output,
        )


def events(blocks: Sequence[Block]) -> Iterator[tuple[int, bool]]:
    """Each block's index in the order of time, with True when it is taken and False when it is given back."""
    moments = [(block.born, index, True) for index, block in enumerate(blocks)]
    moments += [(block.died, index, False) for index, block in enumerate(blocks) if block.died != NEVER]
    return ((index, taken) for _, index, taken in sorted(moments))


def highest(blocks: Sequence[Block]) -> tuple[int, Block | None]:
    """The peak, and the block whose birth reaches it."""
    live = peak = 0
    last = None
    for index, taken in events(blocks):
        live += blocks[index].size_bytes if taken else -blocks[index].size_bytes
        if live > peak:
            peak, last = live, blocks[index]
    return peak, last


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedStep:
    """zero_grad, forward, backward and the optimizer's step, in the steady state."""

    resident: Sequence[Block]  # weights and buffers
    passes: Sequence[Block]  # forward and backward; the gradients outlive them
    state: Sequence[Block] = ()  # the optimizer's
    update: Sequence[Block] = ()  # scratch of the optimizer's step
    workspaces: Sequence[Block] = ()  # born in the first step, and kept
    trained: frozenset[int] = frozenset()  # the ids of the weights that get a gradient
    accumulates: bool = False  # the passes run several times for each update
    other_cards: Sequence[TracedStep] = ()  # their parts of the step, where a model is divided among several

    @cached_property
    def _parts(self) -> list[TracedStep]:
        return [replace(card, accumulates=self.accumulates, other_cards=()) for card in (self, *self.other_cards)]

    def cards(self) -> list[TracedStep]:
        """Each card's part of the step."""
        return self._parts if self.other_cards else [self]

    def blocks(self) -> list[Block]:
        end = max((block.born if block.died == NEVER else block.died for block in self.passes), default=0) + 1
        update = [replace(block, born=block.born + end, died=block.died + end) for block in self.update]
        kept = [replace(block, born=0) for block in (*self.state, *self.workspaces)]
        outputs = (block for block in self.passes if block.is_output)
        kept += [replace(output, born=0, died=self.end_of_forward, operation=LAST_OUTPUTS) for output in outputs]
        if not self.accumulates:
            return [*self.resident, *kept, *self.passes, *update]
        kept += [replace(block, born=0) for block in self.passes if block.role == "gradients"]
        return [*self.resident, *kept, *self.later_passes(), *update]

    @cached_property
    def end_of_forward(self) -> float:
        return max((block.born for block in self.passes if block.phase == "forward"), default=0) + 0.1

    def later_passes(self) -> list[Block]:
        """When the gradients of an earlier batch are still there, and the new ones are added to them."""
        return [
            replace(block, role="other", died=block.born + 0.5) if block.role == "gradients" else block
            for block in self.passes
        ]

    @cached_property
    def peak_bytes(self) -> int:
        """Of the fullest card."""
        return max(card.peak_bytes for card in self._parts) if self.other_cards else highest(self.blocks())[0]

    @property
    def standing_bytes(self) -> int:
        """What does not grow with the batch: the weights, their gradients, and all that the optimizer takes."""
        gradients = (block for block in self.passes if block.role == "gradients")
        return sum(block.size_bytes for block in (*self.resident, *self.state, *gradients)) + highest(self.update)[0]

    @property
    def traced_peak_bytes(self) -> int:
        """Without the allowances."""
        return highest([block for block in self.blocks() if block.operation != ALLOWANCE])[0]

    def at_peak(self) -> StepPeak:
        blocks = max(self.cards(), key=lambda card: card.peak_bytes).blocks()
        last = highest(blocks)[1]
        live = [block for block in blocks if last and block.born <= last.born < block.died]
        groups: Counter[tuple[str, tuple[int, ...]]] = Counter()
        places = defaultdict(list)
        for block in live:
            places[block.place.name, block.place.repeats].append(block)
            if block.role == "activations":
                groups[block.operation, block.shape] += block.size_bytes
        modules = (ModuleShare(*place, _breakdown(some)) for place, some in places.items())
        return StepPeak(
            phase=(last and last.phase) or "forward",
            breakdown=_breakdown(live),
            activations=tuple(Activation(operation, size, shape) for (operation, shape), size in groups.most_common(5)),
            modules=tuple(sorted((module for module in modules if module.bytes), key=lambda module: -module.bytes)),
        )


class StepPeak(NamedTuple):
    phase: str
    breakdown: Breakdown
    activations: tuple[Activation, ...]  # the largest, by operation and shape
    modules: tuple[ModuleShare, ...]


def _breakdown(blocks: Iterable[Block]) -> Breakdown:
    parts: dict[str, int] = {"other": 0}
    for block in blocks:
        parts[block.role] = parts.get(block.role, 0) + block.size_bytes
    return Breakdown(**parts)


def extrapolate(near: tuple[int, TracedStep], far: tuple[int, TracedStep], batch: int) -> TracedStep:
    """The step at `batch`, from the steps at two other batch sizes."""
    (near_batch, near_step), (far_batch, far_step) = near, far
    pairs = zip(near_step.other_cards, far_step.other_cards, strict=True)
    other_cards = [extrapolate((near_batch, one), (far_batch, other), batch) for one, other in pairs]

    def scale(at_near: int, at_far: int) -> int:
        if at_near and at_near * far_batch**2 == at_far * near_batch**2:  # each sample against each other one
            return at_near * batch**2 // near_batch**2
        return max(0, at_near + (at_far - at_near) * (batch - near_batch) // (far_batch - near_batch))

    if _outline(near_step.passes) == _outline(far_step.passes):
        passes = [
            a
            if a.size_bytes == b.size_bytes
            else a.resized(scale(a.size_bytes, b.size_bytes), tuple(map(scale, a.shape, b.shape)))
            for a, b in zip(near_step.passes, far_step.passes, strict=True)
        ]
        return replace(near_step, passes=passes, other_cards=other_cards)

    # The operations differ, as in a loop over the samples, so only the totals can be compared.
    def transient_bytes(step: TracedStep) -> int:
        return highest([block for block in step.passes if block.role not in _OF_THE_WEIGHTS])[0]

    factor = scale(transient_bytes(near_step), transient_bytes(far_step)) / max(1, transient_bytes(near_step))
    passes = [
        block if block.role in _OF_THE_WEIGHTS else block.resized(round(block.size_bytes * factor), ())
        for block in near_step.passes
    ]
    return replace(near_step, passes=passes, other_cards=other_cards)


def rescaled(step: TracedStep, prime: int, batch: int) -> TracedStep:
    """The step at `batch`, from one at a large prime that divides only the sizes which grow with the batch."""

    def scale(size: int) -> int:
        return scale(size // prime) * batch if size and size % prime == 0 else size

    def scaled(block: Block) -> Block:
        shape = tuple(map(scale, block.shape))
        if block.size_bytes % prime and shape != block.shape:  # its rows are padded, except for the last
            return block.resized(block.size_bytes * math.prod(shape) // math.prod(block.shape), shape)
        return block.resized(scale(block.size_bytes), shape)

    return replace(step, passes=list(map(scaled, step.passes)))


def _outline(blocks: Iterable[Block]) -> list[str]:
    return [block.operation for block in blocks]
