"""A bare `%gpumem`: memory as it is now."""

from __future__ import annotations

from jupyter_gpumem.shell.command import Command, Context
from jupyter_gpumem.shell.show import show_report


def run(context: Context, arguments: list[str]) -> None:
    report = context.recorder.inspect()
    context.notices.mark_shown(report)
    show_report(report, now=True)


COMMAND = Command("", "", "Memory now, its largest holders and the open findings", run)
