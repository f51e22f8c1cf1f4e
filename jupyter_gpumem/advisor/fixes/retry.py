"""The steps from an edit to a second try of the cell that ran out of memory.

An edit to an earlier cell needs its changed statements run again, and those that lead from them to the failed cell.
Running those cells whole could make a model anew, or repeat other work.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.steps import FREE, failed_cell, is_made_again, what_is_repeated
from jupyter_gpumem.advisor.flow.effects import first_of
from jupyter_gpumem.advisor.phrases import listed
from jupyter_gpumem.advisor.proof.conditions import Condition, offer
from jupyter_gpumem.advisor.source.parsing import MAGIC, parse
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import names_in, nodes_of, root_name
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.report import Fix
from jupyter_gpumem.model.sizes import MIB

_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True, eq=False)
class _Statement:
    """One at the top level of a cell, as it is after the edits."""

    cell: Code
    node: ast.stmt
    old: ast.stmt | None  # None if an edit has changed or added it

    @property
    def binds(self) -> set[str]:
        if isinstance(self.node, _DEFINITIONS):
            return {self.node.name}
        if isinstance(self.node, _IMPORTS):
            return {(it.asname or it.name).partition(".")[0] for it in self.node.names}
        paths = (it for it in nodes_of(ast.expr, self.node) if isinstance(getattr(it, "ctx", None), ast.Store))
        return set(map(root_name, paths))

    @property
    def reads(self) -> set[str]:
        return {it.id for it in nodes_of(ast.Name, self.node) if isinstance(it.ctx, ast.Load)}


def retry(
    draft: Draft,
    title: str,
    *conditions: Condition,
    first: Sequence[str] = (),
    changed: Collection[str] = (),
    release: Sequence[str] = (),
) -> Fix:
    """`first` is code that changes the live kernel as the edits would have, and `changed` are the names that it sets.

    The edits' own statements that set those names are not run again. The names in `release` are deleted in any case.
    """
    evidence = draft.evidence
    if (failed := failed_cell(evidence)) is None or failed.execution_count is None:
        return draft.fix(title, *conditions)
    fix = draft.edits(title, *conditions)
    statements = _earlier_statements(evidence, fix, failed)
    source = next((it.source for it in fix.edits if it.execution_count == failed.execution_count), failed.text)
    again = _to_run_again(evidence, statements, source, changed)
    remade = {name for it in again for name in it.binds - it.reads if _is_model(evidence, name)}
    if remade and (cell := _cell_that_trained(evidence, failed)):
        raise CannotRewrite(f"the model would have to be made anew, and cell [{cell}] has trained it")
    cells = list(dict.fromkeys(it.cell for it in again))
    is_whole = all(it in again or isinstance(it.node, _IMPORTS) for it in statements if it.cell in cells)
    code = [] if is_whole else [ast.unparse(it.node) for it in again]
    if any(MAGIC in it for it in code):
        raise CannotRewrite("a magic would have to run again")
    renewed = {name for it in again for name in it.binds - it.reads}
    in_the_way = (it for it in _large_names(evidence) if it in renewed or is_made_again(evidence, it, [failed]))
    release = list(dict.fromkeys([*release, *in_the_way]))
    rerun = tuple(it.execution_count for it in (*cells * is_whole, failed) if it.execution_count)
    earlier = [f"[{it.execution_count}]" for it in fix.edits if it.execution_count not in rerun]
    remarks = [f"Cell {' and '.join(earlier)} need not run again as a whole."] * bool(earlier)
    free, lost = _freeing(evidence, release)
    remarks += [lost] * bool(lost)
    effects = evidence.program.effects.of_cells([failed])
    is_repeated = first_of(effects, "step", "outside") and not _makes_own_model(evidence, release)
    is_repeated = is_repeated and not _is_before_first_step(evidence)
    return replace(
        fix,
        release=tuple(release),
        run="\n".join([*_clearing_gradients(evidence, release), *first, free, *code]),
        rerun=rerun,
        remark=" ".join([*remarks, *[what_is_repeated(evidence, failed)] * bool(is_repeated)]),
    )


def _freeing(evidence: Evidence, release: Collection[str]) -> tuple[str, str]:
    """The command, and a sentence on what it loses. Without `--all` it would keep a model that is in the way."""
    snapshot, limit = (
        evidence.snapshot,
        evidence.memory[evidence.failed_device].limit if evidence.failed_device else None,
    )
    in_error = sum(it.bytes for it in snapshot.sole_models if it.root.kind == "traceback")
    models = [it for it in snapshot.holdings if it.is_model and not it.root.is_pin]
    is_released = bool({it.identity for it in models} - {it.identity for it in models if it.root.name not in release})
    is_loading = evidence.facts.phase == "loading"
    if not (is_released or (in_error and (is_loading or 50 * in_error > (limit or 0)))):
        return FREE, ""
    # What a failed load has left are parts of the model that it is to load again.
    lost = [it.named for it in snapshot.sole_models if not (is_loading and it.root.kind == "traceback" and not it.path)]
    return f"{FREE} --all", f"`--all` drops {listed(lost)}, of which there is no other copy." * bool(lost)


def _earlier_statements(evidence: Evidence, fix: Fix, failed: Code) -> list[_Statement]:
    """Of the latest run of each cell, as far as that came."""
    sources = {it.execution_count: it.source for it in fix.edits}
    cells = list(evidence.program.record.reads)
    latest = {it.cell_id or it.text: it for it in cells[: cells.index(failed) + 1]}
    found = []
    for cell in (it for it in cells if it is not failed and (it in latest.values() or it.execution_count in sources)):
        old, new = parse(cell.text), parse(sources.get(cell.execution_count or 0, cell.text))
        if old and new:
            ran = [it for it in old.tree.body if cell.stopped_at is None or (it.end_lineno or 0) < cell.stopped_at]
            same = {ast.dump(it): it for it in old.tree.body} if old is not new else {}
            pairs = ((it, it if old is new else same.get(ast.dump(it))) for it in new.tree.body)
            found += [_Statement(cell, node, before) for node, before in pairs if before is None or before in ran]
    return found


def _to_run_again(
    evidence: Evidence, statements: list[_Statement], failed_source: str, changed: Collection[str]
) -> list[_Statement]:
    stale = set[str]()
    found: list[_Statement] = []
    for it in statements:
        if it.old is None:
            stale |= it.binds
            found += [it] * it.binds.isdisjoint(changed)
        elif stale.isdisjoint(it.reads):
            stale -= it.binds
            found = [other for other in found if not (other.binds and other.binds <= it.binds - it.reads)]
        elif isinstance(it.node, _DEFINITIONS):  # it looks its globals up when it is called, but not its defaults
            stale |= it.binds
            found += [it] * (not stale.isdisjoint(names_in(nodes_of(ast.arguments, it.node))))
        elif not first_of(effects := evidence.program.effects.of([it.old]), "step", "backward"):
            is_plain = isinstance(it.node, (ast.Assign, ast.AnnAssign, ast.With))
            if is_plain or (first_of(effects, "write", "mode") and not first_of(effects, "forward")):
                stale |= it.binds
                found.append(it)
    parsed = parse(failed_source)
    needed = names_in(parsed.tree) if parsed else set()
    for it in reversed(statements):
        if not needed.isdisjoint(it.binds):
            needed |= it.reads
    again = [it for it in found if not needed.isdisjoint(it.binds) or (not it.binds and it.reads & needed)]
    for at, it in enumerate(again):
        renewed = {name for other in again[:at] for name in other.binds}
        if it.old is not None and isinstance(it.node, ast.Assign) and (twice := (it.binds & it.reads) - renewed):
            raise CannotRewrite(f"cell [{it.cell.execution_count}] would change `{min(twice)}` a second time")
    return again


def _is_model(evidence: Evidence, name: str) -> bool:
    return any(it.is_model and not it.steps and it.path == name for it in evidence.snapshot.holdings)


def _is_before_first_step(evidence: Evidence) -> bool:
    """Every optimizer is one that keeps state, and none has any."""
    snapshot = evidence.snapshot
    keeps_state = bool(snapshot.optimizers) and all("Adam" in it for it in snapshot.optimizers)
    return keeps_state and not snapshot.truncated and not any(it.optimizer for it in snapshot.breakdown.values())


def _makes_own_model(evidence: Evidence, release: list[str]) -> bool:
    return any(_is_model(evidence, it) for it in release)


def _cell_that_trained(evidence: Evidence, failed: Code) -> int | None:
    """One that did so to its end. What a cell did before it ran out of memory is done again by the second try."""
    effects = evidence.program.effects
    cells = (it for it in evidence.program.record.reads if it is not failed and it.stopped_at is None)
    trained = (
        it for it in cells if it.execution_count in evidence.trained_cells or first_of(effects.of_cells([it]), "step")
    )
    return next((it.execution_count for it in trained), None)


def _large_names(evidence: Evidence) -> list[str]:
    """The variables that reach much of the device that ran out, alone or with others."""
    snapshot, sizes = evidence.snapshot, dict[str, int]()
    for part in (it for it in snapshot.parts if it.device == evidence.failed_device):
        for name in {it.name for at in part.holders if (it := snapshot.holdings[at].root).kind == "global"}:
            sizes[name] = sizes.get(name, 0) + part.bytes
    least = max(MIB, (evidence.memory[evidence.failed_device].limit or 0) // 200) if evidence.failed_device else MIB
    return sorted(name for name, size in sizes.items() if size >= least)


def _clearing_gradients(evidence: Evidence, release: list[str]) -> Iterator[str]:
    """A step that stopped halfway has left gradients, which the next would add to."""
    mentioned = {path for frame in evidence.facts.frames for path in frame}
    models = (it for it in evidence.snapshot.holdings if it.is_model and it.root.kind == "global" and not it.steps)
    marks = {it.root: True for it in evidence.snapshot.holdings if it.gradient_mark}
    names = [it.path for it in models if it.root in marks and it.path not in release]
    if evidence.facts.job is not None or evidence.facts.phase in ("forward", "backward", "optimizer"):
        yield from (f"{it}.zero_grad()" for it in [it for it in names if it in mentioned] or names[:1])


def attempt(
    evidence: Evidence, title: str, condition: Condition, edit: Callable[[Draft], object], example: str = ""
) -> Fix:
    """The fix with its edit and steps. Where the code cannot be rewritten, a suggestion that says why."""
    try:
        edit(draft := Draft(evidence))
        return retry(draft, title, condition)
    except CannotRewrite as refusal:
        return offer(title, condition, refusal=refusal, example=example)
