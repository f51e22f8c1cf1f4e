"""What it takes for an edit to have effect in the live kernel, without losing or repeating any work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import first_of
from jupyter_gpumem.advisor.proof.commands import no_cell_reads_the_cache
from jupyter_gpumem.advisor.proof.reruns import against_rerun, is_made_by
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import path_text
from jupyter_gpumem.model.report import Fix
from jupyter_gpumem.model.sizes import MIB

FREE = "%gpumem free"


def with_steps(
    fix: Fix, evidence: Evidence, cells: Collection[Code], holders: Collection[int], in_place: Sequence[str] | None
) -> Fix:
    """`cells` run the edited code, and `holders` must let go.

    If the cells cannot run again, `in_place` frees the memory. Without it, the holders are detached.
    """
    holdings = [] if evidence.snapshot.running else _sharing(evidence, holders)
    names = dict.fromkeys(it.root.name for it in holdings if it.root.kind == "global")
    wanted = _in_order([*cells, *(it for name in names for it in evidence.program.makers_of(name))])
    obstacle, remarks = against_rerun(evidence, wanted), []
    rerun = _still_safe(evidence, _in_order(cells)) if obstacle else wanted
    if obstacle and (failed := failed_cell(evidence)) in cells and failed:
        rerun = _in_order([*rerun, failed])
        remarks.append(what_is_repeated(evidence, failed))
    elif skipped := [f"[{it.execution_count}]" for it in _in_order(cells) if it not in rerun]:
        remarks.append(
            f"The edit counts from the next time that you run cell {' and '.join(skipped)}."
            f" Do not run it again just for this: {obstacle}."
        )
    precious = {it.root.name for it in evidence.snapshot.holdings if it.weight_bytes or it.is_model}
    release = [it for it in names if it not in precious and is_made_again(evidence, it, rerun)]
    kept = [it for it in holdings if it.root.kind in ("global", "module") and it.root.name not in release]
    commands = [*(_detach(kept) if in_place is None else in_place if kept else ())]
    commands += [FREE] * any(it.root.is_pin for it in holdings)
    return replace(
        fix,
        run="\n".join(commands) or None,
        release=tuple(release),
        rerun=tuple(it.execution_count for it in rerun if it.execution_count),
        remark=" ".join(filter(None, remarks)),
        is_lossless=bool(rerun)
        and not remarks
        and not fix.diff
        and (FREE not in commands or can_free(evidence, holdings)),
    )


def can_free(evidence: Evidence, unwanted: Collection[Holding] = ()) -> bool:
    """Whether `%gpumem free` drops nothing of value: no other large result, and nothing that a cell reads."""
    cached = (it for it in evidence.snapshot.holdings if it.root.kind == "output" and it not in unwanted)
    return all(it.owned_bytes < MIB for it in cached) and bool(no_cell_reads_the_cache(evidence).holds)


def freeing(evidence: Evidence, holders: Collection[int]) -> str | None:
    """The command that frees the holders' graphs, for a fix that has no edit."""
    holdings = [] if evidence.snapshot.running else _sharing(evidence, holders)
    return next(iter(_detach([it for it in holdings if it.root.kind in ("global", "module")])), None)


def _sharing(evidence: Evidence, holders: Collection[int]) -> list[Holding]:
    """The holders, and all others that would go on keeping their graphs."""
    snapshot, reach = evidence.snapshot, Counter[int]()
    for part in (it for it in snapshot.parts if it.is_graph and not it.holders.isdisjoint(holders)):
        reach.update(dict.fromkeys(part.holders, part.bytes))
    return [snapshot.holdings[at] for at in sorted({*holders, *reach})]


def _detach(holdings: list[Holding]) -> list[str]:
    paths = (path_text(it.root, takewhile(lambda step: step.is_attribute, it.steps)) for it in holdings if it.graph)
    return [f"%gpumem detach {' '.join(found)}"] if (found := dict.fromkeys(paths)) else []


def _in_order(cells: Collection[Code]) -> list[Code]:
    return sorted({it for it in cells if it.execution_count}, key=lambda it: it.execution_count or 0)


def _still_safe(evidence: Evidence, cells: list[Code]) -> list[Code]:
    """The first of them, up to one that cannot run again. Those after it would run the old code."""
    counts = range(len(cells), 0, -1)
    return next((cells[:count] for count in counts if not against_rerun(evidence, cells[:count])), [])


def is_made_again(evidence: Evidence, name: str, cells: list[Code]) -> bool:
    record = evidence.program.record
    reads = (record.reads.get(it, {}).get(name) for it in cells)
    now = record.notebook.history.get(name, [])[-1:]
    return bool(now) and all(is_made_by(it, cells) for it in (*now, *reads) if it)


def failed_cell(evidence: Evidence) -> Code | None:
    """The one that ran out of memory, which has to run again in any case."""
    snapshot = evidence.snapshot
    if snapshot.failure is None or not snapshot.stack:
        return None
    count = snapshot.stack[0].code.execution_count
    return next((it for it in evidence.program.record.reads if it.execution_count == count), None)


def what_is_repeated(evidence: Evidence, cell: Code) -> str:
    effects, name = evidence.program.effects.of_cells([cell]), f"Cell [{cell.execution_count}]"
    if cell.execution_count in evidence.trained_cells or first_of(effects, "step"):
        return f"{name} starts over, so any training steps that it took before it failed are taken a second time."
    return f"{name} starts over, so whatever it did before it failed is done a second time."
