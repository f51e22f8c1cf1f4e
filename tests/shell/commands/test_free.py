import re

from tests.shell.common import SETUP
from tests.support.kernel import MIB


def test_free_drops_every_pin_and_no_variable(notebook):
    notebook.play(SETUP, "import weakref\nshown = np.ones(2**22)\nalive = weakref.ref(shown)\nshown", "del shown")
    notebook.ok("kept = np.ones(2**21)\n_7 = kept\nkept")
    notebook.run("def fit():\n    net = nn.Linear(2048, 2048)\n    1 / 0\nfit()")
    shown = notebook.ok("%gpumem free").shown
    assert 47 <= float(re.search(r"RAM: ([\d.]+) MiB freed", shown)[1]) < 64
    assert "`net` in `fit()` (Linear)" in shown and "%debug" in shown
    assert notebook.value("[alive() is None, kept.nbytes, _7 is kept, len(Out)]") == [True, 16 * MIB, True, 0]
    assert "Nothing came back" in notebook.ok("%gpumem free").shown
    count = notebook.ok("20 + 1").execution_count
    assert notebook.value(f"[_, Out[{count}]]") == [21, 21]
