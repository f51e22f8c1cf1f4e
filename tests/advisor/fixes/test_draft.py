"""An edit that needs a module imports it, and never takes its name from a variable."""

from tests.advisor.fixes.in_process import Example, refusal


def test_a_missing_import_is_added_at_the_top_of_the_cell():
    cell = """
        + import torch
          first = batches[0]
        - outputs = [net(x) for x in batches]
        + with torch.no_grad():
        +     outputs = [net(x) for x in batches]
    """
    example = Example("del torch", cell)
    example.assert_edits_and_keeps(example.fixes("missing-no-grad")[0], "outputs")


def test_a_variable_with_the_modules_name_is_not_overwritten():
    fixes = Example("torch = 'a lamp'", "outputs = [net(x) for x in batches]").fixes("missing-no-grad")
    assert refusal(fixes[-1]) == "`torch` means something else here"
