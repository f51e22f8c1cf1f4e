"""Collects the rewrites of one fix, and works out what it takes to apply them in the live kernel."""

from __future__ import annotations

import ast
import difflib
from collections.abc import Collection, Iterable

from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.flow.values import Place, Value
from jupyter_gpumem.advisor.source.parsing import split_lines
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.model.evidence import Code, Snapshot
from jupyter_gpumem.model.report import Edit, Fix

FREE = "%gpumem free"


class Draft:
    def __init__(self, program: Program, snapshot: Snapshot) -> None:
        self.program, self._snapshot = program, snapshot
        self.doubt: str | None = None  # a rewrite's own reason why results may change
        self._rewrites: dict[Code, Rewrite] = {}
        self._places: list[Place] = []

    def at(self, place: Place) -> Rewrite:
        self._places.append(place)
        if place.source not in self._rewrites:
            self._rewrites[place.source] = Rewrite(place.source)
        return self._rewrites[place.source]

    def need(self, place: Place, dotted: str) -> None:
        """Import `torch`, or a name such as `torch.utils.checkpoint.checkpoint`, unless the code already has."""
        module, _, name = dotted.rpartition(".")
        if not self.program.is_imported(place.scope, name, dotted):
            if name in place.scope.variables or name in place.scope.top.variables:
                raise CannotRewrite(f"`{name}` means something else here")
            self.at(place).add_import(f"from {module} import {name}" if module else f"import {name}")

    def fix(self, title: str, keeps_results: bool | None, reason: str, holders: Collection[int] = ()) -> Fix:
        """`holders` are the holdings that must let go for the memory to come back."""
        edits = []
        diffs: list[str] = []
        for code, rewrite in self._rewrites.items():
            source = rewrite.result()
            if code.execution_count is not None:
                edits.append(Edit(code.execution_count, source, code.text, code.cell_id))
            else:
                diffs += difflib.unified_diff(_lines(code.text), _lines(source), code.file or "", code.file or "")
        if not self.program.record.complete and keeps_results:
            keeps_results, reason = None, "the notebook is too large to have been read in full"
        if self.doubt and keeps_results:
            keeps_results, reason = None, self.doubt
        rerun = {code.execution_count for code in self._rewrites}
        for place in self._places:
            rerun |= self._cells_that_use(place)
        release, pinned = self._to_release(holders, rerun)
        return Fix(
            title,
            keeps_results,
            reason,
            edits=tuple(sorted(edits, key=lambda edit: edit.execution_count)),
            diff="".join(diffs) or None,
            run=FREE if pinned else None,
            release=release,
            rerun=tuple(sorted(filter(None, rerun))),
        )

    def _cells_that_use(self, place: Place) -> set[int | None]:
        """The cell that ran it, and for a method, the one that made the object: that still has the old class."""
        cells = {place.top.code.execution_count}
        function = place.scope.function
        if function and function.owner and function.node.args.args:
            selves = place.scope.history.get(function.node.args.args[0].arg, [])[:1]
            cells |= _cells_of(instance for it in selves for instance in it.objects)
        return cells

    def _to_release(self, holders: Collection[int], rerun: set[int | None]) -> tuple[tuple[str, ...], bool]:
        """Adds to `rerun` the cells that make the released names again."""
        snapshot, notebook = self._snapshot, self.program.record.notebook
        if snapshot.running:
            return (), False
        shared = [part for part in snapshot.parts if part.is_graph and not part.holders.isdisjoint(holders)]
        roots = [snapshot.holdings[at].root for at in sorted({*holders, *(at for it in shared for at in it.holders)})]
        precious = {it.root for it in snapshot.holdings if it.weight_bytes or it.is_model}
        names = dict.fromkeys(root.name for root in roots if root.kind == "global" and root not in precious)
        for name in names:
            stores = notebook.history.get(name, [])
            # `total += x` needs the cell that began it, too.
            rerun |= _cells_of([*stores[-1:], *[it for it in stores if not isinstance(it.node, ast.AugAssign)][-1:]])
        return tuple(names), any(root.is_pin for root in roots)


def _cells_of(values: Iterable[Value]) -> set[int | None]:
    return {value.place.top.code.execution_count for value in values if value.place}


def _lines(text: str) -> list[str]:
    return [line.rstrip("\r\n") + "\n" for line in split_lines(text)]
