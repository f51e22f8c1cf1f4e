"""The switch for code that works in chunks already, and whose chunks are too large."""

from __future__ import annotations

from jupyter_gpumem.advisor.analyses.account import account_of
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.settings.search import Setting, setting_for
from jupyter_gpumem.advisor.analyses.settings.uses import UseKind
from jupyter_gpumem.advisor.fixes.settings import lower_setting
from jupyter_gpumem.advisor.phrases import rows_of
from jupyter_gpumem.advisor.proof.parts import same_in_smaller_batches
from jupyter_gpumem.advisor.switches.arrays.request import FailedRequest
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, Lowering, Switch
from jupyter_gpumem.sizing.steps import batch_that_fits

_GUESSED_COPIES = 3  # of the result: the last chunk's, this one's, and one that is computed from it


def _smaller_chunks(evidence: Evidence) -> Lowering | None:
    asked, account = FailedRequest(evidence), account_of(evidence)
    if asked.array is None or account is None or (setting := _chunk_size(evidence, asked.array.shape)) is None:
        return None
    room = max(0, account.limit - account.in_use + account.step)
    guess = batch_that_fits(setting.size, room, _GUESSED_COPIES * asked.size)

    def to(rows: int) -> AppliedSwitch:
        return AppliedSwitch(
            title=f"take {rows_of(rows)} at a time",
            edit=lambda draft: lower_setting(draft, setting, rows),
            conditions=same_in_smaller_batches(evidence, setting, None, rows),
            needs_edit=True,
        )

    half = setting.size // 2
    return Lowering(
        name="chunk size", failed=setting.size, most=setting.size - 1, guess=max(1, min(guess, half)), to=to
    )


def _chunk_size(evidence: Evidence, shape: tuple[int, ...]) -> Setting | None:
    """The setting that one of the result's axes has its length from."""
    for length in dict.fromkeys(shape):
        setting = setting_for(evidence, length)
        if setting and setting.kind <= UseKind.STRIDE and not setting.counts_results:
            return setting
    return None


SWITCHES = (
    Switch(
        name="smaller-chunks",
        library="NumPy",
        written="for start in range(0, len(X), 1024):",
        saves="each chunk's results, in step with its size",
        cost="Smaller chunks give the same results if each row is computed by itself.",
        keeps_results=None,
        order=21,
        helps=("result",),
        offer=_smaller_chunks,
    ),
)
