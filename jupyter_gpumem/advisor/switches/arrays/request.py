"""The one request that failed, as the rows for a large result and their rule look at it."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import Stop, failed_operation, operations_at, request, stops
from jupyter_gpumem.advisor.fixes.arguments import set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries import nearest_call
from jupyter_gpumem.advisor.source.syntax import is_call_of, nodes_of, own_expressions, paths_in
from jupyter_gpumem.model.facts.values import Array
from jupyter_gpumem.model.report import RAM

MAKE_DENSE = ("toarray", "todense", "to_dense")


@dataclass(frozen=True)
class FailedRequest:
    """Only for a failure in the user's code, on a known device."""

    evidence: Evidence

    @property
    def stop(self) -> Stop:
        return stops(self.evidence)[-1]

    @property
    def size(self) -> int:
        failure = self.evidence.snapshot.failure
        return (failure and failure.requested_bytes) or 0

    @property
    def device(self) -> str:
        return self.evidence.failed_device or RAM

    @property
    def limit(self) -> int:
        return self.evidence.memory[self.device].limit or 0

    @property
    def array(self) -> Array | None:
        return request(self.evidence)

    @property
    def inputs(self) -> list[Array]:
        """What the libraries' frames hold, outermost first, and what the statement mentions."""
        given = [array for call in self.evidence.facts.operands.calls for array in call.arrays.values()]
        mentioned = [self.stop.variables.get(path) for path in sorted(paths_in(self.stop.statement))]
        return [value for value in (*given, *mentioned) if isinstance(value, Array) and value.shape]

    @property
    def copies(self) -> int:
        """The request, and the results of its size that the failed function has made before it."""
        if self.evidence.facts.phase or self.array is None:
            return 1
        holdings = self.evidence.snapshot.holdings
        own = (holding for holding in holdings if holding.root.function == self.stop.frame.function)
        return 1 + sum(
            holding.arrays == 1 and math.isclose(holding.owned_bytes, self.size, rel_tol=0.02) for holding in own
        )

    @property
    def adds_empty_groups(self) -> bool:
        # These are where pandas 2 and 3 add the groups that have no rows.
        return self.is_in("_reindex_output", "result_index_and_ids") and not self.is_in("_ob_index_and_ids")

    @property
    def is_made_dense(self) -> bool:
        return self.is_in(*MAKE_DENSE) and not self.is_in("safe_sparse_dot")  # which is scikit-learn's table of pairs

    @property
    def is_full_svd(self) -> bool:
        return self.is_in("svd") and (self.array is None or self.array.shape[-1:] == self.array.shape[-2:-1])

    @property
    def is_of_strings(self) -> bool:
        return self.array is not None and self.array.dtype.startswith(("<U", "|S"))

    def is_in(self, *functions: str) -> bool:
        """Whether one of those was running. One that is written in C has no frame, and is known by the user's line."""
        failed = failed_operation(self.evidence)
        operations = [failed] if failed else operations_at(self.evidence, self.stop)
        running = {*self.evidence.facts.functions, *(operation.callee for operation in operations)}
        return not running.isdisjoint(functions)

    def call_of(self, *names: str) -> ast.Call | None:
        """In the statement that failed. Of several, the one that was running."""
        failed = failed_operation(self.evidence)
        calls = nodes_of(ast.Call, own_expressions(self.stop.statement))
        if failed and isinstance(failed.node, ast.Call):
            calls.insert(0, failed.node)
        return next((call for call in calls if is_call_of(call, *self._spellings(names))), None)

    def setting(self, keyword: str, value: str, *names: str) -> Callable[[Draft], None]:
        """The edit that passes this keyword to the nearest call of one of those names."""

        def edit(draft: Draft) -> None:
            call = nearest_call(self.evidence, self._spellings(names).__contains__, f"the call of `{names[0]}`")
            set_keyword(draft.at(call.place), call.node, keyword, value)

        return edit

    def _spellings(self, names: tuple[str, ...]) -> set[str]:
        return {*names, *(alias for alias, name in self.evidence.facts.operands.aliases.items() if name in names)}
