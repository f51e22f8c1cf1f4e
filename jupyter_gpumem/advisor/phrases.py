"""Wording that several rules share."""

from __future__ import annotations

from collections.abc import Sequence

from jupyter_gpumem.advisor.analyses.graph_cases import MOST_OF_A_CASE, Case
from jupyter_gpumem.model.evidence import Snapshot, main_device
from jupyter_gpumem.model.holdings import Holding, common_path
from jupyter_gpumem.model.sizes import format_size, on_device

_MOST_OTHERS = 2


def named(holding: Holding, path: str | None = None) -> str:
    function = holding.root.function
    return f"`{path or holding.path}`" + (f" in `{function}()`" if function and not function.startswith("<") else "")


def holds_graph(case: Case, snapshot: Snapshot) -> str:
    """Such as "`preds` holds 1.88 GiB of autograd graph on cuda:0"."""
    lead = case.lead.holding
    if lead.root.kind == "temporary":
        subjects = [f"`{case.holder}`" if case.holder else "A loop"]
    else:
        subjects = [named(lead, case.holder), *_other_holders(case, snapshot)]
    subject, verb = listed(subjects), "held" if snapshot.running else "hold" if subjects[1:] else "holds"
    # Nodes are sized by an average, and a scan during the cell need not have caught the most.
    is_estimate = snapshot.saved_bytes is None or 2 * (snapshot.saved_bytes or 0) < case.bytes
    hedge = "about " if is_estimate else "at least " if snapshot.running or snapshot.truncated else ""
    return f"{subject} {verb} {hedge}{format_size(case.bytes)} of autograd graph {on_device(main_device(case.amounts))}"


def _other_holders(case: Case, snapshot: Snapshot) -> list[str]:
    """Those that it takes, beside the first variable, to account for most of the bytes."""
    roots = {case.lead.holding.root}
    names: list[str] = []
    for member in sorted(case.members, key=lambda it: -it.graph_bytes):
        held = snapshot.graph_amounts({it.index for it in case.members if it.holding.root in roots})
        if sum(held.values()) >= MOST_OF_A_CASE * case.bytes:
            break
        if len(names) == _MOST_OTHERS:
            return [*names, "others"]
        if member.holding.root not in roots and member.holding.root.kind != "temporary":
            roots.add(member.holding.root)
            names.append(named(member.holding, common_path([member.holding, *(it.holding for it in case.members)])))
    return names


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
