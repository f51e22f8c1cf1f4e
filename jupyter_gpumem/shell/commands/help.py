"""`%gpumem help`: the list of commands."""

from __future__ import annotations

from jupyter_gpumem.render.wording import Table
from jupyter_gpumem.shell.command import Command, Context
from jupyter_gpumem.shell.commands import all_commands
from jupyter_gpumem.shell.output.show import show_parts


def run(context: Context, arguments: list[str]) -> None:
    rows: list[tuple[str, ...]] = [
        ("`%%gpumem`", "As a cell's first line: show that cell's report"),
        *((f"`{f'%gpumem {it.name} {it.usage}'.strip()}`", it.summary) for it in all_commands().values()),
    ]
    show_parts((), Table(("Type", "To"), rows))


COMMAND = Command("help", "", "List these commands", run)
