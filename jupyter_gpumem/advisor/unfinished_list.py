"""A list that a comprehension or a library was still building when memory ran out.

It has no name yet, and is freed as the error comes up. So only the counters and the source show it. Which rule says so
depends on what its items are.
"""

from __future__ import annotations

import ast
import math
from typing import Literal, NamedTuple

from jupyter_gpumem.advisor.analyses.account import in_use_at_failure, scanned_parts
from jupyter_gpumem.advisor.analyses.evidence import Evidence, once
from jupyter_gpumem.advisor.analyses.failure import Stop, stops
from jupyter_gpumem.advisor.analyses.growth import moves_of
from jupyter_gpumem.advisor.flow.values import freeze
from jupyter_gpumem.advisor.source.syntax import COMPREHENSIONS, called_names, first_target, own_expressions, walk
from jupyter_gpumem.model.facts.tasks import DatasetMap, task_of
from jupyter_gpumem.model.holdings import LibraryCall
from jupyter_gpumem.model.report import RAM, Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

_RECURRENT_BYTES = 64  # that a recurrent layer can take for each hidden unit and time step
_FEWEST_ITEMS = 4


class UnfinishedList(NamedTuple):
    stop: Stop
    items: Literal["data", "moved data", "unused graphs", "trained graphs"]
    bytes: int
    device: str
    call: LibraryCall | None = None  # that makes it, if the user's own line does not

    def finding(self, code: str, why: str, *fixes: Fix) -> Finding:
        name = first_target(self.stop.statement)
        subject = f"What this line collects for `{name}`" if name else "What this line collects"
        message = f"{subject} had grown to {format_size(self.bytes)} {on_device(self.device)}"
        return Finding(
            code, "warning", message, why, self.bytes, self.device, name, self.stop.location, None, fixes, False
        )


@once
def unfinished_list(evidence: Evidence) -> UnfinishedList | None:
    device, failure = evidence.failed_device, evidence.snapshot.failure
    if device is None or failure is None or evidence.facts.phase == "loading" or evidence.facts.job:
        return None
    usage = evidence.memory[device]
    highest = max(in_use_at_failure(evidence), usage.peak or 0 if device == RAM else 0)
    freed = highest - (usage.after or 0)
    if 2 * freed < highest or freed < _FEWEST_ITEMS * _one_item(evidence, device, failure.requested_bytes or 0):
        return None
    for stop in stops(evidence):
        lists = (node for node in walk(own_expressions(stop.statement)) if isinstance(node, COMPREHENSIONS))
        if (found := next(lists, None)) is not None:
            item, program = found.value if isinstance(found, ast.DictComp) else found.elt, evidence.program
            values = [freeze(value) for value in program.record.values.get(item, [])[-1:]]
            if device != RAM and moves_of(values):
                return UnfinishedList(stop, "moved data", freed, device)
            if not any(value.graph for value in values):
                return UnfinishedList(stop, "data", freed, device)
            is_trained = stop.statement in program.training_statements
            return UnfinishedList(stop, "trained graphs" if is_trained else "unused graphs", freed, device)
    if (mapping := task_of(evidence.facts.tasks, DatasetMap)) and mapping.waiting >= _FEWEST_ITEMS:
        for at, stop in enumerate(stops(evidence)):
            if mapping.method in called_names(own_expressions(stop.statement)):
                return UnfinishedList(stop, "data", freed, device, LibraryCall(mapping.method, at))
    call = next((holding.freed_in for holding in evidence.snapshot.holdings if holding.freed_in), None)
    caller = evidence.snapshot.stack[call.caller] if call else None
    return next((UnfinishedList(stop, "data", freed, device, call) for stop in stops(evidence) if stop.frame == caller), None)


def _one_item(evidence: Evidence, device: str, requested: int) -> int:
    """What the turn that failed had taken. A recurrent layer's graph is lost with the error too."""
    call, size = evidence.facts.outermost, scanned_parts(evidence, device)["step"] + 2 * requested
    if call is None:
        return size
    return size + _RECURRENT_BYTES * call.model.recurrent_width * math.prod(call.inputs[0].shape[:2])
