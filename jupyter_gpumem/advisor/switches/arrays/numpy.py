"""NumPy's switches. Those for `diag` and `svd` serve torch too."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import operations_at, place_of
from jupyter_gpumem.advisor.analyses.value_uses import uses_in
from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.proof.data.sparse import leaves_out_only_zeros, sparse_matrix_is_taken
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import arguments_of, keyword
from jupyter_gpumem.advisor.switches.arrays.request import FailedRequest
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, Switch
from jupyter_gpumem.model.report import RAM

_MAKE_ARRAY = ("array", "asarray")


def identity_with_picked_rows(evidence: Evidence) -> ast.Call | None:
    """The call in `np.eye(n)[labels]`, if that is what failed."""
    asked = FailedRequest(evidence)
    call = asked.call_of("eye", "identity")
    lookup = uses_in(evidence).parent(call) if call else None
    if not isinstance(lookup, ast.Subscript) or lookup.value is not call or asked.array is None:
        return None
    return call if len(asked.array.shape) == 2 and not isinstance(lookup.slice, (ast.Slice, ast.Tuple)) else None


def _sparse_one_hot(evidence: Evidence) -> AppliedSwitch | None:
    if (call := identity_with_picked_rows(evidence)) is None or not _is_numpys(evidence):
        return None

    def edit(draft: Draft) -> None:
        lookup, dtype = uses_in(evidence).parent(call), keyword(call, "dtype")
        has_other_keywords = len(call.keywords) > (1 if dtype else 0)
        if len(call.args) != 1 or has_other_keywords or not isinstance(lookup, ast.Subscript):
            raise CannotRewrite("`eye` is given more than a size")
        draft.conditions.append(sparse_matrix_is_taken(evidence, lookup))
        _use_scipy(draft, call, "eye_array", ', format="csr"')

    return AppliedSwitch(title="store only the ones, in a sparse matrix", edit=edit)


def _diagonal(evidence: Evidence) -> AppliedSwitch | None:
    asked = FailedRequest(evidence)
    if not asked.is_in("diag", "eye", "identity") or identity_with_picked_rows(evidence):
        return None

    def edit(draft: Draft) -> None:
        call = asked.call_of("diag")
        if call is None or not asked.is_in("diag") or len(arguments_of(call)) != 1 or not call.args:
            raise CannotRewrite("it is not the `diag` of one vector")
        if not _scale_instead(draft, call):
            if not _is_numpys(evidence):
                raise CannotRewrite("the matrix is not multiplied in that line")
            draft.conditions.append(sparse_matrix_is_taken(evidence, call, only_in_products=True))
            _use_scipy(draft, call, "diags_array", "")

    return AppliedSwitch(title="work with the diagonal alone", edit=edit)


def _scale_instead(draft: Draft, diagonal: ast.Call) -> bool:
    """Writes `(X * w)` for `X @ diag(w)`, and `(w[:, None] * X)` for `diag(w) @ X`. False for any other use."""
    evidence, stop = draft.evidence, FailedRequest(draft.evidence).stop
    product = uses_in(evidence).parent(diagonal)
    if not isinstance(product, ast.BinOp) or not isinstance(product.op, ast.MatMult):
        return False
    other = product.right if product.left is diagonal else product.left
    arrays = {node: array for operation in operations_at(evidence, stop) for node, array in operation.operands}
    sides = [arrays.get(node) for node in (diagonal.args[0], other)]
    if any(side is None or side.is_frame or side.is_sparse for side in sides):
        return False
    rewrite = draft.at(place_of(evidence, stop.statement))
    vector, matrix = rewrite.operand(diagonal.args[0]), rewrite.operand(other)
    scales_rows = product.left is diagonal and len(arrays[other].shape) > 1
    scaled = f"{vector}[:, None] * {matrix}" if scales_rows else f"{matrix} * {vector}"
    is_operand = isinstance(uses_in(evidence).parent(product), (ast.BinOp, ast.UnaryOp))
    replace_node(rewrite, product, f"({scaled})" if is_operand else scaled)
    draft.conditions.append(leaves_out_only_zeros("takes the same products"))
    return True


def _is_numpys(evidence: Evidence) -> bool:
    """Only NumPy's error gives a shape."""
    failure = evidence.snapshot.failure
    return failure is not None and failure.shape is not None and evidence.failed_device == RAM


def _use_scipy(draft: Draft, call: ast.Call, function: str, options: str) -> None:
    if "scipy" not in draft.evidence.facts.installed:
        raise CannotRewrite("SciPy is not installed")
    place = place_of(draft.evidence, FailedRequest(draft.evidence).stop.statement)
    draft.need(place, "scipy.sparse")
    rewrite = draft.at(place)
    given = [*map(rewrite.text, call.args), *map(rewrite.text, call.keywords)]
    replace_node(rewrite, call, f"sparse.{function}({', '.join(given)}{options})")


def _reduced_svd(evidence: Evidence) -> AppliedSwitch | None:
    asked = FailedRequest(evidence)
    if not asked.is_full_svd:
        return None
    edit = asked.setting("full_matrices", "False", "svd")
    return AppliedSwitch(title="use the reduced form, with `full_matrices=False`", edit=edit)


def _object_strings(evidence: Evidence) -> AppliedSwitch | None:
    asked = FailedRequest(evidence)
    if not asked.is_of_strings:
        return None
    is_made_here = asked.is_in(*_MAKE_ARRAY) and not evidence.facts.functions
    edit = asked.setting("dtype", "object", *_MAKE_ARRAY) if is_made_here else None
    return AppliedSwitch(title="keep Python's own strings, with `dtype=object`", edit=edit)


SWITCHES = (
    Switch(
        name="sparse one-hot rows",
        library="NumPy",
        written='scipy.sparse.eye_array(classes, format="csr")[labels]',
        saves="the zeros of a column for each class",
        cost="The values stay the same, but not all code takes a sparse matrix.",
        keeps_results=None,
        order=10,
        helps=("result",),
        offer=_sparse_one_hot,
    ),
    Switch(
        name="diagonal alone",
        library="NumPy",
        written="w[:, None] * X  # for np.diag(w) @ X\nscipy.sparse.diags_array(w)  # where it must be a matrix",
        saves="a square of zeros around one diagonal",
        cost="The values stay the same where the matrix is only multiplied.",
        keeps_results=None,
        order=10,
        helps=("result",),
        offer=_diagonal,
    ),
    Switch(
        name="reduced SVD",
        library="NumPy",
        written="u, s, v = np.linalg.svd(X, full_matrices=False)",
        saves="a square matrix as large as the longer side",
        cost="The singular values stay the same, and the vectors that belong to none of them are left out.",
        keeps_results=False,
        order=50,
        helps=("result",),
        offer=_reduced_svd,
    ),
    Switch(
        name="strings as objects",
        library="NumPy",
        written="np.array(texts, dtype=object)",
        saves="the padding of every string to the longest",
        cost="The texts stay the same, but a number among them is no longer made a text, and `np.char` takes none.",
        keeps_results=False,
        order=50,
        helps=("result",),
        offer=_object_strings,
    ),
)
