"""`%gpumem panel`: the live panel, in a cell's output."""

from __future__ import annotations

from jupyter_gpumem.shell.command import Command, Context, check_options, need_notebook


def run(context: Context, words: list[str]) -> None:
    check_options(COMMAND, words)
    if words:
        context.panels.close_outputs()
        print("The panels in this notebook's outputs are closed. %gpumem panel opens one again.")
        return
    need_notebook(context)
    context.panels.show_widget(narrow=False)
    if context.panels.on_colab:
        print("On Colab this panel updates after each cell. %gpumem sidebar also updates while one runs.")


COMMAND = Command(
    name="panel", usage="[--close]", summary="The live panel, in this cell's output", run=run, options=("--close",)
)
