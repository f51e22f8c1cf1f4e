"""The conditions of fixes that change no code."""

from __future__ import annotations

import re

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.reads import uses
from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.advisor.source.names import free_names
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.model.evidence import Snapshot

CACHE_NAME = re.compile(r"Out|_oh|_{1,3}|_\d+")
_MAY_READ_CACHE = re.compile(rf"(?<![\w.])({CACHE_NAME.pattern})\b")


def no_cell_reads_the_cache(evidence: Evidence) -> Condition:
    """A function that reads IPython's output cache counts too. `_` no longer does, once a cell has assigned it."""
    obstacle, assigned = None, set[str]()
    for use in uses([cell for cell in evidence.cells if _MAY_READ_CACHE.search(cell.text)]):
        parsed = parse(use.cell.text)
        assigned.update(use.made)
        names = (use.read | free_names(parsed.tree)) if parsed else use.read
        if read := sorted(filter(CACHE_NAME.fullmatch, names - assigned)):
            obstacle = f"cell [{use.count}] reads `{read[0]}`"
            break
    return unless("no cell reads the cached values", obstacle)


def only_frames_are_lost(snapshot: Snapshot) -> Condition:
    """`%gpumem free` keeps a model, but not its optimizer."""
    lost = next((holding for holding in snapshot.lost_with_traceback() if not holding.is_model), None)
    if lost is not None:
        return change(
            f"only the traceback holds `{lost.path}` in `{lost.root.function}()` ({lost.kind}), which is lost"
        )
    return unless("your variables stay, and only the failed functions' own are lost", None)


def leaves_the_notebook_alone() -> Condition:
    """For a step outside the notebook's code and variables, such as a setting of the allocator."""
    return unless("the notebook computes what it did before", None)


def has_no_finalizer(evidence: Evidence) -> Condition:
    finalized = next((cls for cls in evidence.program.record.classes if "__del__" in cls.variables), None)
    claim = "only objects that no code can reach are freed"
    return unless(claim, f"`{finalized.node.name}.__del__` would then run earlier" if finalized else None)
