"""The calls that are known to build far more than they are given, each with its words and its fix."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import (
    Stop,
    as_requested,
    failed_operation,
    place_of,
)
from jupyter_gpumem.advisor.analyses.value_uses import Use, uses_in
from jupyter_gpumem.advisor.fixes.arguments import set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries import nearest_call
from jupyter_gpumem.advisor.fixes.retry import attempt
from jupyter_gpumem.advisor.proof.conditions import Condition, change, doubt, offer
from jupyter_gpumem.advisor.proof.data.readers import nothing_else_reads
from jupyter_gpumem.advisor.proof.obstacles import line_of
from jupyter_gpumem.advisor.shapes.evaluation import Operation
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import called_names, is_call_of, keyword, nodes_of
from jupyter_gpumem.model.facts.values import Array
from jupyter_gpumem.model.report import Fix
from jupyter_gpumem.model.sizes import counted

_LEAST_FACTOR = 4  # by which the result is larger than any input
_BLOCKS = """for start in range(0, len({left}), {rows}):
    block = {left}[start : start + {rows}] @ {right}"""
_SPARSE = """edges, size = torch.stack([targets, sources]), len({nodes})
adjacency = torch.sparse_coo_tensor(edges, edge_weights, (size, size))
summed = torch.sparse.mm(adjacency, {nodes})"""


@dataclass(frozen=True)
class Request:
    evidence: Evidence
    stop: Stop
    size: int
    array: Array | None
    inputs: list[Array]  # that the statement mentions
    operations: list[Operation]  # whose results have the size that was asked for

    @property
    def count(self) -> int:
        return math.prod(self.array.shape) if self.array else 0

    @property
    def rows(self) -> list[int]:
        return [it.shape[0] for it in self.inputs if it.shape]

    def with_keyword(self, title: str, condition: Condition, names: tuple[str, ...], name: str, value: str) -> Fix:
        def edit(draft: Draft) -> None:
            call = nearest_call(self.evidence, names.__contains__, f"the call of `{names[0]}`")
            set_keyword(draft.at(call.place), call.node, name, value)

        return attempt(self.evidence, title, condition, edit)

    def takes_sparse(self, *names: str) -> Condition:
        """For the result of the failed statement's call of one of these names. Its values stay the same."""
        calls = (it for it in nodes_of(ast.Call, self.stop.statement) if is_call_of(it, *names))
        values = [value for call in calls for value in self.evidence.program.record.values.get(call, ())]
        claim = "all the code so far takes a sparse result as it took the dense one"
        return nothing_else_reads(self.evidence, values, "the result", claim, _is_shown_or_shape)


def _is_shown_or_shape(use: Use) -> bool:
    """A sparse matrix has no `len`."""
    return isinstance(use.parent, ast.Expr) or (isinstance(use.parent, ast.Attribute) and use.parent.attr == "shape")


class Explanation(NamedTuple):
    subject: str
    why: str
    fixes: list[Fix]
    array: Array | None = None  # where it knows better than the error


def _merge(it: Request) -> Explanation | None:
    if not it.array or max(it.array.shape) <= _LEAST_FACTOR * sum(it.rows):
        return None
    sides = f"Tables of {' and '.join(f'{rows:,}' for rows in it.rows)} rows give" if len(it.rows) == 2 else "It gives"
    why = (
        f"{sides} {counted(max(it.array.shape))} rows. A key that repeats on both sides gives a row for"
        " each pair: a many-to-many merge."
    )
    title = (
        "Merge on more columns, or first reduce one side to one row for each key, with `drop_duplicates` or `groupby`"
    )
    example = "right = right.drop_duplicates(keys)\nboth = left.merge(right, on=keys)"
    return Explanation(
        "The merge", why, [offer(title, change("only you know which of the duplicates are meant"), example=example)]
    )


def _dummies(it: Request) -> Explanation | None:
    sizes = [size for size in it.array.shape if size not in it.rows] or it.array.shape[-1:] if it.array else ()
    why = (
        "It makes a column for each "
        + (f"of {min(sizes):,} distinct values" if sizes else "distinct value")
        + ", and nearly all of its entries are 0."
    )
    ids = offer(
        "Keep the ids as a `category` column, or give them to an embedding or to a loss that takes class numbers"
    )
    if "get_dummies" not in it.evidence.facts.functions:
        return Explanation("The one-hot table", why, [ids])
    same = it.takes_sparse("get_dummies")
    return Explanation(
        "The table of dummies",
        why,
        [it.with_keyword("Store only the ones, with `sparse=True`", same, ("get_dummies",), "sparse", "True"), ids],
    )


def _dense(it: Request) -> Explanation | None:
    call = next((node for node in nodes_of(ast.Call, it.stop.statement) if is_call_of(node, *_MAKE_DENSE)), None)

    def edit(draft: Draft) -> None:
        if call is None or not isinstance(call.func, ast.Attribute):
            raise CannotRewrite("a library makes it dense; look for an argument such as `sparse_output`")
        if call.args or call.keywords:
            raise CannotRewrite(f"`{call.func.attr}` is given arguments")
        if other := _means_something_else(it.evidence, call):
            raise CannotRewrite(f"{line_of(other.place, other.node)} may compute something else with a sparse matrix")
        rewrite = draft.at(place_of(it.evidence, it.stop.statement))
        line, column = rewrite.end(call.func)
        rewrite.replace((line, column - len(call.func.attr) - 1), rewrite.end(call), "")

    same = it.takes_sparse(*_MAKE_DENSE)
    sparse = next((array for array in it.inputs if array.is_sparse and as_requested(it.evidence, array)), None)
    why = "A sparse matrix stores only the entries that are not 0, and a dense one stores all the others too."
    return Explanation("The dense matrix", why, [attempt(it.evidence, "Leave the matrix sparse", same, edit)], sparse)


def _means_something_else(evidence: Evidence, call: ast.Call) -> Use | None:
    """For SciPy's matrices `*` and `**` are matrix products, and `np.array` wraps one in an array of objects."""
    for use in uses_in(evidence).of_expression(call):
        if isinstance(getattr(use.parent, "op", None), (ast.Mult, ast.Pow)) or is_call_of(use.parent, *_NOT_FOR_SPARSE):
            return use
    return None


def _groups(it: Request) -> Explanation | None:
    calls = [call.node for call in it.evidence.program.record.calls if is_call_of(call.node, *GROUP)]
    observed = keyword(calls[-1], "observed") if calls else None
    is_all = (
        ast.unparse(observed) == "False"
        if observed
        else not {"_reindex_output", "cartesian_product"}.isdisjoint(it.evidence.facts.functions)
    )
    if not is_all or it.count <= _LEAST_FACTOR * max(it.rows, default=0):
        return None
    why = (
        "On columns of type `category` it makes a group for every combination of categories, even those"
        " that no row has."
    )
    left_out = change("the combinations that no row has are left out")
    fix = it.with_keyword("Keep only the groups that occur, with `observed=True`", left_out, GROUP, "observed", "True")
    return Explanation("The table of all groups", why, [fix])


def _pivot(it: Request) -> Explanation | None:
    why = "It has a cell for every pair of a row and a column, and most of them are empty."
    title = (
        "Keep the long form, with `groupby([...]).sum()`, or build a `scipy.sparse.coo_array` from the columns' codes"
    )
    return Explanation("The wide table", why, [offer(title)])


def _svd(it: Request) -> Explanation | None:
    if it.array and (len(it.array.shape) < 2 or it.array.shape[-1] != it.array.shape[-2]):
        return None
    why = "A full SVD makes a square matrix as large as the longer side of its input."
    fewer = change("the singular values stay the same, and the vectors that belong to none of them are left out")
    fix = it.with_keyword("Use the reduced form, with `full_matrices=False`", fewer, ("svd",), "full_matrices", "False")
    return Explanation("The full SVD", why, [fix])


def _strings(it: Request) -> Explanation | None:
    if not it.array or not it.array.dtype.startswith(("<U", "|S")):
        return None
    why = f"NumPy pads every string to the longest, which has {int(it.array.dtype[2:]):,} characters."
    title, same = (
        "Keep Python's own strings, with `dtype=object`",
        change("the texts stay the same, but a number among them is no longer made a text, and `np.char` takes none"),
    )
    is_made_here = not called_names(it.stop.statement).isdisjoint(_MAKE_ARRAY)
    return Explanation(
        "The array of strings",
        why,
        [it.with_keyword(title, same, _MAKE_ARRAY, "dtype", "object") if is_made_here else offer(title, same)],
    )


def _edges(it: Request) -> Explanation | None:
    lookups = (found for found in it.operations if found.kind == "lookup" and found.result and len(found.operands) == 2)
    lookup = next(
        (
            found
            for found in lookups
            if found.result and found.result.bytes >= _LEAST_FACTOR * found.operands[0][1].bytes
        ),
        None,
    )
    if lookup and len(lookup.operands[1][1].shape) != 1:
        return None
    if lookup is None and "propagate" not in it.evidence.facts.functions:
        return None
    why = (
        "The lookup copies a row for each index. In a graph that is one for each edge, and there are far"
        " more edges than nodes."
    )
    title = (
        "Use a sparse matrix product, which never builds those rows, or take a chunk or a sample of the edges at a time"
    )
    example = _SPARSE.format(nodes=ast.unparse(lookup.operands[0][0]) if lookup else "x")
    fix = offer(title, doubt("they stay the same if each row is only weighted and added up"), example=example)
    return Explanation("A row for each edge", why, [fix], lookup.result if lookup else None)


def _all_pairs(it: Request) -> Explanation | None:
    product = next((found for found in it.operations if found.kind == "product" and len(found.operands) == 2), None)
    array = product.result if product else it.array
    is_named = not set(_COMPARE_ALL).isdisjoint({*it.evidence.facts.functions, *called_names(it.stop.statement)})
    if not array or len(array.shape) != 2 or not (product or is_named) or "softmax" in called_names(it.stop.body):
        return None
    if product and any(_LEAST_FACTOR * operand.bytes > array.bytes for _, operand in product.operands):
        return None
    rows = max(1, 10 ** int(math.log10(max(1, 2**28 * array.shape[0] // array.bytes))))
    is_matmul = product and (isinstance(product.node, ast.BinOp) or is_call_of(product.node, "dot", "matmul", "mm"))
    left, right = (
        (ast.unparse(node) for node, _ in product.operands) if product and is_matmul else ("vectors", "vectors.T")
    )
    title = f"Work on a block of {rows:,} rows at a time, and keep only what you need of each, such as its `argmax`"
    fix = offer(
        title,
        doubt("they stay the same if nothing needs the whole table at once"),
        example=_BLOCKS.format(left=left, right=right, rows=rows),
    )
    return Explanation("The table of all pairs", "It has an entry for every row against every other.", [fix], array)


def _any(it: Request) -> Explanation | None:
    limit = it.evidence.memory[it.evidence.failed_device or ""].limit or 0
    operation = failed_operation(it.evidence)
    if (
        it.evidence.facts.phase
        or it.array is None
        or 2 * it.size < limit
        or (operation and operation.kind in ("model", "move"))
    ):
        return None
    if "softmax" in called_names(it.stop.body) and len(it.array.shape) > 2:  # attention, which is part of a step
        return None
    fixes = [offer("Check that this is the shape that you meant. If it is, work on a part at a time")]
    if it.array.dtype in ("float64", "int64") and it.size < 1.5 * limit:
        fixes.append(
            offer(f"Use {it.array.dtype.replace('64', '32')}, which takes half as much", change("it has fewer digits"))
        )
    return Explanation("One result", "It is a single request, so nothing has piled up.", fixes)


_MAKE_DENSE = ("toarray", "todense", "to_dense")
_NOT_FOR_SPARSE = ("array", "asarray", "dot", "len", "multiply")
_MAKE_ARRAY = ("array", "asarray")
GROUP = ("groupby", "pivot_table")
_COMPARE_ALL = ("cdist", "corrcoef", "cosine_similarity", "linear_kernel", "outer", "pairwise_distances", "rbf_kernel")

# An entry is tried if a library was running one of its functions, or the statement calls one. With none, it always is.
KNOWN: list[tuple[tuple[str, ...], Callable[[Request], Explanation | None]]] = [
    (("merge", "join"), _merge),
    (("get_dummies", "one_hot", "to_categorical"), _dummies),
    (_MAKE_DENSE, _dense),
    ((*GROUP, "result_index_and_ids", "_reindex_output"), _groups),
    (("pivot", "pivot_table", "unstack", "crosstab"), _pivot),
    (("svd",), _svd),
    ((), _strings),
    ((), _edges),
    ((), _all_pairs),
    ((), _any),
]
