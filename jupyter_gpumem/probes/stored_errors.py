"""Cuts the errors in a variable from their tracebacks. Only `%gpumem detach --errors` does this."""

from __future__ import annotations

import gc
from typing import Any

from jupyter_gpumem.probes.failures import traceback_of
from jupyter_gpumem.probes.scan.kinds import Form, Kinds, is_namespace

_ENTERED = (Form.COLLECTION, Form.MAPPING, Form.OBJECT)


def drop_tracebacks(values: list[Any]) -> int:
    """Gives their number. The frames themselves stay as they are, for a debugger that may have them too."""
    kinds, pending, seen, count = Kinds(), list(values), set(), 0
    for value in pending:
        if id(value) in seen or kinds.of(value).form not in _ENTERED or is_namespace(value):
            continue
        seen.add(id(value))
        if issubclass(type(value), BaseException) and traceback_of(value) is not None:
            BaseException.with_traceback(value, None)
            count += 1
        pending += filter(gc.is_tracked, gc.get_referents(value))
    return count
