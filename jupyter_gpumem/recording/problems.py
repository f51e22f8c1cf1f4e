"""Faults of our own. Each costs some figures, is told once, and never reaches the user's cell."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager

from jupyter_gpumem.model.masking import MASK, masked_code
from jupyter_gpumem.probes.scan_thread import is_interruption


class Problems:
    def __init__(self) -> None:
        self._failed: set[str] = set()
        self._new: list[str] = []

    def contained(self, what: str) -> AbstractContextManager[None]:
        """A fault inside it costs the figures of `what`."""
        return _Contained(what, self.note)

    def note(self, what: str, error: Exception) -> None:
        if is_interruption(error):
            raise error
        if what not in self._failed:
            self._failed.add(what)
            self._new.append(problem_sentence(what, error))

    def take_new(self) -> tuple[str, ...]:
        new, self._new = self._new, []
        return tuple(new)


class _Contained:
    """A class, since each cell enters several and a generator costs more."""

    __slots__ = ("_note", "_what")

    def __init__(self, what: str, note: Callable[[str, Exception], None]) -> None:
        self._what, self._note = what, note

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._note(self._what, error)
        return isinstance(error, Exception)


def problem_sentence(what: str, error: Exception) -> str:
    cause = masked_code(re.sub(r"\S*[/\\]\S*", MASK, str(error)))  # it may quote a path or a key
    return f"{what} failed, so its results are unknown: {type(error).__name__}: {cause}"[:300]
