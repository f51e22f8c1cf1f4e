"""A small training step is sized from its own graph, with no walk of the variables. All else gets a whole scan."""

import pytest

from tests.support.kernel import MIB

pytestmark = pytest.mark.kernel

SETUP = """
    import time, torch
    class Net(torch.nn.Linear):
        def forward(self, rows, depth=60, extra=0):
            hidden, data = super().forward(rows), []
            for _ in range(depth):
                hidden = hidden.tanh()
                data.append(torch.ones(extra))
                time.sleep(0)
            return hidden.sum()
    net, rows = Net(4, 1024), torch.ones(256, 4)
    net(rows[:8]).backward()
"""


def seen(notebook, cell):
    """The most that the graph had saved, and whether a whole scan was taken before the cell's end."""
    notebook.ok(SETUP)
    notebook.ok(cell)
    report = notebook.report()
    return report["graph"]["peak_saved_bytes"], report["breakdown_at_peak"]["ram"] is not None


def test_the_graph_of_a_small_step_is_still_recorded(notebook):
    saved, was_scanned = seen(notebook, "net(rows).backward()")
    assert not was_scanned and 32 * MIB < saved < 61 * MIB


@pytest.mark.parametrize(
    "cell",
    [
        "%%gpumem\nnet(rows).backward()",
        "net.eval()(rows).item()",
        "net(rows, extra=2**17).backward()",
        "sum([net(rows, depth=10) for _ in range(6)]).backward()",
    ],
    ids=["asked for", "eval mode", "other growth", "several passes"],
)
def test_anything_else_gets_a_whole_scan(notebook, cell):
    saved, was_scanned = seen(notebook, cell)
    assert was_scanned and saved > 32 * MIB
