"""The calls that are known to build far more than they are given, in words. The table of switches has their edits."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.account import in_use_at_failure
from jupyter_gpumem.advisor.analyses.failure import (
    as_requested,
    failed_operation,
    operations_at,
)
from jupyter_gpumem.advisor.fixes.blocks import in_blocks
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.shapes.calls import MOVES
from jupyter_gpumem.advisor.source.syntax import called_names
from jupyter_gpumem.advisor.switches.arrays.numpy import identity_with_picked_rows
from jupyter_gpumem.advisor.switches.arrays.request import FailedRequest
from jupyter_gpumem.advisor.switches.arrays.sklearn import dense_encoder
from jupyter_gpumem.model.facts.values import Array, Model, Shape
from jupyter_gpumem.model.report import Fix
from jupyter_gpumem.model.sizes import MIB, counted

_LEAST_FACTOR = 4  # by which the result is larger than any input
_FEWEST_ROWS = 100  # on each side of a table of pairs
_SPARSE = """edges, size = torch.stack([targets, sources]), len({nodes})
adjacency = torch.sparse_coo_tensor(edges, edge_weights, (size, size))
summed = torch.sparse.mm(adjacency, {nodes})"""


class Explanation(NamedTuple):
    subject: str
    why: str
    fixes: Sequence[Fix] = ()  # beside those of the switches
    array: Array | None = None  # where it knows better than the error


def explain(asked: FailedRequest) -> Explanation | None:
    for known_call in _KNOWN:
        if explanation := known_call(asked):
            return explanation
    return None


def _rows_of_merged_tables(asked: FailedRequest) -> list[int]:
    for call in asked.evidence.facts.operands.calls:
        if call.function in ("merge", "join") and len(call.arrays) > 1:
            return [table.shape[0] for table in call.arrays.values()][:2]
    return []


def _merge(asked: FailedRequest) -> Explanation | None:
    rows = _rows_of_merged_tables(asked)
    if not rows or not asked.array or max(asked.array.shape) <= _LEAST_FACTOR * sum(rows):
        return None
    why = (
        f"Tables of {rows[0]:,} and {rows[1]:,} rows give {counted(max(asked.array.shape))} rows. A key that repeats"
        " on both sides gives a row for each pair: a many-to-many merge."
    )
    title = "Merge on more columns, or first reduce one side to one row per key, with `drop_duplicates` or `groupby`"
    example = "right = right.drop_duplicates(keys)\nboth = left.merge(right, on=keys)"
    fix = offer(title, change("only you know which of the duplicates are meant"), example=example)
    return Explanation("The merge", why, [fix])


def _alignment(asked: FailedRequest) -> Explanation | None:
    is_joining = asked.is_in("_join_non_unique", "get_join_indexers_non_unique")
    if not is_joining or not asked.is_in("align", "_align_for_op", "_align_series", "_align_frame"):
        return None
    why = (
        "pandas matches the rows of two operands by their index. Where a label repeats on both sides, as it may after"
        " `concat`, it makes a row for each pair."
    )
    title = "Match the rows by position, with `.to_numpy()` on one side, or give both a unique index"
    example, failed = "", failed_operation(asked.evidence)
    if failed and isinstance(node := failed.node, ast.BinOp):
        by_position = ast.Call(ast.Attribute(node.right, "to_numpy"), [], [])
        example = ast.unparse(ast.BinOp(node.left, node.op, by_position))
    fix = offer(title, change("only you know whether the rows are in the same order"), example=example)
    return Explanation("Aligning the repeated index", why, [fix])


def _dummies(asked: FailedRequest) -> Explanation | None:
    is_by_hand = identity_with_picked_rows(asked.evidence) is not None
    if not (is_by_hand or dense_encoder(asked.evidence) or asked.is_in("get_dummies", "one_hot", "to_categorical")):
        return None
    values = f"of {asked.array.shape[-1]:,} distinct values" if asked.array else "distinct value"
    why = f"It makes a column for each {values}, and nearly all of its entries are 0."
    ids = offer("Keep the ids as a `category` column, or give them to an embedding or a loss that takes class numbers")
    return Explanation("The table of dummies" if asked.is_in("get_dummies") else "The one-hot table", why, [ids])


def _dense(asked: FailedRequest) -> Explanation | None:
    if not asked.is_made_dense:
        return None
    sparse = next((array for array in asked.inputs if array.is_sparse and as_requested(asked.evidence, array)), None)
    why = "A sparse matrix stores only the entries that are not 0, and a dense one stores all the others too."
    return Explanation("The dense matrix", why, array=sparse)


def _groups(asked: FailedRequest) -> Explanation | None:
    if not asked.adds_empty_groups:
        return None
    why = "On columns of type `category` it makes a group for every combination of them, even those that no row has."
    return Explanation("The table of all groups", why)


def _pivot(asked: FailedRequest) -> Explanation | None:
    if not asked.is_in("pivot", "pivot_table", "unstack", "crosstab"):
        return None
    why = "It has a cell for every pair of a row and a column, and most of them are empty."
    title = "Keep the long form, with `groupby([...]).sum()`, or build a `scipy.sparse.coo_array` from the codes"
    return Explanation("The wide table", why, [offer(title)])


def _svd(asked: FailedRequest) -> Explanation | None:
    if not asked.is_full_svd:
        return None
    return Explanation("The full SVD", "A full SVD makes a square matrix as large as the longer side of its input.")


def _diagonal(asked: FailedRequest) -> Explanation | None:
    if not asked.is_in("diag", "eye", "identity"):
        return None
    return Explanation("The diagonal matrix", "All its other entries are 0, and are stored too.")


def _strings(asked: FailedRequest) -> Explanation | None:
    if not asked.array or not asked.is_of_strings:
        return None
    why = f"NumPy pads every string to the longest, which has {int(asked.array.dtype[2:]):,} characters."
    return Explanation("The array of strings", why)


def _edges(asked: FailedRequest) -> Explanation | None:
    nodes = "x" if asked.is_in("propagate") else None  # as torch_geometric calls its lookup
    rows: Array | None = None
    for lookup in operations_at(asked.evidence, asked.stop, with_earlier=True):
        if lookup.kind == "lookup" and as_requested(asked.evidence, lookup.result):
            (node, table), (_, index) = lookup.operands
            if len(index.shape) == 1 and asked.size >= _LEAST_FACTOR * table.bytes:
                nodes, rows = ast.unparse(node), lookup.result
    if nodes is None:
        return None
    why = "The lookup copies a row for each index. In a graph that is one for each edge, and edges far outnumber nodes."
    title = "Use a sparse matrix product, which never builds those rows, or a chunk or a sample of the edges at a time"
    same = doubt("they stay the same if each row is only weighted and added up")
    return Explanation("A row for each edge", why, [offer(title, same, example=_SPARSE.format(nodes=nodes))], rows)


def _all_pairs(asked: FailedRequest) -> Explanation | None:
    table = _table_of_pairs(asked)
    # For a sparse product SciPy asks only for the stored pairs, so the size shows no table.
    if table is None and not asked.is_in("_matmul_sparse", "_mul_sparse_matrix"):
        return None
    if _belongs_to_attention(asked, table):
        return None
    why = "It has an entry for each pair of rows that share a column."
    if table:
        length, width = _sides(table)
        why = f"By its size, it probably compares each of {length:,} rows with each of {width:,}."
    is_needed_at_once = (table and _is_triangle(table)) or asked.is_in("fit", "fit_predict", "fit_transform")
    if is_needed_at_once:
        title = "Use a sample of the rows (half of them take a quarter as much), or a method that needs no such table"
        return Explanation("The table of all pairs", why, [offer(title, change("it sees other rows or pairs"))], table)
    failed = failed_operation(asked.evidence)
    rows = table or Array((asked.size // MIB, MIB), dtype="bool", item_bytes=1)
    blocks = in_blocks(asked.evidence, failed.node if failed and table else None, rows, asked.device)
    if blocks.result:  # the operands' shapes are known
        why = why.replace("By its size, it probably", "It")
    return Explanation("The table of all pairs", why, [blocks.fix], table)


def _belongs_to_attention(asked: FailedRequest, table: Array | None) -> bool:
    """Attention is part of a step. Its mask is a table of one sample's positions."""
    if "softmax" in called_names(asked.stop.body) and asked.size <= asked.limit:
        return True
    call = asked.evidence.facts.outermost
    return bool(table and call and table.shape[0] in call.inputs[0].shape[1:])


def _is_triangle(table: Array) -> bool:
    """It has each pair once, as SciPy keeps distances."""
    return len(table.shape) == 1


def _sides(table: Array) -> Shape:
    if _is_triangle(table):
        length = math.isqrt(2 * table.shape[0]) + 1
        return length, length
    return table.shape[:2]


def _table_of_pairs(asked: FailedRequest) -> Array | None:
    """The first table that the live arrays' lengths give, and that has the size of the request."""
    inputs = _real_inputs(asked)
    if any(asked.size < _LEAST_FACTOR * array.bytes for array in inputs):
        return None
    shapes_of_copies = [sorted(array.shape) for array in inputs]
    layer_width = _width_of_failed_layer(asked)
    for table in _possible_tables(asked):
        shape = table.shape
        if min(shape[:2]) < _FEWEST_ROWS or sorted(shape) in shapes_of_copies or layer_width in shape:
            continue
        if requested := as_requested(asked.evidence, table):
            return asked.array if asked.array and sorted(asked.array.shape) == sorted(shape) else requested
    return None


def _real_inputs(asked: FailedRequest) -> list[Array]:
    """The dense inputs that take the memory of their shape, but for squares, which may be the table itself."""
    in_use = in_use_at_failure(asked.evidence)
    inputs = []
    for array in asked.inputs:
        is_view = array.library == "torch" and array.bytes > in_use  # such as `expand` makes
        is_square = len(array.shape) == 2 and array.shape[0] == array.shape[1]
        if not (array.is_sparse or is_view or is_square):
            inputs.append(array)
    return inputs


def _width_of_failed_layer(asked: FailedRequest) -> int | None:
    innermost = asked.evidence.facts.innermost
    layer = innermost.model if innermost else None
    return layer.out_features if layer and layer.largest and not layer.largest.layer else None


def _possible_tables(asked: FailedRequest) -> Iterator[Array]:
    phase, operation, inputs = asked.evidence.facts.phase, failed_operation(asked.evidence), asked.inputs
    can_never_fit = asked.size > asked.limit
    variables = asked.stop.variables.values() if can_never_fit else ()
    widths = {model.out_features for model in variables if isinstance(model, Model) and model.out_features}
    # Two different lengths come about in many ways, as in a layer's result. One length twice is seldom an accident.
    pairs = [(array, array) for array in (*inputs, *variables) if isinstance(array, Array) and array.shape]
    if can_never_fit or phase is None:
        pairs += product(inputs, inputs)
    has_vectors = phase == "backward" or (operation is not None and operation.kind == "elementwise")
    for one, other in dict.fromkeys(pairs):
        rows, columns = one.shape[0], other.shape[0]
        triangle = (rows * (rows - 1) // 2,)
        shapes: list[Shape] = [(rows, columns), (max(one.shape), max(other.shape)), triangle]
        if has_vectors:
            shapes.append((rows, *other.shape[-2:]))
            shapes += [(rows, columns, width) for width in widths]
        for shape in shapes:
            yield replace(one, shape=shape)


def _any(asked: FailedRequest) -> Explanation | None:
    operation, array = failed_operation(asked.evidence), asked.array
    if asked.evidence.facts.phase or asked.size * asked.copies < (asked.limit / 2 if array else asked.limit):
        return None
    is_attention = "softmax" in called_names(asked.stop.body) and (array is None or len(array.shape) > 2)
    if is_attention or (operation and (operation.model or operation.callee in MOVES)):  # each has its own rule
        return None
    fixes = [offer("Check that this is the size that you meant. If it is, work on a part at a time")]
    if operation and array and (blocks := in_blocks(asked.evidence, operation.node, array, asked.device)).fix.edits:
        fixes = [blocks.fix]
    if array and array.dtype in ("float64", "int64") and asked.size < 1.5 * asked.limit:
        narrower = array.dtype.replace("64", "32")
        fixes.append(offer(f"Use {narrower}, which takes half as much", change("it has fewer digits")))
    why = "It is a single request, so nothing has piled up."
    if asked.copies > 1:
        why = f"`{asked.stop.frame.function}()` needs at least {asked.copies} results of that size at once."
    return Explanation("One result", why, fixes)


# The first that explains the request is taken.
_KNOWN = (_alignment, _merge, _dummies, _dense, _groups, _pivot, _svd, _diagonal, _strings, _edges, _all_pairs, _any)
