"""Edits the call of Lightning's `Trainer`."""

from __future__ import annotations

from jupyter_gpumem.advisor.fixes.arguments import set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries import nearest_call


def set_trainer_arguments(draft: Draft, **values: object) -> None:
    """Each value is written as `str` gives it."""
    call = nearest_call(draft.evidence, "Trainer".__eq__, "where the `Trainer` is made")
    for name, value in values.items():
        set_keyword(draft.at(call.place), call.node, name, str(value))
