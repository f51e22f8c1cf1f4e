"""`%gpumem history`: a chart and a table of the cells."""

from __future__ import annotations

from IPython.display import display

from jupyter_gpumem.advisor.source.own_commands import is_own_command
from jupyter_gpumem.model.sharing import shared
from jupyter_gpumem.render import html, text
from jupyter_gpumem.render.charts import history as chart
from jupyter_gpumem.render.charts.bundle import chart_bundle
from jupyter_gpumem.render.history import history_table
from jupyter_gpumem.shell.command import Command, Context, no_arguments
from jupyter_gpumem.shell.ipython_compat import has_kernel
from jupyter_gpumem.shell.output.show import show

_MOST_CHARTED_CELLS = 200  # an output is saved in the notebook, and the export has them all


def run(context: Context, words: list[str]) -> None:
    no_arguments("history", words)
    work = [report for report in context.recorder.reports if not is_own_command(report.cell.source)]
    reports = [shared(report, title=True) for report in work[-_MOST_CHARTED_CELLS:]]
    if not reports:
        print("No cell has been recorded yet. Run one, then try again.")
        return
    if len(work) > len(reports):
        print(f"These are the latest {len(reports)} cells. %gpumem export FILE.html has them all.")
    if has_kernel(context.shell):
        figure, drawing = chart.history_figure(reports), chart.history_drawing(reports)
        words_only = "A chart of each cell's change and peak"
        display(chart_bundle(figure, drawing, words_only, on_colab=context.panels.on_colab), raw=True)
    table = history_table(reports)
    show(text.table_text(table), html.page(html.table_html(table)))


COMMAND = Command(name="history", usage="", summary="A chart and a table of all cells", run=run)
