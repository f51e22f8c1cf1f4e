"""The predicted peak of a step or a job. Sizes are bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, astuple, dataclass
from typing import Any

from jupyter_gpumem.model.plain import to_plain
from jupyter_gpumem.model.report import Activation, Breakdown


@dataclass(frozen=True, slots=True)
class Budget:
    limit_bytes: int
    usable_bytes: int  # the limit less what the step cannot have: the CUDA context, other tensors and programs
    source: str
    card: str = ""  # its name, where that is known
    cards: int = 1  # each of which has this budget


def as_many(cards: int) -> str:
    """Goes after the name of another card."""
    return "" if cards == 1 else f", if you have {cards} of them"


@dataclass(frozen=True, slots=True)
class Point:
    batch: int
    peak_bytes: int


@dataclass(frozen=True, slots=True)
class ModuleShare:
    """What one module has at the peak, or all the repeats of one layer together."""

    name: str  # `*` stands for the number of a repeated layer
    count: int
    parts: Breakdown

    @property
    def bytes(self) -> int:
        return sum(self.sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Weights, gradients, optimizer, activations and the rest."""
        return tuple(size or 0 for size in astuple(self.parts))


@dataclass(frozen=True, slots=True)
class Way:
    """One or more savings that lower the peak."""

    kind: str  # their names in the table of switches, joined with "+"
    title: str
    how: str  # code stands between backticks; where the peak is unknown, this says why
    _: KW_ONLY
    peak_bytes: int | None = None
    fits: bool | None = None
    tight: bool = False
    cost: str = ""
    computed: bool = False  # the peak is worked out from the trace of another way
    trainer_code: str = ""
    torch_code: str = ""


@dataclass(frozen=True)
class Prediction:
    peak_bytes: int
    device: str  # `ram`, a device of this machine, or `cuda` for a card that is only planned for
    sizes: Mapping[str, str]
    _: KW_ONLY
    phase: str  # where the peak lies: forward, backward, optimizer, prompt or token
    breakdown: Breakdown
    activations: tuple[Activation, ...] = ()
    batch: int | None = None
    budget: Budget | None = None
    fits: bool | None = None
    largest_batch: int | None = None
    largest_length: int | None = None  # at this batch
    curve: tuple[Point, ...] = ()
    ways: tuple[Way, ...] = ()
    measured: bool = False
    notes: tuple[str, ...] = ()
    job: str = "One step"
    tight: bool = False  # it fits, with little to spare
    room_bytes: int | None = None  # the peak up to which a batch fits
    modules: tuple[ModuleShare, ...] = ()
    smallest_card: str | None = None  # that holds the job as it was asked for
    advice: str = ""  # on the ways as a whole

    def to_dict(self) -> dict[str, Any]:
        return dict(to_plain(self))
