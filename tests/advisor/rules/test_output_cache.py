import pytest

from tests.advisor.common import SETUP, only_finding, run_fix

OUTPUTS = {
    "deleted": ("Out[3]", "table = torch.rand(2**22)\ntable", "del table"),
    "replaced": ("Out[3]", "table = pd.DataFrame(np.ones((2**18, 8)))\ntable", "table = table.iloc[:9].copy()"),
    "a model, shown by `to`": ("Out[3]", "big = nn.Linear(2048, 2048)\nbig.to('cpu')", "big = None\ngc.collect()"),
    "with a graph": ("Out[3]", "net(torch.rand(4096, 8)).sum()", "gc.collect()"),
    "cell run again": ("Out[3]", "np.ones(2**20 + 99)", "np.ones(2**20)", "np.ones(2**20)"),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_what_only_the_output_cache_holds_comes_back(notebook, name):
    holder, *cells = OUTPUTS[name]
    run_fix(notebook, only_finding(notebook.play(SETUP, *cells), "output-cache", holder))


def test_the_latest_output_is_only_a_note_and_a_shown_variable_is_nothing(notebook):
    assert notebook.play(SETUP, "table = np.ones(2**21)\ntable").report["findings"] == []
    only_finding(notebook.play("table * 2"), "output-cache", "Out[4]", "note")


@pytest.mark.parametrize(
    ("cell", "keeps"),
    [("total = _.sum()", None), ("def last(): return Out.get(3)", None), ("for _ in range(2): x = _", True)],
)
def test_emptying_it_keeps_results_only_if_no_code_reads_it(notebook, cell, keeps):
    empty, display = notebook.play(SETUP, "np.ones(2**21)", cell, "%gpumem").first["fixes"]
    assert (empty["keeps_results"], display["keeps_results"]) == (keeps, None)
    assert keeps or "cell [4] reads" in empty["reason"]
