"""What a row of the table is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.proof.conditions import Condition

# What was too large. Each rule asks for the rows that help with its own.
Need = Literal["batch", "graph", "sample", "model", "cache", "logits", "result", "pile"]

BATCH = "batch size"
VALIDATION_BATCH = "validation batch size"
PART = "rows at a time"  # of a batch that stays as it is


@dataclass(frozen=True, kw_only=True)
class LiveCode:
    """Code that changes the running kernel as an edit would have. The fields are those of a `Trial`."""

    first: Sequence[str] = ()
    undo: Sequence[str] = ()
    changed: Sequence[str] = ()
    release: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class AppliedSwitch:
    """A switch, as it applies to one failure."""

    title: str  # starts in lower case, so that two can be joined
    edit: Callable[[Draft], LiveCode | None] | None = (
        None  # it may raise CannotRewrite, and add conditions to the draft
    )
    conditions: Sequence[Condition] = ()  # without any, the fix says what its row says of the results
    example: str | None = None  # shown where there is no edit; None stands for the row's `written`
    needs_edit: bool = False  # it is left out where its edit cannot be written
    # Set if the batch may have to go down as well: the guess for it with the switch on, or 0 if even 1 looks too much.
    batch: int | None = None


@dataclass(frozen=True, kw_only=True)
class Lowering:
    """A switch that is a number. The other fields are those of a `Size`."""

    name: str
    failed: int
    most: int
    guess: int
    to: Callable[[int], AppliedSwitch]
    least: int = 1
    called: str = ""  # in the account of the tries, where that is not `name`


@dataclass(frozen=True, kw_only=True)
class Switch:
    name: str  # unique in the table, such as "checkpointing"
    library: str
    written: str  # an example of its code
    saves: str  # such as "the activations of all layers but one"
    cost: str  # a whole sentence, which also says what becomes of the results
    keeps_results: bool | None  # None where that depends on the code
    # Lower is tried first. Below 30: nearly free. Below 50: slower. From 50 on: other numbers. From 80 on: less work.
    order: int
    helps: tuple[Need, ...]
    offer: Callable[[Evidence], AppliedSwitch | Lowering | None]  # None where it does not apply, or is on already
