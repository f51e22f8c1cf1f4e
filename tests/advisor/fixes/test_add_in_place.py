import pytest

from tests.advisor.fixes.in_process import Example, refusal

RULE = "accumulator-copy"
LARGER_NET = "net = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256))\nweights = list(net.parameters())"
LOOP = """
          sums = [torch.zeros_like(weight) for weight in weights]
          for x in batches:
              grads = torch.autograd.grad(net(x).square().mean(), weights)"""
EDITS = {
    "a comprehension": """
        -     sums = [old + new for old, new in zip(sums, grads)]
        +     for at, (old, new) in enumerate(zip(sums, grads)):
        +         sums[at] = old + new
        +     del grads
    """,
    "a variable of the comprehension that the notebook has too": """
        -     sums = [x + new for x, new in zip(sums, grads)]
        +     for at, (x_2, new) in enumerate(zip(sums, grads)):
        +         sums[at] = x_2 + new
        +     del grads
    """,
    "a map": """
        -     sums = list(map(torch.add, sums, grads))
        +     for at, (left, right) in enumerate(zip(sums, grads)):
        +         sums[at] = torch.add(left, right)
        +     del grads
    """,
    "a list that has a second name": """
              before = sums
        -     sums = [old + new for old, new in zip(sums, grads)]
        +     sums = list(sums)
        +     for at, (old, new) in enumerate(zip(sums, grads)):
        +         sums[at] = old + new
        +     del grads
              del before
    """,
}
REFUSALS = {
    "[old + new for old, new in zip(sums, grads) if new is not None]": "the comprehension may skip items",
    "[old + new + sums[0].sum() for old, new in zip(sums, grads)]": "an item depends on the other items",
}


@pytest.mark.parametrize("name", EDITS)
def test_the_sums_stay_the_same(name):
    example = Example(LARGER_NET, LOOP + EDITS[name])
    example.assert_edits_and_keeps(example.fixes(RULE)[0], "sums, x")


@pytest.mark.parametrize("new_sums", REFUSALS)
def test_a_list_that_is_not_rebuilt_item_by_item_gets_no_edit(new_sums):
    assignment = f"""
              sums = {new_sums}
    """
    (fix,) = Example(LARGER_NET, LOOP + assignment).fixes(RULE)
    assert refusal(fix) == REFUSALS[new_sums]
