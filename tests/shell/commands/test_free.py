import re

import pytest

from tests.shell.common import SETUP
from tests.support.kernel import MIB, Kernel


def test_free_drops_every_pin_and_no_variable(notebook):
    notebook.play(SETUP, "import weakref\nshown = np.ones(2**22)\nalive = weakref.ref(shown)\nshown", "del shown")
    notebook.ok("kept = np.ones(2**21)\n_7 = kept\nkept")
    notebook.run("def fit():\n    net = nn.Linear(2048, 2048)\n    1 / 0\nfit()")
    shown = notebook.ok("%gpumem free --all").shown
    assert 47 <= float(re.search(r"RAM: ([\d.]+) MiB freed", shown)[1]) < 64
    assert "`net` in `fit()` (Linear)" in shown and "%debug" in shown
    assert notebook.value("[alive() is None, kept.nbytes, _7 is kept, len(Out)]") == [True, 16 * MIB, True, 0]
    assert "Nothing came back" in notebook.ok("%gpumem free").shown
    count = notebook.ok("20 + 1").execution_count
    assert notebook.value(f"[_, Out[{count}]]") == [21, 21]


TRAIN = """
import weakref
def train():
    global alive
    model, table = nn.Linear(1024, 1024), np.ones(2**21)
    alive = [weakref.ref(model), weakref.ref(table)]
    {end}
"""


@pytest.mark.parametrize("end", ["return model, table", "return {'runs': [[model]], 'data': table}", "1 / 0"])
def test_free_keeps_the_only_copy_of_a_model_and_gives_the_line_that_names_it(notebook, end):
    notebook.play(SETUP, "model = 'taken'" + TRAIN.format(end=end))
    notebook.run("train()")
    for _ in range(2):
        shown = notebook.ok("%gpumem free").shown
        assert notebook.value("[it() is not None for it in alive]") == [True, False]
    assert "Linear" in shown and "4.00 MiB of weights" in shown
    notebook.ok(re.search(r"run `(.+?)`", shown)[1])
    assert notebook.value("[model, model_2 is alive[0]()]") == ["taken", True]
    assert "Kept" not in notebook.ok("%gpumem free").shown


def test_free_all_drops_the_model_and_names_each_large_result(notebook):
    notebook.play(SETUP, TRAIN.format(end="return model"), "train()", "np.ones(2**21)")
    shown = notebook.ok("%gpumem free --all").shown
    assert "they are gone: `Out[4]` (Linear), `Out[5]` (ndarray, 16.0 MiB)." in shown
    assert notebook.value("alive[0]() is None")


def test_no_fix_that_drops_the_only_copy_of_a_model_keeps_results(notebook):
    finding = notebook.play(SETUP, "nn.Linear(2048, 2048)", "%gpumem").first
    assert [(it["run"], it["keeps_results"]) for it in finding["fixes"]] == [
        ("%gpumem free", None),
        ("%gpumem free --all", False),
    ]
    assert "the only copy of `Out[3]` (Linear) is lost" in finding["fixes"][1]["reason"]


SMALL_BLOCKS = "blocks = [bytes([1]) * 50_000 for _ in range(4000)]\nafter = bytes([1]) * 50_000"


@pytest.mark.kernel
def test_the_headline_says_when_the_allocator_keeps_freed_memory_and_it_can_be_handed_back():
    with Kernel() as kernel:  # with malloc as users have it
        kernel.ok(SMALL_BLOCKS + "\n41 + 1")
        headline = kernel.ok("%%gpumem\ndel blocks").shown.splitlines()[0]
        assert "is freed, but the allocator keeps it" in headline and "`%gpumem free --cache`" in headline
        before = kernel.report()["memory"]["ram"]
        assert "handed back to the system" in kernel.ok("%gpumem free --cache").shown
        assert before["rss"] - kernel.report()["memory"]["ram"]["rss"] == pytest.approx(before["returnable"], rel=0.1)
        assert "allocator" not in kernel.ok("%gpumem").shown and kernel.value("Out[2]") == 42
