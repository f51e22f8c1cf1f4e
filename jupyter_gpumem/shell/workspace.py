"""A notebook as the recorder sees it."""

from __future__ import annotations

from functools import partial
from typing import Any

from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.recording.snapshots.roots import Workspace
from jupyter_gpumem.shell.ipython_compat import errors, hidden_variables, outputs


def workspace_of(shell: Any) -> Workspace:
    return Workspace(
        shell.user_ns, hidden=hidden_variables(shell), outputs=partial(outputs, shell), errors=partial(errors, shell)
    )


def add_earlier_cells(workspace: Workspace, inputs: list[str]) -> None:
    for count, source in enumerate(inputs):
        if count and source:
            workspace.sources.add(Code(source, execution_count=count))
