import re

from tests.shell.common import SETUP, row


def test_top_lists_more_holders_than_a_report_and_the_unexplained_rest(notebook):
    notebook.play(SETUP, "\n".join(f"a{k} = np.ones({k} * 2**17)" for k in range(1, 16)))
    reply = notebook.ok("%gpumem top")
    assert re.findall(r"^a(\d+) ", reply.shown, re.M) == [str(k) for k in range(15, 0, -1)]
    assert row(reply, "a15")[:4] == ["a15", "ndarray", "RAM", "15.0 MiB"]
    assert re.search(r"RAM: [\d.]+ .iB is unexplained", reply.shown)
    assert "13 smaller holders have 91.0 MiB" in notebook.ok("%gpumem top 2").shown
