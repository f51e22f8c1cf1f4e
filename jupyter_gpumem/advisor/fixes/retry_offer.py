"""Says of each fix for a failure whether `%gpumem retry` can try it, and what the user must know before that."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.training import has_trained
from jupyter_gpumem.advisor.fixes.steps import failed_cell
from jupyter_gpumem.advisor.replay.plan import replay_of
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import function_at, walk
from jupyter_gpumem.advisor.trials import Trial
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.report import Fix


def with_retry(evidence: Evidence, fixes: Sequence[Fix]) -> tuple[Fix, ...]:
    """Only the fix that is tried first gets a remark."""
    stack = evidence.snapshot.stack
    if not stack or against_retry(stack[0].code):
        return tuple(fixes)
    offered: list[Fix] = []
    for fix in fixes:
        if (trial := evidence.trials.of(fix)) is None:
            offered.append(fix)
        elif any(earlier.can_retry for earlier in offered):
            offered.append(replace(fix, can_retry=True))
        else:
            try:
                offered.append(replace(fix, can_retry=True, retry_remark=" ".join(_remarks(evidence, trial))))
            except CannotRewrite:
                offered.append(fix)
    return tuple(offered)


def against_retry(cell: Code) -> str | None:
    """Why the code cannot run inside another cell."""
    if cell.execution_count is None:
        return "that code is not in a cell"
    if "%gpumem retry" in cell.text:
        return f"cell [{cell.execution_count}] has this command too, which needs a cell of its own"
    if parsed := parse(cell.text):
        waits = (node for node in walk(parsed.tree) if isinstance(node, (ast.Await, ast.AsyncFor, ast.AsyncWith)))
        if any(function_at(parsed.tree, wait.lineno) is None for wait in waits):
            return f"cell [{cell.execution_count}] has `await`"
    return None


def _remarks(evidence: Evidence, trial: Trial) -> Iterator[str]:
    if trial.release:
        yield f"It begins with `del {', '.join(trial.release)}`."
    yield from replay_of(evidence, trial).remarks
    if (failed := failed_cell(evidence)) and has_trained(evidence, failed):
        yield "The training starts its loop over, so any steps that it had taken are taken a second time."
