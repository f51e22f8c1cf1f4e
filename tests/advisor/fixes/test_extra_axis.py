import pytest

from tests.advisor.fixes.in_process import FailingExample, refusal

RULE = "broadcast-blowup"
DATA = "predicted, wanted = torch.rand(ROWS, 1), torch.rand(ROWS)"
# Each has the cell, and what `errors` must then be.
EDITS = {
    "the column loses its axis": (
        """
        - errors = predicted - wanted
        + errors = predicted.squeeze(-1) - wanted
        """,
        "predicted[:, 0] - wanted",
    ),
    "an operand gets parentheses": (
        """
        - errors = predicted * 2 - wanted
        + errors = (predicted * 2).squeeze(-1) - wanted
        """,
        "predicted[:, 0] * 2 - wanted",
    ),
    "the vector gets an axis where a later line needs two": (
        """
        - errors = predicted - wanted
        + errors = predicted - wanted[:, None]
          first = errors[:, 0]
        """,
        "predicted - wanted.view(-1, 1)",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_each_row_meets_only_its_own(name):
    cell, expected = EDITS[name]
    example = FailingExample(DATA, cell)
    fix = example.fixes(RULE)[0]
    example.assert_edits(fix)
    assert fix.keeps_results is False
    variables = example.run(fix)
    assert variables["errors"].equal(eval(expected, variables))


def test_later_lines_that_need_both_shapes_rule_out_an_edit():
    example = FailingExample(DATA, "errors = predicted - wanted\nfirst = errors[:, 0]\nscaled = errors * wanted")
    assert refusal(example.fixes(RULE)[0]) == "line 2 needs the other shape, and line 3 this one"
