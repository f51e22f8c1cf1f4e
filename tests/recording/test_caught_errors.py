import pytest

pytestmark = pytest.mark.cuda

SWEEP = """import gc, torch
def trial():
    work = torch.ones(2**24, device="cuda")
    torch.empty(2**42, device="cuda")
log = []
for k in range(3):
    try:
        trial()
    except RuntimeError as error:
        {}"""


def test_a_sweep_is_told_how_many_errors_it_caught_and_what_they_left(notebook):
    shown = notebook.ok(SWEEP.format("log.append(error)")).shown
    assert "went on after 3 out-of-memory errors on cuda:0. The failed tries have left 192 MiB behind" in shown
    assert "warning[traceback-pins]" in shown


def test_errors_that_only_wait_for_the_garbage_collector_are_told_too(notebook):
    sweep = SWEEP.format("kept = [error]; kept.append(kept); del kept").replace("log = []", "gc.disable()")
    shown = notebook.ok(sweep).shown
    assert "went on after 3 out-of-memory errors" in shown and "192 MiB" in shown


def test_a_batch_size_finder_that_leaves_nothing_is_silent(notebook):
    assert notebook.ok(SWEEP.format("pass") + "\ndata = torch.ones(2**25, device='cuda')").shown == ""
    assert notebook.report()["memory"]["cuda:0"]["caught_errors"] == 3
    assert notebook.run("trial()").status == "error"
    assert notebook.report()["memory"]["cuda:0"]["caught_errors"] == 0
