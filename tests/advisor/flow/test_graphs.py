"""Which values are tied to an autograd graph, and which of them a backward pass uses."""

import pytest

from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.flow.values import Data, Forward, GraphLeaf, upstream
from tests.advisor.flow.common import calls, effects, kinds, only, run, variable


@pytest.mark.parametrize(
    ("expression", "variant", "graph", "cut"),
    [
        ("x * 2", Data, False, False),
        ("net(x)", Forward, True, False),
        ("net(x).mean() + 1", Data, True, False),
        ("torch.cat([net(x), x])", Data, True, False),
        ("net.weight", GraphLeaf, True, False),
        ("torch.ones(4, requires_grad=True)", GraphLeaf, True, False),
        ("torch.ones(4, requires_grad=False)", Data, False, False),
        ("net(x).detach()", Data, False, True),
        ("net(x).item()", Data, False, True),
        ("float(net(x))", Data, False, True),
        ("net(x).shape", Data, False, True),
    ],
)
def test_the_graph_of_an_expression(expression, variant, graph, cut):
    result = only(run(f"result = {expression}"), "result")
    assert (type(result), result.graph, result.cut) == (variant, graph, cut)


@pytest.mark.parametrize(
    ("cell", "graph"),
    [
        ("with torch.no_grad():\n    y = net(x)", False),
        ("with torch.inference_mode():\n    y = net(x)", False),
        ("with torch.inference_mode(False):\n    y = net(x)", True),
        ("with torch.set_grad_enabled(False):\n    y = net(x)", False),
        ("with torch.no_grad():\n    pass\ny = net(x)", True),
        ("with torch.no_grad():\n    with torch.enable_grad():\n        y = net(x)", True),
        ("@torch.no_grad()\ndef predict(): return net(x)\ny = predict()", False),
        ("def predict(): return net(x)\nwith torch.no_grad():\n    y = predict()", False),
    ],
)
def test_no_grad_holds_in_its_block_and_in_the_functions_called_there(cell, graph):
    assert variable(run(cell), "y").graph is graph


def test_a_forward_pass_knows_what_made_its_model():
    assert only(run("loss = nn.MSELoss()(net(x), x)"), "loss").callee_maker == "torch.nn.MSELoss"


def test_a_model_that_only_the_scan_has_seen_makes_a_forward_pass():
    assert kinds(run("y = loaded(x)", models=["loaded"])) == ["forward"]
    assert kinds(run("y = loaded(x)")) == ["unknown"]


def test_requires_grad_makes_each_name_of_the_tensor_a_leaf():
    record = run("same = x\nx.requires_grad_()")
    assert isinstance(only(record, "same"), GraphLeaf)
    assert only(record, "x") is only(record, "same")


def test_a_backward_pass_reaches_what_its_loss_came_from_up_to_a_detach():
    record = run("used = net(x)\ncut = net(x)\nidle = net(x)\n(used + cut.detach()).backward()")
    trained = Program(record).trained
    assert [name for name in ("used", "cut", "idle") if only(record, name) in trained] == ["used"]


def test_what_is_added_to_a_list_afterwards_is_no_part_of_a_result():
    record = run("early, late = net(x), net(x)\nout = [early]\nloss = sum(out)\nout.append(late)")
    sources = upstream([variable(record, "loss")])
    assert [name for name in ("early", "late") if only(record, name) in sources] == ["early"]


def test_a_checkpointed_call_is_followed_and_marked():
    record = run("from torch.utils.checkpoint import checkpoint\ny = checkpoint(net, x)")
    assert only(record, "y").is_checkpointed and only(record, "y").graph
    assert kinds(record) == ["forward"]


def test_the_effects_of_a_training_step():
    record = run("""
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        optimizer.zero_grad()
        net(x).backward()
        optimizer.step()
    """)
    assert effects(record) == [
        ("clears-grad", "optimizer.zero_grad()"),
        ("forward", "net(x)"),
        ("backward", "net(x).backward()"),
        ("step", "optimizer.step()"),
        ("write", "optimizer.step()"),
    ]
    assert calls(record) == [".parameters", "torch.optim.SGD", ".zero_grad", ".backward", ".step"]
