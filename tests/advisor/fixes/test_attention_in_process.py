"""`test_attention.py` has more forms, and runs them on a device."""

import pytest

from tests.advisor.fixes.in_process import FailingExample, refusal

MIXER = """
          from torch.nn import functional as F
          class Mixer(nn.Module):
              def __init__(self):
                  super().__init__()
                  self.qkv = nn.Linear(2, 6)
              def forward(self, x):
                  q, k, v = self.qkv(x).chunk(3, -1)"""
STEP = "mixer = Mixer()\nout = mixer(torch.randn(1, 1, ROWS, 2))\nout.mean().backward()"
EDITS = {
    "scaled": """
        -         scores = q @ k.transpose(-2, -1) / 2
        -         weights = scores.softmax(-1)
        -         return weights @ v
        +         return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=1 / 2)
    """,
    "not scaled, in one line": """
        -         return F.softmax(q @ k.mT, dim=-1) @ v
        +         return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=1.0)
    """,
}


@pytest.mark.parametrize("name", EDITS)
def test_the_fused_function_gives_the_same_output_and_gradients(name):
    example = FailingExample(MIXER + EDITS[name], STEP)
    example.assert_edits_and_keeps(example.fixes("oversized-batch")[0], "out, mixer.qkv.weight.grad")


def test_weights_that_other_code_reads_are_not_fused():
    body = """
                  weights = (q @ k.mT).softmax(-1)
                  self.sharpness = weights.max()
                  return weights @ v
    """
    fix = FailingExample(MIXER + body, STEP).fixes("oversized-batch")[0]
    assert refusal(fix) == "other code uses the scores or the weights"
