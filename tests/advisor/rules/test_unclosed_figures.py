import pytest

from tests.advisor.common import SETUP, only_finding, run_fix

PLOTS = """
import io, matplotlib
matplotlib.use("agg")
import matplotlib.pyplot as plt
plt.close("all")
"""
FIGURES = {
    "in the loop": ("fig.clear()\n    plt.close(fig)", """
        for k in range(9):
            fig, ax = plt.subplots()  # <-
            ax.axis("off")
            fig.savefig(io.BytesIO(), format="raw")
        """),
    "from a helper": ("plt.clf()\n    plt.close()", """
        def draw():
            figure = plt.figure()  # <-
            return figure
        for k in range(9):
            draw().savefig(io.BytesIO(), format="raw")
        """),
}  # fmt: skip


@pytest.mark.parametrize("name", FIGURES)
def test_figures_are_closed(notebook, name):
    expected, cell = FIGURES[name]
    played = notebook.play(SETUP, PLOTS, cell)
    finding = only_finding(played, "unclosed-figures", "plt.get_fignums()")
    assert f"\n    {expected}\n    gc.collect()" in finding["fixes"][0]["edits"][0]["source"]
    notebook.ok("del fig, ax" if name == "in the loop" else "pass")
    run_fix(notebook, finding)
    assert notebook.play_fixed(played, finding["fixes"][0]).report["findings"] == []
    assert notebook.value("plt.get_fignums()") == []
