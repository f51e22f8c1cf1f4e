"""pandas' switches."""

from __future__ import annotations

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.proof.data.sparse import nothing_uses_the_frame
from jupyter_gpumem.advisor.switches.arrays.request import FailedRequest
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, Switch


def _sparse_dummies(evidence: Evidence) -> AppliedSwitch | None:
    asked = FailedRequest(evidence)
    if not asked.is_in("get_dummies"):
        return None
    return AppliedSwitch(
        title="store only the ones, with `sparse=True`",
        edit=asked.setting("sparse", "True", "get_dummies"),
        conditions=[nothing_uses_the_frame(evidence, asked.call_of("get_dummies"))],
    )


def _observed_groups(evidence: Evidence) -> AppliedSwitch | None:
    asked = FailedRequest(evidence)
    if not asked.adds_empty_groups:
        return None
    edit = asked.setting("observed", "True", "groupby", "pivot_table")
    return AppliedSwitch(title="keep only the groups that occur, with `observed=True`", edit=edit)


SWITCHES = (
    Switch(
        name="sparse dummies",
        library="pandas",
        written="pd.get_dummies(frame, sparse=True)",
        saves="the zeros of a column for each distinct value",
        cost="The values stay the same, but not all code takes sparse columns.",
        keeps_results=None,
        order=10,
        helps=("result",),
        offer=_sparse_dummies,
    ),
    Switch(
        name="observed groups",
        library="pandas",
        written="frame.groupby(keys, observed=True)",
        saves="a group for each combination of categories that no row has",
        cost="The combinations that no row has are left out.",
        keeps_results=False,
        order=50,
        helps=("result",),
        offer=_observed_groups,
    ),
)
