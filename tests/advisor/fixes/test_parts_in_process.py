"""`test_parts.py` has more forms, and runs them on a device."""

from tests.advisor.fixes.in_process import GRADIENTS, FailingExample

WIDE_NET = "net = nn.Sequential(nn.Linear(2, ROWS), nn.Tanh(), nn.Linear(ROWS, 1))\nx = torch.randn(ROWS, 2)"


def test_inference_in_parts_gives_the_same_and_keeps_no_graphs():
    cell = """
          net.eval()
        - out = net(x)
        + with torch.no_grad():
        +     out = torch.cat([net(part) for part in x.split(64)])
    """
    example = FailingExample(WIDE_NET, cell)
    example.assert_edits_and_keeps(example.fixes("oversized-batch")[0], "out")


def test_training_in_checkpointed_parts_gives_the_same_gradients():
    cell = """
        + from torch.utils.checkpoint import checkpoint
        - out = net(x)
        + out = torch.cat([checkpoint(net, part, use_reentrant=False) for part in x.split(32)])
          out.square().mean().backward()
    """
    example = FailingExample(WIDE_NET, cell)
    example.assert_edits_and_keeps(example.fixes("oversized-batch")[0], f"out, {GRADIENTS}")
