from tests.shell.common import SETUP

HOLDERS = """
import collections, types
net, Pair = nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 2)), collections.namedtuple("Pair", "out step")
def run(): return net(torch.ones(4, 128, 8))  # a view, which cannot be detached in place
log = {"pairs": [Pair(run(), 1)], "recent": collections.deque([run()]), "sum": run().sum()}
meter, single = types.SimpleNamespace(last=run(), other=run()), run()
alias, before = log["pairs"], single.tolist()
"""


def test_detach_frees_the_graphs_and_keeps_values_and_containers(notebook):
    notebook.play(SETUP, HOLDERS)
    assert "Detached 5 tensors" in notebook.ok("%gpumem detach log single meter.last").shown
    tensors = "alias[0].out, log['recent'][0], log['sum'], single, meter.last, meter.other"
    assert notebook.value(f"[it.requires_grad for it in ({tensors})]") == [False] * 5 + [True]
    assert notebook.value("single.tolist() == before and alias is log['pairs']")
    assert "nothing has changed" in notebook.ok("%gpumem detach net log").shown
    assert notebook.value("net[0].weight.requires_grad")


def test_a_wrong_name_changes_nothing(notebook):
    notebook.play(SETUP, HOLDERS)
    assert "Did you mean 'meter'" in notebook.run("%gpumem detach single metre").stderr
    assert "no attribute 'first'" in notebook.run("%gpumem detach single meter.first").stderr
    assert notebook.value("single.requires_grad")
