"""The edits to an optimizer. `test_weights.py` has the rule that asks for them, on a device."""

from types import SimpleNamespace

import pytest
import torch

from jupyter_gpumem.advisor.fixes.weights import fuse_optimizer, use_adafactor
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from tests.advisor.fixes.in_process import WEIGHTS, Example
from tests.support.on_cpu import flat

TRAINING = "for x in batches:\n    optimizer.zero_grad()\n    net(x).square().mean().backward()\n    optimizer.step()"
OWN_LOOP_WITH_ADAM = SimpleNamespace(trainer=None, optimizer=SimpleNamespace(kind="Adam"))


def rewritten(rewrite, cell):
    example = Example(cell, TRAINING)
    draft = example.draft()
    rewrite(draft, OWN_LOOP_WITH_ADAM)
    fix = draft.edits("Title")
    example.assert_edits(fix)
    return example.run(), example.run(fix)


def test_the_fused_optimizer_replaces_foreach_and_takes_the_same_steps():
    cell = """
        - optimizer = torch.optim.Adam(net.parameters(), foreach=True, lr=0.01)
        + optimizer = torch.optim.Adam(net.parameters(), lr=0.01, fused=True)
    """
    old, new = rewritten(fuse_optimizer, cell)
    assert flat(eval(WEIGHTS, new)) == pytest.approx(flat(eval(WEIGHTS, old)), abs=1e-4)


def test_adafactor_gets_only_the_arguments_that_it_takes():
    cell = """
        - optimizer = torch.optim.Adam(net.parameters(), lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)
        + optimizer = torch.optim.Adafactor(net.parameters(), lr=0.01, weight_decay=0.1)
    """
    _, new = rewritten(use_adafactor, cell)
    assert type(new["optimizer"]) is torch.optim.Adafactor


@pytest.mark.parametrize("arguments", ["0.01, (0.8, 0.9)", "**options"])
def test_arguments_without_a_name_rule_out_adafactor(arguments):
    with pytest.raises(CannotRewrite, match="arguments that Adafactor may not take"):
        rewritten(use_adafactor, f"options = {{}}\noptimizer = torch.optim.Adam(net.parameters(), {arguments})")
