import pytest

from tests.advisor.fixes.in_process import GRADIENTS, Example, refusal

HELPER = "def score(x):\n    return net(x).square().mean()"
TERMS = {
    "net(x).square().mean()": "checkpoint(net, x, use_reentrant=False).square().mean()",
    "net(input=x).square().mean()": (
        "checkpoint(lambda inputs: net(**inputs), dict(input=x), use_reentrant=False).square().mean()"
    ),
    "score(x)": "checkpoint(score, x, use_reentrant=False)",
}


def root_of_sum(setup, term):
    """The square root rules out a backward pass for each term, so that checkpointing is the first fix."""
    cell = f"""
        + from torch.utils.checkpoint import checkpoint
          total = 0
          for x in batches:
        -     total += {term}
        +     total += {TERMS.get(term)}
          total.sqrt().backward()
    """
    example = Example(setup, cell)
    return example, example.fixes_before("total.sqrt", "backward-outside-loop")[0]


@pytest.mark.parametrize("term", TERMS)
def test_checkpointed_passes_give_the_same_gradients(term):
    example, fix = root_of_sum(HELPER, term)
    example.assert_edits_and_keeps(fix, f"total, {GRADIENTS}")


def test_batch_norm_is_said_to_update_twice():
    example, fix = root_of_sum("net.insert(1, nn.BatchNorm1d(256));", "net(x).square().mean()")
    example.assert_edits(fix)
    assert fix.keeps_results is False and "updated twice" in fix.reason
    old, new = example.run()["net"][1], example.run(fix)["net"][1]
    assert (old.num_batches_tracked, new.num_batches_tracked) == (8, 16)


def test_a_loop_without_a_model_gets_no_edit():
    _, fix = root_of_sum("weight = torch.randn(8, 256, requires_grad=True)", "(x @ weight).tanh().square().mean()")
    assert refusal(fix) == "the loop works on the weights itself, and calls no model"
