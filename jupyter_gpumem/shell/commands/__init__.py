"""The subcommands of `%gpumem`. Each module defines one as `COMMAND`, and is found by being here."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from jupyter_gpumem.shell.command import Command


@cache
def all_commands() -> dict[str, Command]:
    """By name, in alphabetical order."""
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return dict(sorted((module.COMMAND.name, module.COMMAND) for module in modules))
