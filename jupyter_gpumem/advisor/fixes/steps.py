"""What it takes for an edit to have effect in the live kernel, without losing or repeating any work."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.sharers import sharers_of, unrelated_item
from jupyter_gpumem.advisor.flow.effects import first_of
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.proof.commands import no_cell_reads_the_cache
from jupyter_gpumem.advisor.proof.reruns import advanced_generators, against_rerun, is_made_by
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import is_within, path_text
from jupyter_gpumem.model.report import Fix
from jupyter_gpumem.model.sizes import MIB, format_size

FREE = "%gpumem free"


def with_steps(
    fix: Fix, evidence: Evidence, cells: Collection[Code], holders: Collection[int], in_place: Sequence[str] | None
) -> Fix:
    """`cells` run the edited code, and `holders` must let go.

    If the cells cannot run again, `in_place` frees the memory. Without it, the holders are detached.
    """
    sharers = sharers_of(evidence, holders)
    holdings = sharers.leaked
    names = dict.fromkeys(holding.root.name for holding in holdings if holding.root.kind == "global")
    wanted = _in_order([*cells, *(maker for name in names for maker in evidence.program.makers_of(name))])
    obstacle, remarks = against_rerun(evidence, wanted), []
    rerun = _still_safe(evidence, _in_order(cells)) if obstacle else wanted
    if obstacle and (failed := failed_cell(evidence)) in cells and failed:
        rerun = _in_order([*rerun, failed])
        remarks.append(what_is_repeated(evidence, failed))
    elif skipped := [f"[{cell.execution_count}]" for cell in _in_order(cells) if cell not in rerun]:
        remarks.append(
            f"The edit counts from the next time that you run cell {' and '.join(skipped)}."
            f" Do not run it again just for this: {obstacle}."
        )
    precious = {holding.root.name for holding in evidence.snapshot.holdings if holding.weight_bytes or holding.is_model}
    remade = [sharer for sharer in sharers.spared if is_made_again(evidence, sharer[0].root.name, rerun)]
    names.update(dict.fromkeys(holding.root.name for holding, _ in remade))
    release = [name for name in names if name not in precious and is_made_again(evidence, name, rerun)]
    mixed = {holding.path: place for holding in holdings if (place := unrelated_item(evidence, holding))}
    # Deleting it loses nothing if the cell that added the other tensor runs again too.
    lost = [path for path, place in mixed.items() if place.top.code not in rerun]
    release = [name for name in release if not any(is_within(path, name) for path in lost)]
    kept = [
        holding
        for holding in holdings
        if holding.root.kind in ("global", "module") and holding.root.name not in release
    ]
    remarks += [_why_it_is_left(holding.path, mixed[holding.path]) for holding in kept if holding.path in mixed]
    kept = [holding for holding in kept if holding.path not in mixed]
    commands: list[str] = []
    if in_place is None:
        commands += _detach(evidence, kept)
    elif kept:
        commands += in_place
    if any(holding.root.is_pin for holding in holdings):
        commands.append(FREE)
    loses_nothing = not remarks and not fix.diff and (FREE not in commands or can_free(evidence, holdings))
    if any(place.top.code in cells for place in mixed.values()):  # the edit may take that tensor's graph too
        loses_nothing = False
    evidence.trials.note(fix, first=tuple(command for command in commands if command != FREE), release=tuple(release))
    return replace(
        fix,
        run="\n".join(commands) or None,
        release=tuple(release),
        rerun=tuple(count.execution_count for count in rerun if count.execution_count),
        remark=" ".join(
            filter(None, [*remarks, _what_stays([sharer for sharer in sharers.spared if sharer not in remade])])
        ),
        is_lossless=bool(rerun) and loses_nothing,
    )


def _why_it_is_left(path: str, place: Place) -> str:
    top = place.top
    return (
        f"No step frees `{path}`, since line {top.stmt.lineno} of cell [{top.code.execution_count}] has put another"
        f" tensor with a graph into it. If you need no gradients through that one, run `%gpumem detach {path}`."
    )


def _what_stays(spared: list[tuple[Holding, int]]) -> str:
    if not spared:
        return ""
    holding, size = spared[0]
    return (
        f"These steps leave `{holding.path}` alone, which keeps {format_size(size)} of the same graph."
        f" If you need no gradients through it, run `%gpumem detach {holding.path}` too."
    )


def can_free(evidence: Evidence, unwanted: Collection[Holding] = ()) -> bool:
    """Whether `%gpumem free` drops nothing of value: no other large result, and nothing that a cell reads."""
    cached = (
        holding for holding in evidence.snapshot.holdings if holding.root.kind == "output" and holding not in unwanted
    )
    return all(holding.owned_bytes < MIB for holding in cached) and bool(no_cell_reads_the_cache(evidence).holds)


def freeing(evidence: Evidence, holders: Collection[int]) -> str | None:
    """The command that frees the holders' graphs, for a fix that has no edit."""
    named = [holding for holding in sharers_of(evidence, holders).leaked if holding.root.kind in ("global", "module")]
    return next(iter(_detach(evidence, [holding for holding in named if not unrelated_item(evidence, holding)])), None)


def _detach(evidence: Evidence, holdings: list[Holding]) -> list[str]:
    """A dict is named as a whole only if it has no other graphs."""
    others = [holding.path for holding in evidence.snapshot.holdings if holding.graph and holding not in holdings]
    paths = []
    for holding in (holding for holding in holdings if holding.graph):
        whole = path_text(holding.root, takewhile(lambda step: step.is_attribute, holding.steps))
        paths.append(holding.path if any(is_within(other, whole) for other in others) else whole)
    return [f"%gpumem detach {' '.join(dict.fromkeys(paths))}"] if paths else []


def _in_order(cells: Collection[Code]) -> list[Code]:
    return sorted({cell for cell in cells if cell.execution_count}, key=lambda cell: cell.execution_count or 0)


def _still_safe(evidence: Evidence, cells: list[Code]) -> list[Code]:
    """The first of them, up to one that cannot run again. Those after it would run the old code."""
    counts = range(len(cells), 0, -1)
    return next((cells[:count] for count in counts if not against_rerun(evidence, cells[:count])), [])


def is_made_again(evidence: Evidence, name: str, cells: list[Code]) -> bool:
    record = evidence.program.record
    reads = (record.reads.get(cell, {}).get(name) for cell in cells)
    now = record.notebook.history.get(name, [])[-1:]
    return bool(now) and all(is_made_by(value, cells) for value in (*now, *reads) if value)


def failed_cell(evidence: Evidence) -> Code | None:
    """The one that ran out of memory, which has to run again in any case."""
    snapshot = evidence.snapshot
    if snapshot.failure is None or not snapshot.stack:
        return None
    count = snapshot.stack[0].code.execution_count
    return next((read for read in evidence.program.record.reads if read.execution_count == count), None)


def what_is_repeated(evidence: Evidence, cell: Code) -> str:
    effects, name = evidence.program.effects.of_cells([cell]), f"Cell [{cell.execution_count}]"
    if cell.execution_count in evidence.trained_cells or first_of(effects, "step"):
        repeated = f"{name} starts over, so any training steps that it took before it failed are taken a second time."
    else:
        repeated = f"{name} starts over, so whatever it did before it failed is done a second time."
    return f"{repeated} {what_is_drawn_anew(evidence, cell)}".rstrip()


def what_is_drawn_anew(evidence: Evidence, cell: Code) -> str:
    """A sentence on the user's own generators, which a second try of the cell does not wind back."""
    names = [f"`{generator}`" for generator in advanced_generators(evidence, cell)]
    if not names:
        return ""
    return (
        f"Cell [{cell.execution_count}] draws from {' and '.join(names)}, so a second try gets other random numbers"
        " than the first, unless you set the seed again."
    )
