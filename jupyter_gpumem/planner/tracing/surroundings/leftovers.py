"""Finds the fake tensors that a step has left where they could not be taken back."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from jupyter_gpumem.planner.tracing.errors import TraceError
from jupyter_gpumem.probes.scan.kinds import Form, Kinds
from jupyter_gpumem.probes.user_code import module_variables

_MOST_SEARCHED = 500_000


def refuse_leftovers(step: Callable[..., Any], is_left: Callable[[object], bool]) -> None:
    """Raises TraceError with the variables that still lead to a fake tensor."""
    scopes = (getattr(step, "__globals__", {}), module_variables(sys.modules.get("__main__")))
    variables = {name: value for scope in scopes for name, value in list(scope.items()) if not name.startswith("_")}
    if names := [f"`{name}`" for name in _holders(variables, is_left)]:
        raise TraceError(
            f"The step left a fake tensor, which has no values, in {', '.join(names)}, and it could not be taken back."
            " Make that variable again, and let the step keep nothing."
        )


def _holders(variables: dict[str, Any], is_left: Callable[[object], bool]) -> Iterator[str]:
    kinds, seen = Kinds(), {id(value) for value in variables.values()}
    pending = deque(variables.items())
    found: set[str] = set()
    while pending:
        name, value = pending.popleft()
        form = kinds.of(value).form
        if is_left(value) and name not in found:
            found.add(name)
            yield name
        elif form not in (Form.SKIP, Form.ATOM) and len(seen) < _MOST_SEARCHED and not _is_scope(value, kinds):
            fresh = [referent for referent in gc.get_referents(value) if id(referent) not in seen]
            seen.update(map(id, fresh))
            pending += [(name, referent) for referent in fresh]


def _is_scope(value: Any, kinds: Kinds) -> bool:
    """It would lead to the whole process."""
    is_library_class = kinds.of(value).form is Form.CLASS and not kinds.is_users(value)
    return is_library_class or type(value) is FrameType or (type(value) is dict and "__name__" in value)
