import pytest

from tests.advisor.fixes.in_process import WEIGHTS, Example, refusal

RULE = "missing-no-grad"
EDITS = {
    "the whole loop, with its comment": [
        """
          outputs = []
        - for x in batches:
        -     outputs.append(net(x))  # for the plot
        + with torch.no_grad():
        +     for x in batches:
        +         outputs.append(net(x))  # for the plot
        """
    ],
    "a comprehension": [
        """
        - outputs = [net(x) for x in batches]
        + with torch.no_grad():
        +     outputs = [net(x) for x in batches]
        """
    ],
    "the loop inside a function": [
        """
          def predict():
              predictions = []
        -     for x in batches:
        -         predictions.append(net(x))
        +     with torch.no_grad():
        +         for x in batches:
        +             predictions.append(net(x))
              return predictions
        """,
        "outputs = predict()",
    ],
    "only the lines that do not train": [
        """
          outputs = []
          for x in batches:
              optimizer.zero_grad()
              net(x).square().mean().backward()
              optimizer.step()
        -     prediction = net(x)
        -     outputs.append(prediction)
        +     with torch.no_grad():
        +         prediction = net(x)
        +         outputs.append(prediction)
        """
    ],
    "a decorator for a generator whose caller trains": [
        """
        + @torch.no_grad()
          def predict():
              for x in batches:
                  yield net(x)
        """,
        """
        outputs = []
        for output in predict():
            outputs.append(output)
            net(batches[0]).sum().backward()
        """,
    ],
}
REFUSALS = {
    "lazy = map(net, batches)\noutputs = list(lazy)": "a `with` here would be over before the model runs",
    "outputs = []\n[outputs.append(net(x)) for x in batches]": (
        "the cell would no longer show the value of its last line"
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_the_edit_leaves_the_same_outputs_without_graphs(name):
    example = Example(*EDITS[name])
    fix = example.fixes(RULE)[0]
    example.assert_edits_and_keeps(fix, f"outputs, {WEIGHTS}")
    assert [output.grad_fn for output in example.run(fix)["outputs"]] == [None] * 8


@pytest.mark.parametrize("cell", REFUSALS)
def test_no_block_is_written_where_it_would_do_nothing_or_harm(cell):
    assert refusal(Example(cell).fixes(RULE)[-1]) == REFUSALS[cell]


def test_a_stored_generator_is_detached_instead():
    example = Example("""
        - lazy = (net(x) for x in batches)
        + lazy = (net(x).detach() for x in batches)
          outputs = list(lazy)
    """)
    detach, no_grad = example.fixes(RULE)
    example.assert_edits_and_keeps(detach, "outputs")
    assert refusal(no_grad) == "a `with` here would be over before the model runs"
