import re

from tests.shell.common import SETUP, row


def test_top_lists_more_holders_than_a_report_and_the_unexplained_rest(notebook):
    notebook.play(SETUP, "\n".join(f"a{k} = np.ones({k} * 2**17)" for k in range(1, 16)))
    reply = notebook.ok("%gpumem top")
    assert re.findall(r"^a(\d+) ", reply.shown, re.M) == [str(k) for k in range(15, 0, -1)]
    assert row(reply, "a15")[:4] == ["a15", "ndarray", "RAM", "15.0 MiB"]
    assert re.search(r"RAM: [\d.]+ .iB is unexplained", reply.shown)
    assert "13 smaller holders have 91.0 MiB" in notebook.ok("%gpumem top 2").shown


def test_top_has_shape_dtype_and_the_cell_that_made_each(notebook):
    notebook.play(
        "import numpy as np, pandas as pd, torch",
        "grid = np.ones((2**10, 2**10), 'int16')\nmodel = torch.nn.Linear(1000, 1000)",
        "parts = [torch.ones(512, 512) for _ in range(3)]\nframe = pd.DataFrame(np.ones((2**17, 5)))",
        "grid += 1",
        "np.ones(2**20)",
    )
    reply = notebook.ok("%gpumem top")
    assert row(reply, "grid")[2:] == ["RAM", "2.00 MiB", "[1024, 1024]", "int16", "[3]"]
    assert row(reply, "model")[4:] == ["1,001,000 parameters", "float32", "[3]"]
    assert row(reply, "parts")[4:] == ["3 items, the first [512, 512]", "float32", "[4]"]
    assert row(reply, "frame")[4:] == ["[131072, 5]", "[4]"]
    assert row(reply, "Out[6]")[4:] == ["[1048576]", "float64", "[6]"]
