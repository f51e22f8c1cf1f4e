from tests.advisor.fixes.in_process import FailingExample

DATA = "predicted, wanted = torch.rand(ROWS, 1), torch.rand(ROWS)"


def test_only_a_fix_with_code_can_be_retried():
    with_code, in_words = FailingExample(DATA, "errors = predicted - wanted").fixes("broadcast-blowup")
    assert with_code.edits and with_code.can_retry
    assert not in_words.edits and not in_words.can_retry
