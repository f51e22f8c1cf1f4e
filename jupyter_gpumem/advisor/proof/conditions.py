"""The one place where a fix gets its `keeps_results`, from conditions that each hold, fail or are unknown."""

from __future__ import annotations

from dataclasses import dataclass

from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.model.report import Fix


@dataclass(frozen=True)
class Condition:
    claim: str  # such as "no backward pass goes through `losses`"
    holds: bool | None
    obstacle: str = ""  # what stands in the way, with its line


def unless(claim: str, obstacle: str | None) -> Condition:
    """The outcome of a check, which holds if that has found nothing. Only this package's checks call it."""
    return Condition(claim, holds=None, obstacle=obstacle) if obstacle else Condition(claim, holds=True)


def doubt(text: str) -> Condition:
    """What a suggestion depends on, in the words that the user reads. An edit is checked, with `unless`."""
    return Condition("", holds=None, obstacle=text)


def change(text: str) -> Condition:
    """A way in which results do change."""
    return Condition("", holds=False, obstacle=text)


def offer(
    title: str, *conditions: Condition, run: str | None = None, refusal: CannotRewrite | None = None, example: str = ""
) -> Fix:
    """A fix that says yes only if it has conditions and all hold. `refusal` is why it has no edit."""
    remark = f"No edit is offered, since {refusal}." if refusal else ""
    failed = next((condition for condition in conditions if condition.holds is False), None)
    unmet = failed or next((condition for condition in conditions if condition.holds is None), None)
    if unmet is None:
        reason = conditions[0].claim if conditions else ""
    else:
        reason = f"they stay the same if {unmet.claim}, but {unmet.obstacle}" if unmet.claim else unmet.obstacle
    return Fix(
        title,
        keeps_results=unmet.holds if unmet else bool(conditions) or None,
        reason=reason,
        run=run,
        remark=remark,
        example=example,
    )


def suggest(
    title: str, *conditions: Condition, run: str | None = None, refusal: CannotRewrite | None = None, example: str = ""
) -> Fix:
    """For code that the user is to write. No check has seen that code, so it never says yes."""
    return offer(
        title,
        *(condition for condition in conditions if not condition.holds),
        run=run,
        refusal=refusal,
        example=example,
    )
