"""`%gpumem help`: the list of commands."""

from __future__ import annotations

from jupyter_gpumem.render.wording.tables import Table
from jupyter_gpumem.shell.command import Command, Context
from jupyter_gpumem.shell.commands import all_commands
from jupyter_gpumem.shell.output.show import show_parts


def run(context: Context, arguments: list[str]) -> None:
    rows: list[tuple[str, ...]] = [("`%%gpumem`", "As a cell's first line: show that cell's report")]
    for command in all_commands().values():
        typed = f"%gpumem {command.name} {command.usage}".strip()
        rows.append((f"`{typed}`", command.summary))
    show_parts((), Table(("Type", "To"), rows))


COMMAND = Command(name="help", usage="", summary="List these commands", run=run)
