"""`%gpumem sidebar`: the live panel, at the side."""

from __future__ import annotations

from jupyter_gpumem.panel.hosts import colab
from jupyter_gpumem.shell.command import Command, Context, check_options, need_notebook

_MIRROR = 'choose "Mirror cell in tab" in this cell\'s menu'


def run(context: Context, words: list[str]) -> None:
    check_options(COMMAND, words)
    need_notebook(context)
    panels, here = context.panels, bool(words)
    if panels.on_colab:
        _colab_sidebar(context, here=here)
    elif here or not panels.sidebars.open():
        if not here:
            print("No JupyterLab sidebar is connected to this kernel, so the panel is shown here.")
        panels.show_widget(narrow=True)


def _colab_sidebar(context: Context, *, here: bool) -> None:
    panels = context.panels
    if not here:
        # Colab asks for consent each time, which would get in the way of every "Run all".
        if not panels.is_serving and colab.open_scratch_cell("%gpumem sidebar --here"):
            print(f"To keep the panel at the side, run the scratch cell that Colab offers, or {_MIRROR}.")
        else:
            print(f"To keep the panel at the side, {_MIRROR}.")
    panels.show_widget(narrow=True)
    try:
        panels.show_live_page()
    except (OSError, AttributeError, ImportError) as error:
        print(f"The panel updates after each cell only, because its port could not be opened: {error}")


COMMAND = Command(name="sidebar", usage="[--here]", summary="The live panel, at the side", run=run, options=("--here",))
