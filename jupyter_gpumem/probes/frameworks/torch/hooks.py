"""Names the functions that are registered as a module's hooks."""

from __future__ import annotations

from collections import Counter
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from jupyter_gpumem.probes.scan.kinds import Kinds, class_variables, variables_of

_MOST_WRAPPERS = 4


def count_hooks(table: dict[Any, Any], kinds: Kinds, found: dict[str, int]) -> None:
    """Raise each function name's count in `found` to the number of its copies in one module's table."""
    codes = filter(None, (_code_of(hook, kinds) for hook in list(dict.values(table))))
    # A cell that is run again compiles the same function anew, so copies are told by their instructions.
    for (name, _, _), copies in Counter((code.co_name, code.co_code, code.co_names) for code in codes).items():
        found[name] = max(found.get(name, 0), copies)


def _code_of(hook: Any, kinds: Kinds) -> CodeType | None:
    for _ in range(_MOST_WRAPPERS):
        if type(hook) is FunctionType:
            return hook.__code__
        kind = kinds.of(hook)
        if type(hook) is MethodType:
            hook = hook.__func__
        elif type(hook) is partial:
            hook = hook.func
        elif kind.name == "_WrappedHook":
            hook = variables_of(hook, kind).get("hook")
        else:
            hook = class_variables(type(hook)).get("__call__")
    return None
