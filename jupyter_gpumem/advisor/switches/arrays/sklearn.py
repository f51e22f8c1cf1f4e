"""scikit-learn's switches."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import failed_operation
from jupyter_gpumem.advisor.fixes.arguments import set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries import nearest_of
from jupyter_gpumem.advisor.proof.data.sparse import (
    ENCODERS,
    classes_behind,
    estimators_take_sparse,
    sparse_matrix_is_taken,
)
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import is_call_of, is_switched_on, keyword
from jupyter_gpumem.advisor.switches.arrays.request import FailedRequest
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, Switch


def dense_encoder(evidence: Evidence) -> str | None:
    """The class of the encoder that failed to make its result dense."""
    owners = (call.owner for call in reversed(evidence.facts.operands.calls))
    return (
        next((owner for owner in owners if owner in ENCODERS), None) if FailedRequest(evidence).is_made_dense else None
    )


def _sparse_encoder(evidence: Evidence) -> AppliedSwitch | None:
    if (encoder := dense_encoder(evidence)) is None:
        return None

    def is_dense_encoder(call: ast.Call) -> bool:
        choice = keyword(call, "sparse_output") or keyword(call, "sparse")
        is_sparse_by_default = encoder == "OneHotEncoder" and not choice
        return is_call_of(call, encoder) and not is_sparse_by_default and not is_switched_on(call, "sparse_output")

    def edit(draft: Draft) -> None:
        if any(is_call_of(call.node, "set_output", "set_config") for call in evidence.program.record.calls):
            raise CannotRewrite("`set_output` asks for a data frame, which cannot be made from a sparse matrix")
        made = nearest_of(evidence, is_dense_encoder, f"where the `{encoder}` is made")
        failed = failed_operation(evidence)
        if failed is None or not isinstance(failed.node, ast.Call):
            raise CannotRewrite("the line does not show where the result goes")
        draft.conditions.append(estimators_take_sparse(evidence, failed.node))
        for call in dict.fromkeys(call.node for call in evidence.program.record.calls):
            if is_call_of(call, "transform", "fit_transform") and encoder in classes_behind(evidence, call.func):
                draft.conditions.append(sparse_matrix_is_taken(evidence, call))
        name = "sparse" if keyword(made.node, "sparse") else "sparse_output"  # as it was called before version 1.2
        set_keyword(draft.at(made.place), made.node, name, "True")

    title = f"let the `{encoder}` store only the ones, with `sparse_output=True`"
    return AppliedSwitch(title=title, edit=edit, example=f"{encoder}(sparse_output=True)")


SWITCHES = (
    Switch(
        name="sparse encoder",
        library="scikit-learn",
        written="OneHotEncoder(sparse_output=True)",
        saves="the zeros of a column for each distinct value",
        cost="The values stay the same, but not all code takes a sparse matrix.",
        keeps_results=None,
        order=10,
        helps=("result",),
        offer=_sparse_encoder,
    ),
)
