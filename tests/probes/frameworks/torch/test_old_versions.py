"""Saved tensors on torch 2.6 to 2.9. `make test-oldest` runs these."""

from importlib.metadata import version

import pytest

from tests.support.kernel import MIB
from tests.support.models import SETUP

pytestmark = pytest.mark.skipif(tuple(map(int, version("torch").split(".")[:2])) >= (2, 10), reason="needs old torch")

LEAK = """
    outs = []
    for x, _ in batches:
        outs.append(net(x))  # <-
"""
# Each pass saves three tensors of 256 x 512 floats: GELU's input, dropout's mask and the last layer's input.
LEAKED_BYTES = 24 * 3 * 256 * 512 * 4


def test_plain_saved_tensors_are_read_exactly(notebook):
    played = notebook.play(SETUP, LEAK)
    assert played.report["graph"]["saved_bytes"] == LEAKED_BYTES + 24 * 256 * 8 * 4  # with the batches
    assert "about" not in played.first["message"]


def test_a_spent_graph_saves_nothing(notebook):
    graph = notebook.play(SETUP, "loss = net(batches[0][0]).sum()\nloss.backward()").report["graph"]
    assert graph["nodes"] > 0
    assert graph["saved_bytes"] == 0


def test_a_custom_function_is_read(notebook):
    cell = """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x * 2, None)
                return x.square().sum()
        out = Square.apply(net[0].weight)
    """
    assert notebook.play(SETUP, cell).report["graph"]["saved_bytes"] == 512 * 8 * 4


@pytest.mark.parametrize("unpack", ["lambda key: store.pop(key)", "store.pop"])
def test_tensors_behind_hooks_are_estimated_and_never_unpacked(notebook, unpack):
    cell = f"""
        import itertools
        store, keys = {{}}, itertools.count()
        def pack(tensor):
            store[key := next(keys)] = None
            return key
        outs = []
        with torch.autograd.graph.saved_tensors_hooks(pack, {unpack}):
            for x, _ in batches:
                outs.append(net(x))
    """
    played = notebook.play(SETUP, cell, "%gpumem")
    assert notebook.value("len(store) == next(keys) > 0")
    assert played.report["graph"]["saved_bytes"] is None
    assert played.warnings == []  # the hooks kept nothing, and the counters show it


def test_a_leak_behind_hooks_is_sized_by_the_counters(notebook):
    cell = """
        outs = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor):
            for x, _ in batches:
                outs.append(net(x))
    """
    for played in (notebook.play(SETUP, cell), notebook.play("%gpumem")):
        assert (played.first["rule"], played.first["holder"]) == ("missing-no-grad", "outs")
        assert "about" in played.first["message"]
        assert played.first["bytes"] == pytest.approx(LEAKED_BYTES, abs=8 * MIB)


def test_where_the_layout_is_unknown_the_rules_work_from_the_counters(notebook):
    slots = "__import__('jupyter_gpumem.probes.frameworks.torch.access', fromlist='_').loaded_torch()._old_slots"
    notebook.play(SETUP)
    notebook.run(f"vars({slots}).update(_tried=True, _no_tensor=None)", silent=True)
    try:
        played = notebook.play(LEAK)
        assert played.report["graph"]["saved_bytes"] is None
        assert played.first["bytes"] == pytest.approx(LEAKED_BYTES, abs=8 * MIB)
        assert (played.first["rule"], played.first["holder"]) == ("missing-no-grad", "outs")
    finally:
        notebook.run(f"vars({slots}).update(_tried=False)", silent=True)


def test_a_subclass_is_not_asked_for_anything(notebook):
    cell = """
        from torch.utils._pytree import tree_map_only
        asked = []
        class Logged(torch.Tensor):
            @staticmethod
            def __new__(cls, inner):
                made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
                made.inner = inner
                return made
            @classmethod
            def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
                asked.append(str(op))
                found = op(*tree_map_only(cls, lambda it: it.inner, args), **(kwargs or {}))
                return tree_map_only(torch.Tensor, cls, found)
        out = Logged(torch.ones(4)).requires_grad_().exp()
        asked.clear()
    """
    played = notebook.play(SETUP, cell, "%gpumem")
    assert played.report["graph"]["nodes"] == 2
    assert notebook.value("asked") == []
