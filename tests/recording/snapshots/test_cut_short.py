"""A scan that is cut short, or fails, ends a finding only on evidence."""

import pytest

from tests.support.leaks import MODEL

LEAK = "scores = []\nfor batch in batches:\n    scores.append(model(batch).mean())"
# With no time at all, a scan reads the top of each variable and no graph.
NO_TIME = "import jupyter_gpumem.probes.scan.scanner as _scanner\n_grace, _scan = _scanner._GRACE_S, _scanner.scan"
SCANS = {
    "cut short": "_scanner._GRACE_S, _scanner.scan = 0, lambda *a, **k: _scan(*a, **{**k, 'budget_s': 0})",
    "failed": "_scanner.scan = None",
}


@pytest.fixture(params=SCANS)
def leaking(notebook, request):
    notebook.play(MODEL, "%gpumem help", NO_TIME, LEAK)  # so that no command imports the scan while it is replaced
    notebook.value(f"exec({SCANS[request.param]!r})")
    yield notebook
    notebook.value("exec('_scanner._GRACE_S, _scanner.scan = _grace, _scan')")


def findings(notebook, cell):
    shown, report = notebook.ok(cell).shown, notebook.report()
    assert report["truncated"] and "fixed[" not in shown and "did not" not in shown
    return [(it["rule"], it["holder"], it["bytes"]) for it in report["findings"]]


def test_a_finding_outlasts_any_number_of_them(leaking):
    before = leaking.report()["findings"][0]
    for cell in ("print(scores[-1].item())", "other = torch.ones(2**24)", "del other", "%gpumem", f"{LEAK}\nlast = 1"):
        assert findings(leaking, cell) == [("missing-no-grad", "scores", before["bytes"])], cell


@pytest.mark.parametrize("cell", ["del scores", "scores.clear()", LEAK.replace("mean()", "mean().item()")])
def test_a_finding_ends_when_its_memory_is_seen_to_go(leaking, cell):
    assert findings(leaking, cell) == []


def test_a_small_cell_among_many_variables_reads_the_newest_and_the_known_holders(notebook):
    notebook.play(MODEL, LEAK, "old = torch.ones(2**22)")
    before = notebook.report()["findings"][0]
    notebook.ok("globals().update({f'crowd_{number}': [number] for number in range(20_000)})")
    assert findings(notebook, "newest = model(batches[0])") == [("missing-no-grad", "scores", before["bytes"])]
    assert {"old", "scores", "newest"} <= {holder["path"] for holder in notebook.report()["holders"]}
    assert not notebook.play("%gpumem").report["truncated"]


def test_among_many_variables_an_old_one_is_still_found_to_keep_a_deleted_one(notebook):
    notebook.play(MODEL, "old = []\ndef remember(value):\n    old.append(value)")
    notebook.play(
        "globals().update({f'crowd_{number}': [number] for number in range(5000)})", "big = torch.ones(2**22)"
    )
    notebook.play("remember(big)", "del big")
    assert "old[0]" in notebook.ok("%gpumem why big").shown
