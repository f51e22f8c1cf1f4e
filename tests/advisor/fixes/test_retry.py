"""The steps by hand after a cell has run out of memory."""

from tests.advisor.fixes.in_process import FailingExample

DATA = "predicted, wanted = torch.ones(ROWS, 1), torch.ones(ROWS)"


def test_the_error_is_freed_and_only_the_failed_cell_runs_again():
    fix = FailingExample(DATA, "errors = predicted - wanted").fixes("broadcast-blowup")[0]
    assert (fix.release, fix.run, fix.rerun) == ((), "%gpumem free", (3,))
    assert fix.is_lossless and fix.remark == ""


def test_an_edited_function_is_defined_again_first():
    function = "def subtract(left, right):\n    return left - right"
    fix = FailingExample(DATA, function, "errors = subtract(predicted, wanted)").fixes("broadcast-blowup")[0]
    assert [edit.execution_count for edit in fix.edits] == [3]
    assert (fix.release, fix.run, fix.rerun) == ((), "%gpumem free", (3, 4))


def test_a_variable_that_the_failed_cell_has_changed_is_made_again():
    fix = FailingExample(DATA, "wanted += 1\nerrors = predicted - wanted").fixes("broadcast-blowup")[0]
    assert (fix.release, fix.run, fix.rerun) == ((), "%gpumem free\nwanted = torch.ones(ROWS)", (3,))
    assert not fix.is_lossless


def test_a_training_step_that_would_be_taken_twice_is_named():
    fix = FailingExample(DATA, "optimizer.step()\nerrors = predicted - wanted").fixes("broadcast-blowup")[0]
    assert fix.remark == (
        "Cell [3] starts over, so any training steps that it took before it failed are taken a second time."
    )
    assert not fix.is_lossless
