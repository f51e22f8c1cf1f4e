"""Finds the combinations of savings that fit, with the least change first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, product
from typing import NamedTuple, Protocol

from jupyter_gpumem.model.estimate import Way
from jupyter_gpumem.planner.batches import BatchTraces, largest_within
from jupyter_gpumem.planner.budget import Room, smallest_card
from jupyter_gpumem.planner.savings import Savings, cost_of, in_order, rank, that_change_the_job
from jupyter_gpumem.planner.tracing.errors import TraceError
from jupyter_gpumem.planner.tracing.timeline import TracedStep

_ADD_UP_GRADIENTS = frozenset({"accumulation", "cached-loss"})
SPLITS = _ADD_UP_GRADIENTS | {"smaller-batch"}
_MOST = 3


class Subject(Protocol):
    """A step or a job that can be traced with savings."""

    batch: int
    is_real: bool  # a trace is a real run, and must stay small

    def options(self) -> Iterable[Savings]:
        """Each combination that makes sense."""

    def least_bytes(self, savings: Savings) -> int:
        """A lower bound that needs no trace."""

    def trace(self, savings: Savings, batch: int) -> TracedStep:
        """Raises TraceError where the savings do not work."""

    def describe(self, savings: Savings, part: int) -> Way:
        """Its title and its code."""


class SavingsTrial(NamedTuple):
    savings: Savings
    part: int  # the samples in one pass
    step: TracedStep


def combinations(*choices: Iterable[str]) -> Iterator[Savings]:
    """None or one from each choice. "a+b" stands for two savings that go together."""
    for picked in product(*(["", *choice] for choice in choices)):
        yield frozenset(kind for choice in picked for kind in choice.split("+") if kind)


def search(subject: Subject, room: Room, peak_bytes: int) -> list[SavingsTrial]:
    """A combination is left out if a part of it fits easily, or if it changes the job more than one that does."""
    trials: list[SavingsTrial] = []
    enough: list[Savings] = []  # the combinations that fit easily
    ranked = sorted(filter(None, subject.options()), key=rank)
    for changes, members in groupby(ranked, that_change_the_job):
        if _changes_too_much(changes, enough):
            continue
        family = [member for member in members if subject.least_bytes(member) <= room.bytes]
        if not _has_hope(subject, family, room):
            continue
        for savings in family:
            if _is_needless(savings, changes, enough):
                continue
            trial = _attempt(subject, savings, room)
            if trial is None or trial.step.peak_bytes >= 0.99 * peak_bytes:  # it could fit only by a lucky layout
                continue
            if room.fits_easily(trial.step):
                enough.append(savings)
                trials.append(trial)
            elif not trials and room.fits(trial.step):  # a tight way counts only as the least change of all
                trials.append(trial)
            if len(trials) == _MOST:
                return trials
    return trials


def _changes_too_much(changes: Savings, enough: list[Savings]) -> bool:
    """Whether a combination that fits easily changes the job no more than this."""
    if enough and "shortest" in changes:
        return True
    return any(that_change_the_job(fitting) <= changes for fitting in enough)


def _is_needless(savings: Savings, changes: Savings, enough: list[Savings]) -> bool:
    if any(fitting <= savings for fitting in enough):
        return True
    # Of the ways that change the job alike, the first is the one to take.
    return bool(changes) and any(that_change_the_job(fitting) == changes for fitting in enough)


def _has_hope(subject: Subject, family: list[Savings], room: Room) -> bool:
    """Whether all its savings together fit. Mixed precision copies the weights, so it can also take more."""

    def has_leaner(savings: Savings) -> bool:
        return any(savings < other and other - savings != {"mixed-precision"} for other in family)

    fullest = [savings for savings in family if not has_leaner(savings)]
    trials = (_attempt(subject, savings, None, part=1) for savings in fullest)
    # Where they cannot be traced together, some of them still may be.
    return any(trial is None or trial.step.peak_bytes <= room.bytes for trial in trials)


def _attempt(subject: Subject, savings: Savings, room: Room | None, part: int | None = None) -> SavingsTrial | None:
    try:
        return trial_of(subject, savings, room, part)
    except TraceError:
        return None


def trial_of(subject: Subject, savings: Savings, room: Room | None, part: int | None = None) -> SavingsTrial:
    batches = BatchTraces(partial(subject.trace, savings), is_real=subject.is_real)
    batch = subject.batch
    if not savings & SPLITS:
        return SavingsTrial(savings, batch, batches.at(batch))

    @cache
    def step(size: int) -> TracedStep:
        return replace(batches.near(size), accumulates=bool(savings & _ADD_UP_GRADIENTS))

    most = part or -(-batch // 2)
    try:
        if subject.is_real:
            batches.near(1)
        else:
            batches.at(1)
    except TraceError:  # batch norm refuses a single sample
        most = max(2, most)
    if most > 1:
        batches.at(batch)
    if room and most > 1:
        most = largest_within(step, room.easy_bytes, room.fits_easily, most) or 1
    # An even share, if one is near.
    part = next((size for size in range(most, most // 2, -1) if batch % size == 0), most)
    return SavingsTrial(savings, part, step(part))


def as_way(subject: Subject, trial: SavingsTrial, room: Room | None) -> Way:
    fits = room.fits(trial.step) if room else None
    return replace(
        subject.describe(trial.savings, trial.part),
        kind="+".join(in_order(trial.savings - {"shortest"})),
        peak_bytes=trial.step.peak_bytes,
        fits=fits,
        tight=bool(room and fits and not room.fits_easily(trial.step)),
        cost=cost_of(trial.savings),
    )


def last_resort(subject: Subject) -> tuple[SavingsTrial, str | None] | None:
    """Where nothing fits: the leanest combination that keeps the samples whole, and the smallest card for it."""
    options = [option for option in subject.options() if option and not option & {"shorter", "mixed-precision"}]
    options.sort(key=lambda savings: (subject.least_bytes(savings), -rank(savings)))
    for savings in options[:_MOST]:
        if trial := _attempt(subject, savings, None, part=1):
            return trial, smallest_card(trial.step)
    return None


def title_of(phrases: Iterable[str]) -> str:
    text = "; ".join(phrases)
    return text[:1].upper() + text[1:]


def accumulated(batch: int, part: int) -> str:
    return f"batch {part}, accumulated {-(-batch // part)} times"


def shortened(size: int, savings: Savings, *, is_side: bool) -> int:
    """An image's side stays a multiple of 32, which patches and strides divide."""
    if "shorter" not in savings:
        return size
    if is_side:
        side = size // 2 if "shortest" in savings else size * 3 // 4
        return side // 32 * 32 or max(1, side)
    return max(1, size // (4 if "shortest" in savings else 2))
