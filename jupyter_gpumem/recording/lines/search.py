"""When to sample often: in a loop that mostly waits, only that catches the line that takes RAM."""

from __future__ import annotations

from dataclasses import dataclass

from jupyter_gpumem.model.sizes import MIB

_LEAST_RISES, _LEAST_BYTES = 5, 24 * MIB
_BRIEF_S, _LONGEST_PAUSE_S = 0.05, 2.0
_MOST_SAMPLES = 1500
_ENOUGH_CAUGHT = 3


@dataclass
class Search:
    """For one cell."""

    is_on: bool = False
    _rises: int = 0  # in a row, with the process mostly waiting in between
    _bytes: int = 0
    _samples: int = 0
    _caught: int = 0

    def add(self, risen_bytes: int, *, is_caught: bool, is_idle: bool, since_rise_s: float) -> None:
        """`is_idle` and `since_rise_s` are about the time since the rise before this sample."""
        if self.is_on:
            self._samples += 1
            if is_caught:
                self._caught += 1
        # The second half of one allocation follows the first at once, and is no sign that the waiting has ended.
        if since_rise_s > _LONGEST_PAUSE_S or (not is_idle and since_rise_s > _BRIEF_S):
            self._rises = self._bytes = 0
        elif risen_bytes and is_idle:
            self._rises += 1
            self._bytes += risen_bytes
        is_looping = self._rises >= _LEAST_RISES and self._bytes >= _LEAST_BYTES
        self.is_on = is_looping and self._samples < _MOST_SAMPLES and self._caught < _ENOUGH_CAUGHT
