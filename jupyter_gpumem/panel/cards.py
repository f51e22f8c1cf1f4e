"""What a finding's card says and offers in each of its states.

Only the page can see a cell's present text, and a busy kernel could not be told of it. So a finding has one card for
each thing that the page may see, as `protocol.Sight` lists them, and the view draws the one that applies.
"""

from __future__ import annotations

from jupyter_gpumem.model.report import Finding, FindingState, Fix, Followed
from jupyter_gpumem.model.sizes import MIB, format_size, on_device
from jupyter_gpumem.panel.protocol import SIGHTS, Card, Offer, Sight
from jupyter_gpumem.render.outcomes import NO_LONGER_SEEN, OLD_CODE_IS_LEFT
from jupyter_gpumem.render.wording.phrases import listed

_STEPS_DID_NOT_HELP = "The steps are done, but the latest scan still shows this memory."


def cards_of(followed: Followed, shown: Finding) -> dict[Sight, Card]:
    """`shown` is the finding with its secrets masked."""
    return {sight: _card(followed, shown, sight) for sight in SIGHTS}


def offers_of(fix: Fix, followed: Followed) -> dict[Sight, Offer]:
    return {sight: _offer(fix, followed, sight) for sight in SIGHTS}


def _card(followed: Followed, shown: Finding, sight: Sight) -> Card:
    if sight == "ended":
        return _warning(shown, number=None)
    if followed.state is FindingState.DONE and (card := _done(followed, shown, sight)):
        return card
    card = _by_state(followed, shown, sight)
    if sight == "changed":
        card["notice"], card["runs_cell"] = _about_a_changed_cell(followed)
    elif sight == "gone":
        card["notice"] = "The cell is no longer in this notebook, so it cannot be edited."
    return card


def _by_state(followed: Followed, shown: Finding, sight: Sight) -> Card:
    card = _warning(shown, shown.number)
    if followed.state is FindingState.STILL_HELD:
        card["notice"] = _STEPS_DID_NOT_HELP
    elif followed.state is FindingState.UNSEEN:
        card = _note(shown, NO_LONGER_SEEN)
    elif followed.state in (FindingState.RELEASED, FindingState.DONE) and shown.standing:
        card = _note(shown, OLD_CODE_IS_LEFT if sight in ("as_ran", "unseen") else "That memory is free now.")
    return card


def _warning(shown: Finding, number: int | None) -> Card:
    heading = "▲ Warning" if shown.severity == "warning" else "● Note"
    heading = heading if number is None else f"{heading} {number}"
    return {"tone": shown.severity, "heading": heading, "text": shown.message, "notice": "", "runs_cell": False}


def _note(shown: Finding, text: str) -> Card:
    """The finding's own message would say that the memory is held."""
    heading = f"● Finding {shown.number}"
    return {"tone": "note", "heading": heading, "text": text, "notice": "", "runs_cell": False}


def _done(followed: Followed, shown: Finding, sight: Sight) -> Card | None:
    """None while the page does not show that the old code has gone."""
    fix = followed.fix
    if fix.edits and sight in ("as_ran", "unseen"):
        return None
    if not shown.standing and sight != "fixed":
        return None
    sentences = [_what_came_back(followed, shown)] if shown.standing else ["Done."]
    waiting = [f"[{edit.execution_count}]" for edit in fix.edits if edit.execution_count not in fix.rerun]
    if waiting and sight == "fixed":
        sentences.append(f"The edit takes effect the next time that you run cell {listed(waiting)}.")
    elif waiting and sight == "changed":
        sentences.append("Your new code is checked the next time that you run it.")
    return {"tone": "done", "heading": "", "text": " ".join(sentences), "notice": "", "runs_cell": False}


def _what_came_back(followed: Followed, shown: Finding) -> str:
    holder = f"`{shown.holder}`" if shown.holder else "the code"
    if followed.freed_bytes < MIB:
        return f"Done: {holder} has let go, though little memory came back."
    return f"Done: {format_size(followed.freed_bytes)} {on_device(shown.device)} came back from {holder}."


def _about_a_changed_cell(followed: Followed) -> tuple[str, bool]:
    """The notice, and whether to offer a run.

    There is one only if running that one cell is all that the fix itself would do. So a cell that trains gets none,
    and nor does one that needs another cell or a command before it.
    """
    fix = followed.fix
    news = "The cell has changed since it ran, and this finding is about its old code."
    edited = tuple(edit.execution_count for edit in fix.edits)
    if len(edited) == 1 and fix.rerun == edited and not (fix.run or followed.finding.cause):
        return f"{news} Run it to have the new code checked.", True
    return f"{news} The new code is checked the next time that you run it.", False


def _offer(fix: Fix, followed: Followed, sight: Sight) -> Offer:
    is_chosen = followed.chosen == fix.title
    is_under_way = is_chosen and bool(followed.done)
    offer: Offer = {"applies": False, "applies_and_runs": False, "copies_edit": False, "steps": "hidden"}
    if sight == "ended":  # its steps are of a kernel that has gone
        offer["copies_edit"] = True
    elif sight == "unseen":
        offer["copies_edit"] = True
        offer["steps"] = "listed" if is_chosen else "hidden"
    elif not fix.edits:
        offer["steps"] = "to-run" if is_chosen else "hidden"
    elif sight == "as_ran":
        offer["applies"] = True
        offer["applies_and_runs"] = fix.is_lossless and bool(followed.cells)
        offer["steps"] = "listed" if is_under_way else "hidden"
    elif sight == "fixed":
        offer["steps"] = "to-run"
    elif fix.run and not (fix.release or fix.rerun or followed.finding.cause):
        offer["steps"] = "to-run"  # it frees the memory in place, whatever has become of the cell
    return offer
