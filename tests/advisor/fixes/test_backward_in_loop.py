import pytest

from tests.advisor.fixes.in_process import GRADIENTS, WEIGHTS, Example, refusal

RULE = "backward-outside-loop"


def test_each_term_of_a_sum_gets_its_own_backward():
    example = Example("""
          total = 0
          for x in batches:
        -     total += net(x).square().mean()
        - total.backward()
        +     part = net(x).square().mean()
        +     part.backward()
        +     total += part.detach()
    """)
    example.assert_edits_and_keeps(example.fixes_before("total.backward", RULE)[0], f"total, {GRADIENTS}")


def test_a_divisor_goes_into_the_loop_and_zero_grad_above_the_loop():
    example = Example("""
          total = 0
        + optimizer.zero_grad()
          for x in batches:
        -     total += net(x).square().mean()
        - optimizer.zero_grad()
        - (total / len(batches)).backward()
        +     part = net(x).square().mean()
        +     (part / len(batches)).backward()
        +     total += part.detach()
          optimizer.step()
    """)
    example.assert_edits_and_keeps(example.fixes_before("optimizer.zero_grad", RULE)[0], f"total, {GRADIENTS}")


def test_a_count_that_is_known_only_after_the_loop_divides_the_gradients():
    example = Example("""
          losses = []
          for x in batches:
              loss = net(x).square().mean()
        -     losses.append(loss)
        - torch.stack(losses).mean().backward()
        +     loss.backward()
        +     losses.append(loss.detach())
        + for group in optimizer.param_groups:
        +     for weight in group["params"]:
        +         if weight.grad is not None:
        +             weight.grad /= len(losses)
          optimizer.step()
          optimizer.zero_grad()
    """)
    example.assert_edits_and_keeps(example.fixes_before("torch.stack", RULE)[0], f"losses, {WEIGHTS}")


@pytest.mark.parametrize(
    ("start", "backward", "reason"),
    [
        ("0", "total.sqrt().backward()", "the loss is not a sum of the terms"),
        (
            "0",
            "total.backward(retain_graph=True)",
            "the arguments of `backward()` may not hold for each term by itself",
        ),
        ("net(batches[0]).sum()", "total.backward()", "the sum has other terms"),
    ],
)
def test_any_other_loss_keeps_its_one_backward(start, backward, reason):
    example = Example(f"total = {start}\nfor x in batches:\n    total += net(x).square().mean()\n{backward}")
    fix = example.fixes_before(backward, RULE)[-1]
    assert (refusal(fix), fix.keeps_results) == (reason, False)
