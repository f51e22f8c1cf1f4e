"""pyplot keeps figures that were never closed.

## Why it costs memory

pyplot remembers every figure until it is closed, whether or not you still have a variable for it. Each keeps its data
and, once it is drawn, a buffer of its pixels. `savefig` closes nothing. The inline backend closes all figures when the
cell ends, so there the cost shows as a peak.

## Example

```python
for name, image in images.items():
    fig, ax = plt.subplots()
    ax.imshow(image)
    fig.savefig(f"{name}.png")
```

## Fix

```python
    fig.savefig(f"{name}.png")
    fig.clear()
    plt.close(fig)
    gc.collect()
```

The inline backend keeps even a closed figure until the cell ends, so `clear()` drops its data first.
A closed figure is a cycle of references. Without `gc.collect()`, many of them wait for Python's next full collection.

`plt.close("all")` closes those that are open now.

## When results change

The files stay the same. The notebook does not show a figure that was closed first, so where a figure is neither saved
nor shown, the fix adds `plt.show()`.

## False alarms

Figures that are not saved may be open so as to be looked at. They give only a note, unless twenty are still open after
the cell. Fewer than eight give nothing.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import changed_roots
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.flow.program import is_running, locate
from jupyter_gpumem.advisor.flow.values import Call, Place, Value, freeze, upstream
from jupyter_gpumem.advisor.proof.conditions import Condition, doubt, offer
from jupyter_gpumem.advisor.proof.obstacles import all_is_followed, line_of
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule, recalled
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import assigned_in, last_name
from jupyter_gpumem.model.paths import FIGURES
from jupyter_gpumem.model.report import RAM, Finding, Fix
from jupyter_gpumem.model.sizes import format_size

CODE = "unclosed-figures"

_FEWEST_FIGURES = 8
_MANY_FIGURES = 20  # where matplotlib itself warns
_MAKERS = tuple(f"matplotlib.pyplot.{it}" for it in ("figure", "subplots", "subplot_mosaic", "matshow"))
_CLOSE_ALL = f'import matplotlib.pyplot as plt\nplt.close("all")\n{FREE}'
_TITLE = "Close each figure when it is done"


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    at = next((at for at, it in enumerate(snapshot.holdings) if it.root == FIGURES), None)
    if at is None or (count := snapshot.holdings[at].length or 0) < _FEWEST_FIGURES:
        return
    size = sum(snapshot.exclusive_amounts([at]).values())
    if size < evidence.warn_above:
        return
    if not changed_roots(evidence, [FIGURES]):
        yield from recalled(evidence, CODE, [snapshot.holdings[at]])
        return
    maker = _maker(evidence)
    is_saved = maker is not None and bool(_calls_beside(maker, "savefig", evidence))
    verb = "had" if snapshot.running else "has"
    finding = Finding(
        CODE,
        "warning" if is_saved or (count >= _MANY_FIGURES and not snapshot.running) else "note",
        f"pyplot {verb} {count} figures open (`{FIGURES.name}`), which take about {format_size(size)} in RAM",
        "pyplot keeps each figure, with its data and its pixels, until it is closed.",
        size,
        RAM,
        FIGURES.name,
        locate(maker.place, maker.node) if maker else None,
        fixes=(
            replace(_fix(maker, is_saved, evidence), run=None if snapshot.running else _CLOSE_ALL, is_lossless=False),
        ),
    )
    yield Claim(finding, frozenset([at]))


def _maker(evidence: Evidence) -> Call | None:
    """The call that opens them. Where a library does, as in `frame.plot()`, the one that saves them stands in."""

    def rank(call: Call) -> tuple[bool, ...]:
        is_closed = bool(_calls_beside(call, "close", evidence))
        runs_now = any(is_running(it.place, evidence.snapshot.stack) for it in call.place.turns)
        return is_closed, not runs_now, not call.place.turns, call.name not in _MAKERS

    calls = [it for it in reversed(evidence.program.record.calls) if it.name in _MAKERS or it.name.endswith(".savefig")]
    return min(calls[:32], key=rank, default=None)


def _calls_beside(maker: Call, name: str, evidence: Evidence) -> list[Call]:
    """Those in the same turn of its loop, or else in the same cell."""
    place = maker.place
    calls = (it for it in evidence.program.record.calls if last_name(it.node) == name)
    return [
        it for it in calls if it.place.top.code is place.top.code and it.place.turns[: len(place.turns)] == place.turns
    ]


def _fix(maker: Call | None, is_saved: bool, evidence: Evidence) -> Fix:
    try:
        if maker is None:
            raise CannotRewrite("the source does not show where they are opened")
        draft = Draft(evidence)
        uses = [maker, *_calls_beside(maker, "savefig", evidence), *_calls_beside(maker, "show", evidence)]
        place = _around(maker.place, [it.place for it in uses])
        pyplot = _pyplot_name(place, evidence)
        if pyplot is None:
            raise CannotRewrite("pyplot is not imported here")
        name, lines = _figure_name(maker, place), [f"{pyplot}.show()"] * (len(uses) == 1)
        if is_saved and not _calls_beside(maker, "show", evidence):
            lines.append(f"{name}.clear()" if name else f"{pyplot}.clf()")
            draft.conditions += _kept_for_later(maker, evidence)
        lines.append(f"{pyplot}.close({name})")
        draft.need(place, "gc")
        draft.at(place).insert_after(place.block[-1], *lines, "gc.collect()  # a closed figure refers to itself")
        claim = "the files are the same, though the notebook no longer shows the figures" if is_saved else ""
        made = evidence.program.record.values[maker.node]
        followed = all_is_followed(evidence, claim or "each figure is shown before it is closed", made)
        return draft.fix(_TITLE, followed, *_later_uses(maker, evidence))
    except CannotRewrite as refusal:
        return offer(f"{_TITLE}, with `plt.close(fig)`", refusal=refusal)


def _kept_for_later(maker: Call, evidence: Evidence) -> Iterator[Condition]:
    """A figure that was cleared is of no more use."""
    record, turns = evidence.program.record, maker.place.turns
    figures = set(record.values[maker.node][-2:])

    def is_figure(value: Value) -> bool:
        return not figures.isdisjoint(
            upstream([freeze(value)], lambda it: it.op != "data" or it in figures or not isinstance(it.node, ast.Call))
        )

    later = (it for it in record.calls[record.calls.index(maker) :] if not any(it.place.is_in(x.loop) for x in turns))
    uses = (
        it
        for it in later
        if last_name(it.node) != "close" and any(map(is_figure, filter(None, (it.receiver, *it.arguments))))
    )
    if use := next(uses, None):
        yield doubt(f"{line_of(use.place, use.node)} uses a figure that would then be empty")


def _later_uses(maker: Call, evidence: Evidence) -> Iterator[Condition]:
    """pyplot's functions work on the current figure, which after the loop was the last of these."""
    calls = evidence.program.record.calls
    for call in calls[calls.index(maker) + 1 :]:
        is_inside = any(call.place.is_in(it.loop) for it in maker.place.turns) or call.place.scope.supposed
        if call.name.startswith("matplotlib.pyplot.") and not is_inside and call.place.top.code is maker.place.top.code:
            if call.name not in _MAKERS and last_name(call.node) not in ("close", "imread", "show"):
                yield doubt(f"{line_of(call.place, call.node)} works on a figure that would then be closed")
            return


def _around(maker: Place, uses: list[Place]) -> Place:
    """The innermost statement around the maker at the end of whose block the figure is done with."""
    for place in maker.chain():
        hands_on = isinstance(place.block[-1], (ast.Return, ast.Continue, ast.Break, ast.Raise))
        covers = all(any(it.block is place.block for it in use.chain()) for use in uses)
        if covers and not hands_on and place.turns == maker.turns and (place.outer is not None or not maker.turns):
            return place
    raise CannotRewrite("the figure outlives the turn of its loop")


def _pyplot_name(place: Place, evidence: Evidence) -> str | None:
    names = place.scope.top.variables
    return next((it for it in names if evidence.program.is_imported(place, it, "matplotlib.pyplot")), None)


def _figure_name(maker: Call, place: Place) -> str:
    """Empty if it has none here. pyplot then closes the current figure."""
    statement = maker.place.stmt
    if place is not maker.place or not isinstance(statement, ast.Assign) or statement.value is not maker.node:
        return ""
    match statement.targets[0], last_name(maker.node):
        case (ast.Name(name), "figure") | (ast.Tuple([ast.Name(name), _]), "subplots" | "subplot_mosaic"):
            later = place.block[place.block.index(statement) + 1 :]
            return name if name != "_" and name not in assigned_in(later) else ""
    return ""


RULE = Rule(CODE, check, LEAK, order=40)
