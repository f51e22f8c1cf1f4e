"""Gives `watch()` the notebook and the settings, where there are any. A script does not import IPython for it."""

from __future__ import annotations

import linecache
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from types import FunctionType

from jupyter_gpumem.advisor.rules import all_rules
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.sizes import parse_size
from jupyter_gpumem.probes.user_code import is_user_file
from jupyter_gpumem.recording.options import Options
from jupyter_gpumem.recording.snapshots.roots import Workspace
from jupyter_gpumem.recording.watch import Watch
from jupyter_gpumem.shell.ipython_compat import inputs, running_shell
from jupyter_gpumem.shell.workspace import add_earlier_cells, workspace_of


def watch_here(warn_above: int | str | None, ram_limit: int | str | None, ignore: Iterable[str] | None) -> Watch:
    notebook, options = _surroundings()
    if warn_above is not None:
        options.warn_above = parse_size(warn_above)
    if ram_limit is not None:
        options.ram_limit = parse_size(ram_limit)
    if ignore is not None:
        options.ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        codes = [rule.code for rule in all_rules()]
        for code in options.ignore:
            if code not in codes:
                raise ValueError(f"There is no rule {code!r}. The rules are {', '.join(codes)}.")
    return Watch(options, notebook)


def watch_for(function: object) -> Watch:
    """For a call that a launcher makes. In a spawned process only the function leads to the user's variables."""
    notebook, options = _surroundings()
    while type(function) is partial:
        function = function.func
    if notebook is None and type(function) is FunctionType and is_user_file(file := function.__code__.co_filename):
        notebook = Workspace(function.__globals__)
        notebook.sources.add(Code("".join(linecache.getlines(file)), file=file))
    return Watch(options, notebook)


def _surroundings() -> tuple[Workspace | None, Options]:
    shell = running_shell()
    if shell is None:
        return None, Options()
    from jupyter_gpumem.shell import extension

    if (loaded := extension.current()) is not None:
        return loaded.recorder.workspace, replace(loaded.recorder.options, guard=False)  # the cell has one already
    workspace = workspace_of(shell)
    add_earlier_cells(workspace, inputs(shell))
    return workspace, Options()
