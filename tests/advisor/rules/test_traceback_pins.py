import pytest

from tests.advisor.common import SETUP, only_finding, run_fix

FAILURES = {
    "NumPy": "def load():\n    raw = np.ones(2**21)\n    return raw[2**30]\nload()",
    "inference": "def infer():\n    out = net(torch.rand(4096, 8))\n    return out.view(7)\ninfer()",
    "in a library": "F.cross_entropy(net(torch.rand(4096, 8)), torch.zeros(3).long())",
    "interrupted": "def fit():\n    loss = net(torch.rand(4096, 8)).sum()\n    raise KeyboardInterrupt\nfit()",
    "raised from another": "def inner():\n    rows = torch.ones(2**22)\n    1 / 0\n"
    "try:\n    inner()\nexcept Exception as error:\n    raise ValueError from error",
}


@pytest.mark.parametrize("name", FAILURES)
def test_what_only_the_traceback_holds_comes_back(notebook, name):
    notebook.play(SETUP)
    assert "traceback-pins" in notebook.run(FAILURES[name]).shown
    run_fix(notebook, only_finding(notebook.play("gc.collect();"), "traceback-pins", "sys.last_traceback"))


def test_an_error_that_holds_nothing_of_its_own_gives_no_finding(notebook):
    notebook.play(SETUP, "table = np.ones(2**21)\ndef pick(rows):\n    return rows[2**30]")
    notebook.run("pick(table)")
    assert notebook.report()["findings"] == []


def test_the_traceback_does_not_outrank_what_ran_the_cell_out_of_memory(notebook):
    notebook.play(SETUP)
    notebook.run(
        "def infer():\n    table, kept = np.ones(2**23), []\n    for x, _ in batches:\n        kept.append(net(x))\n"
        "    raise MemoryError\ninfer()"
    )
    found = [(it["rule"], it["severity"]) for it in notebook.report()["findings"]]
    assert found == [("missing-no-grad", "warning"), ("traceback-pins", "note")]
    only_finding(notebook.play("gc.collect();"), "traceback-pins", "sys.last_traceback")


def test_a_model_that_only_the_traceback_holds_is_named(notebook):
    notebook.play(SETUP)
    notebook.run("def fit():\n    model = nn.Linear(2048, 2048)\n    1 / 0\nfit()")
    keep, drop = notebook.report()["findings"][0]["fixes"]
    assert "keeps the only copy of `model` in `fit()`" in keep["remark"] and keep["run"] == "%gpumem free"
    assert (drop["run"], drop["keeps_results"]) == ("%gpumem free --all", False)


def test_an_optimizer_that_goes_with_the_traceback_is_a_change(notebook):
    notebook.play(SETUP)
    notebook.run("def fit():\n    rows, sgd = np.ones(2**21), torch.optim.SGD(net.parameters())\n    1 / 0\nfit()")
    fix = notebook.report()["findings"][0]["fixes"][0]
    assert fix["keeps_results"] is False and "`sgd` in `fit()`" in fix["reason"]


TRIAL = """import numpy as np
def trial(size):
    work = np.ones(size)
    raise MemoryError("too large")
"""


SWEEP = """log = {}
for k in range(3):
    try:
        trial(2**21)
    except MemoryError as e:
        print(e)
        {}  # <-"""
RETURNED = """def attempt():
    try:
        trial(2**23)
    except Exception as failure:
        return failure  # <-
last = attempt()"""


@pytest.mark.parametrize(
    ("cell", "holder"),
    [
        (SWEEP.format("[]", "log.append((k, e))"), "log"),
        (SWEEP.format("{}", "log[k] = dict(error=e)"), "log"),
        (RETURNED, "last"),
    ],
    ids=["list", "dict", "returned"],
)
def test_a_stored_error_is_replaced_by_its_text(notebook, cell, holder):
    played = notebook.play(TRIAL, cell)
    finding, at = played.first, played.first["location"]
    assert (finding["rule"], finding["severity"], finding["holder"]) == ("traceback-pins", "warning", holder)
    assert (at["execution_count"], at["line"]) in played.marked
    notebook.ok(f"%gpumem detach {holder} --errors")
    assert notebook.report()["holders"] == [] and notebook.value(f"'too large' in str({holder})")
    assert finding["fixes"][0]["keeps_results"] is False and f"`{holder}` gets" in finding["fixes"][0]["reason"]
    fixed = notebook.play_fixed(played, finding["fixes"][0])
    assert (fixed.warnings, fixed.report["holders"]) == ([], []) and notebook.value(f"'too large' in str({holder})")


SCORES = """log = []
for k in range(4):
    try:
        log.append((k, trial(2**21) if k % 2 else k / 8))
    except MemoryError as e:
        if isinstance(e, KeyError):
            raise e
        log.append((k, e))
"""


def test_the_scores_beside_the_stored_errors_stay_the_same(notebook):
    played = notebook.play(TRIAL, SCORES + "best = max(it for k, it in log if isinstance(it, float))")
    before = notebook.value("[best, len(log)]")
    assert notebook.play_fixed(played, played.first["fixes"][0]).warnings == []
    assert notebook.value("[best, len(log)]") == before == [0.25, 4]


@pytest.mark.parametrize(
    "use",
    [
        "scores = [it for k, it in log if not isinstance(it, Exception)]",
        "failed = sum(type(it) is MemoryError for k, it in log)",
        "def first_error():\n    raise log[1][1]",
    ],
)
def test_errors_that_the_code_needs_as_errors_get_no_edit(notebook, use):
    fix = notebook.play(TRIAL, SCORES + use).first["fixes"][0]
    assert not fix["edits"] and "line " in fix["remark"] and fix["run"] == "%gpumem detach log --errors"
