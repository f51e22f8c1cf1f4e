"""What a `%gpumem` subcommand is made of."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from jupyter_gpumem.panel.panels import Panels
from jupyter_gpumem.recording.follow_up.open_findings import OpenFindings
from jupyter_gpumem.recording.recorder import Recorder
from jupyter_gpumem.shell.ipython_compat import has_kernel
from jupyter_gpumem.shell.output.notices import Notices


class Context(NamedTuple):
    """All that a subcommand may use."""

    shell: Any
    recorder: Recorder
    panels: Panels
    notices: Notices
    open_findings: OpenFindings

    @property
    def typed_keys(self) -> Container[str]:
        return self.recorder.workspace.sources.typed_keys


@dataclass(frozen=True, kw_only=True)
class Command:
    """`run` gets the words after the name. For bad input it raises IPython's UsageError, which shows as one line."""

    name: str  # empty for a bare `%gpumem`
    usage: str  # what follows the name, such as "FILE.html [--no-source]"
    summary: str
    run: Callable[[Context, list[str]], None]
    options: tuple[str, ...] = ()  # words offered by tab completion
    complete: Callable[[Context], Sequence[str]] | None = None  # more such words, which depend on the notebook


def unknown(what: str, word: str, valid: Sequence[str]) -> str:
    """One line for a word that is not among the valid ones, with the nearest that is."""
    nearest = get_close_matches(word, valid, n=1, cutoff=0.5)
    sentence = f"there is no {what} {word!r}."
    if nearest:
        return f"{sentence} Did you mean {nearest[0]!r}?"
    if valid:
        return f"{sentence} Choose from {', '.join(valid[:20])}."
    return sentence


def whole_number(name: str, word: str) -> int:
    if not (word.isdecimal() and len(word) < 10 and int(word) > 0):
        raise UsageError(f"%gpumem {name} needs a number from 1 up, but got {word[:40]!r}.")
    return int(word)


def no_arguments(name: str, arguments: Sequence[str]) -> None:
    if arguments:
        raise UsageError(f"%gpumem {name} takes no arguments, but got {arguments[0]!r}.")


def check_options(command: Command, words: Sequence[str]) -> None:
    for word in words:
        if word not in command.options:
            raise UsageError(f"%gpumem {command.name}: {unknown('option', word, command.options)}")


def need_notebook(context: Context) -> None:
    if not has_kernel(context.shell):
        raise UsageError("The live panel needs a notebook. In a terminal, %gpumem shows the same figures.")
