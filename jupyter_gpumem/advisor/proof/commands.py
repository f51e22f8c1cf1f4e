"""The conditions of fixes that change no code."""

from __future__ import annotations

import re

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.proof.conditions import Condition, unless
from jupyter_gpumem.model.evidence import Snapshot

_READS_CACHE = re.compile(r"\bOut\[|(?<![\w.])_\d+\b")


def no_cell_reads_the_cache(evidence: Evidence) -> Condition:
    readers = (it for it in evidence.cells if not it.text.startswith("%gpumem") and _READS_CACHE.search(it.text))
    reader = next(readers, None)
    return unless("no cell reads the cached values", f"cell [{reader.execution_count}] does" if reader else None)


def only_frames_are_lost(snapshot: Snapshot) -> Condition:
    lost = next(iter(snapshot.lost_with_traceback()), None)
    claim = "all that you need of the failed code is in your variables, which stay"
    return unless(claim, f"only the traceback holds `{lost.path}` ({lost.kind})" if lost else None)


def leaves_the_notebook_alone() -> Condition:
    """For a step outside the notebook's code and variables, such as a setting of the allocator."""
    return unless("the notebook computes what it did before", None)


def has_no_finalizer(evidence: Evidence) -> Condition:
    found = next((it for it in evidence.program.record.classes if "__del__" in it.variables), None)
    claim = "only objects that no code can reach are freed"
    return unless(claim, f"`{found.node.name}.__del__` would then run earlier" if found else None)
