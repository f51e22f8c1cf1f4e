import pytest

from tests.advisor.fixes.in_process import Example, refusal

KEEP = "seen = []\ndef keep(module, inputs, output):\n    seen.append(output.detach())"
DOUBLE = "def double(module, inputs, output):\n    return output * 2\nnet[0].register_forward_hook(double);"
REGISTER = "net[0].register_forward_hook(keep);"
TRAINING = "for x in batches:\n    net(x).sum().backward()"


@pytest.mark.parametrize(
    ("registration", "hooks_left"),
    [(f"handle = {REGISTER}", []), (REGISTER, []), (f"{DOUBLE}\n{REGISTER}", ["double"])],
    ids=["with a handle", "without a handle", "beside another hook"],
)
def test_the_command_removes_only_that_hook_and_keeps_the_first_and_last_item(registration, hooks_left):
    example = Example(KEEP, registration, TRAINING)
    (fix,) = example.fixes("hook-leak")
    variables = example.run()
    first, *_, last = variables["seen"]
    exec(fix.run, variables)
    assert [hook.__name__ for hook in variables["net"][0]._forward_hooks.values()] == hooks_left
    assert list(map(id, variables["seen"])) == [id(first), id(last)]


@pytest.mark.parametrize("last_line", ["return output * 2", "output.relu_()"])
def test_a_hook_that_changes_the_output_stays(last_line):
    (fix,) = Example(f"{KEEP}\n    {last_line}", REGISTER, TRAINING).fixes("hook-leak")
    assert refusal(fix) == "the hook also changes what the model computes, on line 4 of cell [2]"
    assert fix.run is None
