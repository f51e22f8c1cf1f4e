import pytest


def test_it_ends_with_one_del_line_that_gives_back_what_it_says(notebook):
    assert "No large variable" in notebook.ok("%gpumem unused").shown
    notebook.play("import numpy as np", "X = np.ones(2**23)\nflat = X[1:]\nY = X + 1", *["x = 1"] * 4)
    *_, lead, line = notebook.ok("%gpumem unused").shown.splitlines()
    assert "gives back 128 MiB" in lead and sorted(line.removeprefix("del ").split(", ")) == ["X", "Y", "flat"]
    assert (
        round(notebook.play(line).report["memory"]["ram"]["after"] - notebook.report()["memory"]["ram"]["before"], -6)
        == -134e6
    )


def listing(notebook, *cells):
    return notebook.play("import numpy as np, torch", *cells, "1;", "%gpumem unused 1").shown.splitlines()


@pytest.mark.parametrize(
    ("made", "free"), [("np.ones(2**23)", "%gpumem free"), ("torch.nn.Linear(4096, 4096)", "%gpumem free --all")]
)
def test_a_displayed_variable_is_listed_with_the_lines_that_give_it_back(notebook, made, free):
    *_, why, _, deletion, last = listing(notebook, f"shown = {made}\nshown")
    assert "also keeps it as `Out[3]`" in why and (deletion, last) == ("del shown", free)
    ram = notebook.play(f"{deletion}\n{last}").report["memory"]["ram"]
    assert ram["before"] - ram["after"] > 60 * 2**20


def test_where_ipython_keeps_only_a_part_the_size_of_that_is_given(notebook):
    lines = listing(notebook, "parts = [np.ones(2**23), np.ones(2**22)]\nparts[1][:5]")
    assert "also keeps 32.0 MiB of it as `Out[3]`, which `del` alone does not free" in lines[-4]


def test_its_lines_drop_no_model_that_is_not_listed(notebook):
    *_, remark, _, _, last = listing(notebook, "torch.nn.Linear(4, 4)", "net = torch.nn.Linear(4096, 4096)\nnet")
    assert last == "%gpumem free" and "also drops the only copy of `Out[3]` (Linear)" in remark


def test_a_model_of_unknown_size_is_listed_as_that(notebook):
    pytest.importorskip("xgboost")
    made = "import xgboost\nboosted = xgboost.XGBRegressor(n_estimators=2, n_jobs=1)"
    first, why, lead, *_ = listing(notebook, made, "boosted.fit(np.eye(9), np.arange(9));")[-4:]
    assert "`boosted` holds a model of unknown size" in first and "has been trained" in why
    assert "gives back an unknown amount" in lead and notebook.report()["findings"][0]["bytes"] is None
