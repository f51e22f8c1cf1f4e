"""Stops a cell just before the RAM limit, so that the kernel and what is in it survive."""

from __future__ import annotations

import os
import re

from jupyter_gpumem.model.errors import MemoryGuardError
from jupyter_gpumem.model.masking import escaped
from jupyter_gpumem.model.sizes import MIB, format_size
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.frames import Stack
from jupyter_gpumem.probes.open_files import files_being_written

_LEAST_MARGIN_BYTES = 64 * MIB
_MARGIN_SHARES = (0.03, 0.12)  # of the limit: the least and the most
_REACTION_S = 0.25  # the growth of this long must fit into the margin
_LEAST_GROWTH_BYTES = 16 * MIB  # so that a cell can still save or delete things when RAM is already at the limit
_SAVES = re.compile(r"_?(save|dump)|to_(csv|feather|hdf|json|parquet|pickle)$")
_STEPS = ("step", "wrapper", "apply_gradients", "apply")  # torch wraps every `step`, a subclass's too


class Guard:
    """For one cell. `watch` runs on the sampler's thread, and `stop` on the cell's.

    It goes by the RAM that the system cannot take back: RSS without mapped files, and what child processes use.
    """

    def __init__(self, used: int) -> None:
        self.has_stopped = False
        self._floor = used  # the lowest use since the cell began, or was last stopped
        self._mark = (clock.monotonic(), used)
        self._growth = 0  # the most within one reaction time
        self._alarm: tuple[int, int] | None = None  # the use and the limit
        self._was_swallowed = False
        self._open_files: set[tuple[str, int]] = set()
        self._step = 0  # the most growth between two readings, from the one that came near the limit
        self._last = used

    def note_open_files(self) -> None:
        """At the cell's start, so that a file that is merely open is not taken for a save."""
        self._open_files = files_being_written()

    def watch(self, used: int, limit: int) -> bool:
        """Whether the cell should be stopped."""
        now = clock.monotonic()
        self._growth = max(self._growth, used - self._mark[1])
        if now - self._mark[0] >= _REACTION_S:
            self._mark = (now, used)
        least, most = (share * limit for share in _MARGIN_SHARES)
        is_near = used >= limit - min(most, max(least, _LEAST_MARGIN_BYTES, self._growth))
        self._step = max(self._step, used - self._last) if is_near else 0
        self._last = used
        self._floor = min(self._floor, used)
        self._was_swallowed &= is_near  # code that catches the error and lets go of memory has handled it
        self._alarm = (used, limit) if is_near and used - self._floor >= _LEAST_GROWTH_BYTES else None
        return self._alarm is not None

    def stop(self, stack: Stack) -> BaseException | None:
        """The error to raise in the cell, if now is the time."""
        if (alarm := self._alarm) is None:
            return None
        used, limit = alarm
        # A save or a step may use up the margin. At the limit the system would kill the kernel, and spoil it too.
        unfinished = self._unfinished_work(stack)
        if unfinished and used + self._step < limit:
            return None
        self._alarm = None
        text = (
            f"RAM reached {format_size(used)} of its limit of {format_size(limit)}, so jupyter-gpumem stopped the "
            "cell. Your variables are still there."
        )
        if unfinished:
            text += f" There was no room to finish {unfinished}."
        self._floor, self.has_stopped = used, True
        # `except Exception` does not catch an interrupt.
        error = KeyboardInterrupt(text) if self._was_swallowed else MemoryGuardError(text)
        self._was_swallowed = True
        return error

    def _unfinished_work(self, stack: Stack) -> str | None:
        """What stopping now would spoil, in words."""
        if written := files_being_written() - self._open_files:
            names = sorted({escaped(os.path.basename(path)) for path, _ in written})
            return f"writing {', '.join(names)}, which may be incomplete"
        for frame, _ in stack:
            if _SAVES.match(frame.f_code.co_name):
                return f"`{frame.f_code.co_name}`, so what it saves may be incomplete"
        if _is_in_optimizer_step(stack):
            return "the optimizer's step, so it may have updated only some of the weights"
        return None


def _is_in_optimizer_step(stack: Stack) -> bool:
    in_step = False
    for frame, _ in stack:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name in _STEPS and ("optim" in module or "Optim" in getattr(code, "co_qualname", "")):
            in_step = True
        elif "closure" in code.co_name:  # Lightning and LBFGS run forward and backward inside the step
            in_step = False
    return in_step
