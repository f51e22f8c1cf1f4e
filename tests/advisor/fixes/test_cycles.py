"""The search for cycles would also find the garbage of other tests, so these tests state its result."""

import pytest

from jupyter_gpumem.model.evidence import Cycle
from tests.advisor.fixes.in_process import GRADIENTS, Example, refusal

pytestmark = pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")

ENGINE = "class Engine:\n    def __init__(self):\n        self.itself = self"
SECOND_ORDER = """
          norms = []
          for batch in batches:
              x = batch.clone().requires_grad_()
              x.pow(3).sum().backward(create_graph=True)"""


def fix_for_cycle(example, way, kind, attribute=None):
    cycle = Cycle(way=way, kind=kind, attribute=attribute, count=8, amounts={"ram": 2**20})
    (fix,) = example.fixes("reference-cycle", cycles=(cycle,))
    return fix


def test_a_collection_follows_the_line_that_replaces_the_object():
    loop = """
        + import gc
          for fold in range(8):
              engine = Engine()
        +     gc.collect()
              done = fold
    """
    example = Example(ENGINE, loop)
    example.assert_edits(fix_for_cycle(example, "objects", "Engine", "itself"))


def test_objects_that_no_loop_makes_get_only_a_command():
    fix = fix_for_cycle(Example(ENGINE, "engine = Engine()"), "objects", "Engine", "itself")
    assert (refusal(fix), fix.run) == ("the source shows no loop that makes them", "import gc; gc.collect();")


def test_later_lines_read_the_gradient_from_a_variable():
    read = """
        -     norms.append(x.grad.norm().item())
        +     x_grad, x.grad = x.grad, None
        +     norms.append(x_grad.norm().item())
    """
    example = Example(SECOND_ORDER + read)
    fix = fix_for_cycle(example, "gradient", "Tensor")
    example.assert_edits_and_keeps(fix, "norms")
    assert example.run(fix)["x"].grad is None


def test_a_gradient_that_the_code_sets_is_left_on_its_tensor():
    write = """
              x.grad = x.grad * 2
    """
    assert (
        refusal(fix_for_cycle(Example(SECOND_ORDER + write), "gradient", "Tensor")) == "the code sets `x.grad` itself"
    )


def test_an_output_is_kept_on_the_context_without_its_graph():
    function = """
          class Exp(torch.autograd.Function):
              @staticmethod
              def forward(ctx, x):
                  y = x.exp()
        -         ctx.y = y
        +         ctx.y = y.detach()
                  return y
              @staticmethod
              def backward(ctx, grad):
                  return grad * ctx.y
    """
    example = Example(function, "Exp.apply(net(batches[0])).sum().backward()")
    example.assert_edits_and_keeps(fix_for_cycle(example, "context", "Exp", "y"), GRADIENTS)
