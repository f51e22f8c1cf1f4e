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


ODD_HOLDERS = """
import dataclasses
class Both(tuple):
    def __new__(cls, first, second): return super().__new__(cls, (first, second))
@dataclasses.dataclass(frozen=True)
class Frozen:
    out: object
class Meter:
    total = run()
    @property
    def mean(self): return self.total / 2
class Impatient(dict):
    def __setitem__(self, key, value): raise KeyboardInterrupt
both, top, frozen, pair = Both(run(), run()), run().max(0), Frozen(run()), Pair(run(), run())
average, impatient, nested = Meter(), Impatient(out=run()), run()
for _ in range(5000): nested = (nested,)
"""


def test_what_cannot_be_changed_is_replaced_by_its_like(notebook):
    notebook.play(SETUP, HOLDERS, ODD_HOLDERS)
    notebook.ok("%gpumem detach both top frozen.out pair.out pair.step log['sum']")
    tensors = "*both, top.values, frozen.out, *pair, log['sum'], log['recent'][0]"
    assert notebook.value(f"[it.requires_grad for it in ({tensors})]") == [False] * 7 + [True]
    assert notebook.value("type(both) is Both and type(pair) is Pair")


def test_an_error_or_an_interrupt_halfway_changes_nothing(notebook):
    notebook.play(SETUP, HOLDERS, ODD_HOLDERS)
    assert "changed nothing" in notebook.run("%gpumem detach log meter.last average.mean").stderr
    assert "changed nothing" in notebook.run("%gpumem detach log meter.last nested").stderr
    assert "no item 'loss'" in notebook.run("%gpumem detach meter.last log['loss']").stderr
    assert notebook.run("%gpumem detach log meter.last impatient['out']").status == "error"
    assert notebook.value("all(it.requires_grad for it in (log['sum'], log['recent'][0], alias[0].out, meter.last))")


def test_a_variable_that_is_not_named_keeps_its_graph_and_a_kept_gradient_stays(notebook):
    cell = "loss = run().sum()\nloss.retain_grad()\nloss.backward(retain_graph=True)\nloss.tag, losses = 'a', [loss]"
    notebook.play(SETUP, HOLDERS, cell, "%gpumem detach losses")
    assert notebook.value("[loss.requires_grad, losses[0].requires_grad]") == [True, False]
    assert notebook.value("[losses[0].grad.item(), losses[0].tag]") == [1, "a"]


def test_cycles_spares_the_gradient_of_a_variable(notebook):
    cell = """
        import warnings; warnings.simplefilter("ignore")
        for _ in range(3):
            x = torch.ones(3, requires_grad=True)
            x.pow(3).sum().backward(create_graph=True)
    """
    notebook.play(SETUP, "%gpumem detach --cycles", cell)
    assert "Detached 2 tensors" in notebook.ok("%gpumem detach --cycles").shown
    assert notebook.value("torch.autograd.grad(x.grad.sum(), x, retain_graph=True)[0].tolist()") == [6, 6, 6]
    assert "Detached 1 tensor" in notebook.ok("%gpumem detach x --cycles").shown
