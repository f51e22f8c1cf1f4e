"""The places where IPython keeps the user's objects alive: its output cache, and the last exception."""

from __future__ import annotations

import re
import sys
from typing import Any

from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.recording.snapshots.roots import Roots

_UNDERSCORES = ("_", "__", "___")
_NUMBERED = re.compile(r"_\d+")
_LAST_ERROR = ("last_value", "last_exc", "last_traceback", "last_type")


def outputs(shell: Any) -> Roots:
    cache = shell.history_manager.output_hist if shell.history_manager else {}
    found = {id(value): (Root(f"Out[{count}]", "output"), value) for count, value in list(cache.items())}
    for name in _UNDERSCORES:
        for value in (getattr(shell.displayhook, name, None), shell.user_ns_hidden.get(name)):
            found.setdefault(id(value), (Root(name, "output"), value))
    return list(found.values())


def errors(shell: Any) -> list[BaseException]:
    result = shell.last_execution_result
    found = (getattr(result, "error_in_exec", None), getattr(sys, "last_value", None), getattr(sys, "last_exc", None))
    return list({id(it): it for it in found if issubclass(type(it), BaseException)}.values())  # type: ignore[arg-type]


def drop(shell: Any) -> None:
    """Let go of all of them. A name that the user has bound themselves stays."""
    namespace, hidden = shell.user_ns, shell.user_ns_hidden
    for name in [it for it in hidden if it in _UNDERSCORES or _NUMBERED.fullmatch(it)]:
        value = hidden.pop(name)
        if name in namespace and namespace[name] is value:
            del namespace[name]
    for name in _UNDERSCORES:
        setattr(shell.displayhook, name, "")
    if shell.history_manager:
        shell.history_manager.output_hist.clear()
    if (result := shell.last_execution_result) is not None:
        result.result = result.error_in_exec = None
    for name in _LAST_ERROR:
        if hasattr(sys, name):
            delattr(sys, name)
    shell.InteractiveTB.tb = None
