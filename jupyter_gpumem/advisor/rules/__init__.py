"""The rules. Each is one module, or one folder with what only that rule needs."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from jupyter_gpumem.advisor.rule import Rule


@cache
def all_rules() -> tuple[Rule, ...]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return tuple(sorted((module.RULE for module in modules), key=lambda rule: (rule.order, rule.code)))
