"""`%gpumem panel`, `sidebar`, `history` and `export`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpumem.panel import colab
from jupyter_gpumem.render import html, text
from jupyter_gpumem.render.charts import history as chart
from jupyter_gpumem.render.charts.bundle import chart_bundle
from jupyter_gpumem.render.export import history_page, write_whole
from jupyter_gpumem.render.history import history_table
from jupyter_gpumem.shell.command import Command, no_arguments, unknown
from jupyter_gpumem.shell.show import show

if TYPE_CHECKING:
    from jupyter_gpumem.shell.extension import Extension

_MOST_CHARTED_CELLS = 200  # an output is saved in the notebook, and the export has them all
_MIRROR = 'choose "Mirror cell in tab" in this cell\'s menu'


def _panel(extension: Extension, words: list[str]) -> None:
    _accept(PANEL, words)
    if words:
        extension.panels.close_outputs()
        print("The panels in this notebook's outputs are closed. %gpumem panel opens one again.")
        return
    _need_notebook(extension)
    extension.panels.show_widget(narrow=False)
    if extension.panels.on_colab:
        print("On Colab this panel updates after each cell. %gpumem sidebar also updates while one runs.")


def _sidebar(extension: Extension, words: list[str]) -> None:
    _accept(SIDEBAR, words)
    _need_notebook(extension)
    panels, here = extension.panels, bool(words)
    if panels.on_colab:
        _colab_sidebar(extension, here)
    elif here or not panels.sidebars.open():
        if not here:
            print("No JupyterLab sidebar is connected to this kernel, so the panel is shown here.")
        panels.show_widget(narrow=True)


def _colab_sidebar(extension: Extension, here: bool) -> None:
    panels = extension.panels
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


def _history(extension: Extension, words: list[str]) -> None:
    no_arguments("history", words)
    reports = extension.recorder.reports[-_MOST_CHARTED_CELLS:]
    if not reports:
        print("No cell has been recorded yet. Run one, then try again.")
        return
    if len(extension.recorder.reports) > len(reports):
        print(f"These are the latest {len(reports)} cells. %gpumem export FILE.html has them all.")
    if hasattr(extension.shell, "kernel"):
        figure, drawing = chart.history_figure(reports), chart.history_drawing(reports)
        words_only = "A chart of each cell's change and peak"
        display(chart_bundle(figure, drawing, words_only, extension.panels.on_colab), raw=True)
    table = history_table(reports)
    show(text.table_text(table), html.page(html.table_html(table)))


def _export(extension: Extension, words: list[str]) -> None:
    names = [word for word in words if not word.startswith("--")]
    _accept(EXPORT, [word for word in words if word not in names])
    # The suffix keeps a slip of the hand from overwriting a notebook or a data file.
    if len(names) != 1 or not names[0].lower().endswith((".html", ".htm")):
        raise UsageError("%gpumem export needs one file name that ends in .html. Put it in quotes if it has spaces.")
    path, reports = Path(os.path.expanduser(names[0])), list(extension.recorder.reports)
    try:
        write_whole(path, history_page(reports, source="--no-source" not in words))
    except OSError as error:
        raise UsageError(f"Could not write {path}: {error.strerror or error}.") from None
    print(f"Wrote {len(reports)} cell{'' if len(reports) == 1 else 's'} to {path.absolute()}")


def _accept(command: Command, words: list[str]) -> None:
    for word in words:
        if word not in command.options:
            raise UsageError(f"%gpumem {command.name}: {unknown('option', word, command.options)}")


def _need_notebook(extension: Extension) -> None:
    if not hasattr(extension.shell, "kernel"):
        raise UsageError("The live panel needs a notebook. In a terminal, %gpumem shows the same figures.")


PANEL = Command("panel", "[--close]", "The live panel, in this cell's output", _panel, ("--close",))
SIDEBAR = Command("sidebar", "[--here]", "The live panel, at the side", _sidebar, ("--here",))
HISTORY = Command("history", "", "A chart and a table of all cells", _history)
EXPORT = Command(
    "export", "FILE.html [--no-source]", "The whole history as one page that opens offline", _export, ("--no-source",)
)
