"""What someone needs to know before they delete a group of variables."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.reads import CellUse
from jupyter_gpumem.advisor.analyses.training import trained_model
from jupyter_gpumem.advisor.phrases import listed
from jupyter_gpumem.model.sizes import format_seconds

_MOST_CELLS = 4
_LEAST_SECONDS = 0.1


def story(names: Sequence[str], all_listed: Collection[str], evidence: Evidence, history: Sequence[CellUse]) -> str:
    """`all_listed` are the names in every group that is offered."""
    sentences = [*_origin(names, evidence, history), _about_models(names, evidence, history)]
    sentences += [_about_copy(name, all_listed, evidence, history) for name in names]
    return " ".join(sentence for sentence in sentences if sentence)


def _origin(names: Sequence[str], evidence: Evidence, history: Sequence[CellUse]) -> list[str]:
    """Where they came from, what it would cost to get them back, and who has read them since."""
    made, filled, read = set[int](), set[int](), set[int]()
    for name in names:
        start = _made_in(name, history)
        if start:
            made.add(start)
        since = [use for use in history if use.count > start]
        filled.update(use.count for use in since if name in use.filled or _trains(use, name, evidence))
        read.update(use.count for use in since if name in use.read)
    filled -= made
    sentences, sources = [], made | filled
    if made:
        changed = f", and filled or changed in {_cells(filled)}" if filled else ""
        sentences.append(f"Made in {_cells(made)}{changed}{_took(sources, evidence)}.")
    elif filled:
        sentences.append(f"Filled or changed in {_cells(filled)}.")
    others = read - sources
    if others:
        sentences.append(f"Last read in cell [{max(read)}].")
    else:
        sentences.append("No other cell has read it." if sources else "No recorded cell has read it.")
    return sentences


def _made_in(name: str, history: Sequence[CellUse]) -> int:
    """0 if the source does not show it."""
    return next((use.count for use in reversed(history) if name in use.made), 0)


def _trains(use: CellUse, name: str, evidence: Evidence) -> bool:
    is_model = any(holding.has_model and holding.root.name == name for holding in evidence.snapshot.holdings)
    return is_model and name in use.read and use.count in evidence.trained_cells


def _cells(counts: Collection[int]) -> str:
    shown = [f"[{count}]" for count in sorted(counts)]
    if len(shown) > _MOST_CELLS:
        return f"{len(shown)} cells from {shown[0]} to {shown[-1]}"
    return f"cell {listed(shown)}"


def _took(counts: Collection[int], evidence: Evidence) -> str:
    """A cell that moved little memory has no recorded time."""
    seconds = [evidence.seconds[count] for count in counts if count in evidence.seconds]
    if not seconds:
        return ""
    if len(seconds) == len(counts):
        return f", which took {format_seconds(max(_LEAST_SECONDS, sum(seconds)))}"
    if sum(seconds) >= _LEAST_SECONDS:
        return f", which took at least {format_seconds(sum(seconds))}"
    return ""


def _about_models(names: Sequence[str], evidence: Evidence, history: Sequence[CellUse]) -> str:
    if trained := trained_model(names, evidence, history):
        return f"`{trained}` has been trained, so save it first."
    models = [
        holding
        for holding in evidence.snapshot.holdings
        if holding.has_model and holding.root.name in names and not holding.root.is_pin
    ]
    if not models:
        return ""
    return f"`{models[0].root.name}` holds a model's weights. If they come from training, save them first."


def _about_copy(name: str, all_listed: Collection[str], evidence: Evidence, history: Sequence[CellUse]) -> str:
    """Of equal variables, one counts as the original: one that stays if there is any, and else the oldest."""
    equal = {name, *evidence.snapshot.copies.get(name, ())}
    oldest_first = dict.fromkeys(variable for use in history for variable in use.made)
    order = {variable: position for position, variable in enumerate(oldest_first)}
    original = min(
        equal,
        key=lambda variable: (variable in all_listed, _made_in(variable, history), order.get(variable, 0), variable),
    )
    if original == name:
        return ""
    if original in all_listed:
        return f"`{name}` is an exact copy of `{original}`, so keep `{original}` if you need the values."
    return f"`{name}` is an exact copy of `{original}`, which stays."
