"""Wording that several rules share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jupyter_gpumem.advisor.analyses.graph_cases import MOST_OF_A_CASE, Case
from jupyter_gpumem.model.evidence import Snapshot, main_device
from jupyter_gpumem.model.holdings import Holding, common_path
from jupyter_gpumem.model.report import Finding, Fix, Severity
from jupyter_gpumem.model.sizes import format_size, on_device

_MOST_OTHERS = 2


def named(holding: Holding, path: str | None = None) -> str:
    function = function_of(holding)
    return f"`{path or holding.path}`" + (f" in `{function}()`" if function else "")


def function_of(holding: Holding) -> str | None:
    """The one that it is a local of. A lambda or a comprehension has no name to give."""
    function = holding.root.function
    return function if function and not function.startswith("<") else None


def graph_finding(
    rule: str, severity: Severity, case: Case, snapshot: Snapshot, why: str, fixes: Iterable[Fix], ending: str = ""
) -> Finding:
    """Its message is such as "`preds` holds 1.88 GiB of autograd graph on cuda:0", and then `ending`."""
    lead, device = case.lead.holding, main_device(case.amounts)
    others = [] if lead.root.kind == "temporary" else _other_holders(case, snapshot)
    subjects = [named(lead, case.holder) if case.holder else "A loop", *(named(*other) for other in others)]
    subjects[_MOST_OTHERS + 1 :] = ["others"] * (len(others) > _MOST_OTHERS)
    verb = "held" if snapshot.running else "hold" if others else "holds"
    # Nodes are sized by an average, and a scan during the cell need not have caught the most.
    is_estimate = snapshot.saved_bytes is None or 2 * (snapshot.saved_bytes or 0) < case.bytes
    hedge = "about " if is_estimate else "at least " if snapshot.running or snapshot.truncated else ""
    return Finding(
        rule,
        severity,
        f"{listed(subjects)} {verb} {hedge}{format_size(case.bytes)} of autograd graph {on_device(device)}{ending}",
        why,
        case.bytes,
        device,
        case.holder,
        case.location,
        fixes=tuple(fixes),
        function=function_of(lead),
        other_holders=tuple(path for _, path in others[:_MOST_OTHERS]),
    )


def _other_holders(case: Case, snapshot: Snapshot) -> list[tuple[Holding, str]]:
    """Those that it takes, beside the first variable, to account for most of the bytes. Each has its path."""
    roots = {case.lead.holding.root}
    found: list[tuple[Holding, str]] = []
    for member in sorted(case.members, key=lambda member: -member.graph_bytes):
        held = snapshot.graph_amounts({member.index for member in case.members if member.holding.root in roots})
        if sum(held.values()) >= MOST_OF_A_CASE * case.bytes or len(found) > _MOST_OTHERS:
            break
        if member.holding.root not in roots and member.holding.root.kind != "temporary":
            roots.add(member.holding.root)
            found.append((member.holding, common_path([member.holding, *(member.holding for member in case.members)])))
    return found


def listed(words: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(names: Sequence[str], last: str = "and", most: int | None = None) -> str:
    """Such as "`a`, `b` and 3 more"."""
    shown = [f"`{name}`" for name in names[:most]]
    if len(shown) < len(names):
        shown.append(f"{len(names) - len(shown)} more")
    return listed(shown, last)


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def rows_of(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
