"""The switch of torchmetrics' metrics that keep all their inputs, such as an AUROC."""

from __future__ import annotations

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.libraries.torchmetrics import has_one_pass, metric_of, reset_each_epoch
from jupyter_gpumem.advisor.phrases import quoted
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, Switch

_SLIGHT_SHARE = 0.1  # of the size that earns a finding; metrics that are fed together may differ in size


def _reset(evidence: Evidence) -> AppliedSwitch | None:
    """All such metrics at once, since the next one would fill the device in place of the first."""
    least = _SLIGHT_SHARE * evidence.warn_above
    lists = (
        holding
        for holding in evidence.snapshot.holdings
        if holding.steps and holding.length and holding.owned_bytes >= least
    )
    by_path = {metric.path: metric for state in lists if (metric := metric_of(evidence, state))}
    metrics = [metric for metric in by_path.values() if not metric.is_reset and not has_one_pass(evidence, metric)]
    if not metrics:
        return None
    calls = [f"{metric.path}.reset()" for metric in metrics]
    title = f"call {quoted(calls, most=2)} once an epoch"
    return AppliedSwitch(title=title, edit=lambda draft: reset_each_epoch(draft, metrics), example="")


SWITCHES = (
    Switch(
        name="metric-reset",
        library="torchmetrics",
        written="metric.reset()",
        saves="the predictions and targets of all earlier epochs",
        cost="Each value of the metric then covers only its own epoch, not all the epochs so far.",
        keeps_results=False,
        order=20,
        helps=("pile",),
        offer=_reset,
    ),
)
