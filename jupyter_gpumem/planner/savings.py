"""Sets of switches, by their names in the table that the planner shares with the post-mortem."""

from __future__ import annotations

from collections.abc import Iterable

from jupyter_gpumem.advisor.switches.table import all_switches

Savings = frozenset[str]

_ROWS = {row.name: row for row in all_switches()}
# "shortest" goes with "shorter", and cuts further.
_ORDER = {name: position for position, name in enumerate([*_ROWS, "shortest"])}


def rank(savings: Iterable[str]) -> int:
    """Lower is better. One saving counts for more than all those before it together."""
    return sum(1 << _ORDER[saving] for saving in savings)


def in_order(savings: Iterable[str]) -> list[str]:
    return sorted(savings, key=_ORDER.__getitem__)


def that_change_the_job(savings: Savings) -> Savings:
    """Those that do more than round differently."""
    return frozenset(saving for saving in savings if _ORDER[saving] >= _ORDER["adafactor"])


def cost_of(savings: Savings) -> str:
    return " ".join(_ROWS[saving].cost for saving in in_order(savings) if saving in _ROWS)


def written(name: str) -> str:
    return _ROWS[name].written
