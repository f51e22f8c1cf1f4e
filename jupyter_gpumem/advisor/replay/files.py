"""Edits to the user's own files: what must run again in them, and which imports that outdates."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from pathlib import PurePath

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.replay.changes import StatementChange
from jupyter_gpumem.advisor.replay.definitions import functions_in
from jupyter_gpumem.advisor.replay.history import StatementHistory, file_history
from jupyter_gpumem.advisor.replay.paths import Path, overlaps
from jupyter_gpumem.advisor.replay.selection import Goals, select
from jupyter_gpumem.advisor.replay.statements import StatementRun
from jupyter_gpumem.advisor.replay.usage import paths_read_by
from jupyter_gpumem.advisor.replay.work import Work
from jupyter_gpumem.model.evidence import Code


class EditedFile:
    def __init__(self, evidence: Evidence, code: Code, text: str) -> None:
        history = file_history(code, text)
        everything = frozenset(path for statement in history.statements for path in statement.usage.binds)
        self.file = code.file or ""
        self.chosen = select(history, Work(evidence, history), Goals(needs=everything)).chosen
        self.stale = _with_callers(history, {path for change in self.chosen.values() for path in change.paths})

    def is_named(self, module: str) -> bool:
        file = PurePath(self.file)
        steps = file.parent.parts if file.stem == "__init__" else (*file.parent.parts, file.stem)
        return steps[-len(module.split(".")) :] == tuple(module.split("."))

    def module_in(self, statement: ast.stmt) -> str | None:
        """Its name, if the statement imports it or from it."""
        start = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
        names = [start[:-1], *(start + alias.name for alias in getattr(statement, "names", ()))]
        return next((name for name in names if name and self.is_named(name)), None)

    def change_of(self, statement: ast.Import | ast.ImportFrom) -> StatementChange | None:
        """What an import from this file has bound that is now outdated, with the lines that import it anew."""
        paths, code = set[Path](), list[str]()
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                start = (alias.asname,) if alias.asname else tuple(alias.name.split("."))
                paths.update((*start, *path) for path in self.stale if self.is_named(alias.name))
            elif self.is_named(f"{statement.module}.{alias.name}"):
                paths.update((alias.asname or alias.name, *path) for path in self.stale)
            elif self.is_named(statement.module or ""):
                renaming = f" as {alias.asname}" if alias.asname else ""
                for name, *steps in sorted(path for path in self.stale if alias.name in (path[0], "*")):
                    paths.add((alias.asname or name, *steps))
                    code.append(f"from {statement.module} import {name}{renaming}")
        return StatementChange(frozenset(paths), runs=False, code=tuple(dict.fromkeys(code))) if paths else None


def outdated_imports(files: list[EditedFile], notebook: StatementHistory) -> Mapping[StatementRun, StatementChange]:
    outdated: dict[StatementRun, StatementChange] = {}
    if not files:
        return outdated
    for statement in notebook.statements:
        if not isinstance(statement.node, (ast.Import, ast.ImportFrom)) or statement.is_undone:
            continue
        changes = [change for file in files if (change := file.change_of(statement.node))]
        if not changes:
            continue
        paths = frozenset[Path]().union(*(change.paths for change in changes))
        for path in paths:
            notebook.note_import(statement, path[0])
        code = tuple(line for change in changes for line in change.code)
        outdated[statement] = StatementChange(paths, runs=False, code=code)
    return outdated


def _with_callers(history: StatementHistory, changed: set[Path]) -> set[Path]:
    """Adds each function or method that reads one of the changed paths, since it gives something else now."""
    readers: dict[Path, set[Path]] = {}
    for statement in history.statements:
        for function in functions_in(statement.node):
            is_method = isinstance(statement.node, ast.ClassDef) and function in statement.node.body
            if is_method or function is statement.node:
                path = (*statement.names, function.name) if is_method else (function.name,)
                readers[path] = paths_read_by(function)
    stale = set(changed)
    while more := {path for path, reads in readers.items() if not overlaps(path, stale) and _meet(reads, stale)}:
        stale |= more
    return stale


def _meet(reads: set[Path], stale: set[Path]) -> bool:
    return any(overlaps(path, stale) for path in reads)
