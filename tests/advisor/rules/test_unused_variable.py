import re

import pytest

from tests.support.kernel import MIB

SETUP = "import gc, copy, functools, numpy as np, pandas as pd, torch\nfrom torch import nn"
IDLE = ["x = 1"] * 6
MODEL = "nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(4)])"


def offered(notebook, *cells, command="%gpumem unused"):
    findings = notebook.play(SETUP, *cells, command).report["findings"]
    return {frozenset(it["fixes"][0]["release"]): it for it in findings if it["rule"] == "unused-variable"}


def test_names_that_share_memory_form_one_group_whose_bytes_come_back(notebook):
    groups = offered(notebook, "X = np.ones((2**11, 2**11))", "flat = X.ravel()\nspare = X.copy()", "X.sum();", *IDLE)
    assert {names: round(it["bytes"] / MIB) for names, it in groups.items()} == {
        frozenset(["X", "flat"]): 32,
        frozenset(["spare"]): 32,
    }
    story = groups[frozenset(["X", "flat"])]["why"]
    assert story.startswith("Made in cell [3] and [4], which took") and "Last read in cell [5]." in story
    assert "`spare` is an exact copy of `X`" in groups[frozenset(["spare"])]["why"] and "copy" not in story
    assert [it["fixes"][0]["keeps_results"] for it in groups.values()] == [None, None]


def test_an_abandoned_model_goes_with_its_optimizer_and_its_last_loss(notebook):
    train = f"""old = {MODEL}
untrained = {MODEL}
optimizer = torch.optim.Adam(old.parameters())
loss = old(torch.ones(1, 1024)).sum()
loss.backward()
optimizer.step()"""
    groups = offered(notebook, train, *IDLE)
    assert set(groups) == {frozenset(["old", "optimizer", "loss"]), frozenset(["untrained"])}
    assert ["has been trained" in it["why"] for it in groups.values()] == [True, False]
    assert set(offered(notebook, "print(loss)")) == {frozenset(["untrained"]), frozenset(["optimizer"])}


@pytest.mark.parametrize(
    ("setup", "work"),
    [
        ("def look(): return table[0]\ndef outer(): return look()", "outer();"),
        ("class Data:\n    def __getitem__(self, at): return table[at]\nrows = Data()\nboth = [rows]", "both[0][1];"),
        ("look = lambda: table[0]", "look();"),
        ("def make(): return lambda: table[0]\nlook = make()", "look();"),
        ("def look(at): return table[at]\nfirst = functools.partial(look, 0)", "first();"),
        ("def rows():\n    yield from table\nstream = rows()", "next(stream);"),
        ("def look(): return table[0]\nhooks = []\nhooks.append(look)", "hooks[0]();"),
        ("record = {'rows': table}", "len(record);"),
        ("pass", "%timeit -q -n1 -r1 table[0]"),
        ("pass", "eval('table[0]');"),
        ("pass", "table[0] += 1"),
    ],
)
def test_what_a_cell_reads_by_any_way_is_in_use(notebook, setup, work):
    made = "table, scratch = np.ones((2**11, 2**10)), np.zeros((2**11, 2**10)) + 2"
    assert set(offered(notebook, made, setup, "x = 1", work, command="%gpumem unused 1")) == {frozenset(["scratch"])}


def test_a_result_does_not_keep_in_use_what_it_was_computed_from(notebook):
    cells = [
        "raw = np.ones(2**22)",
        "def clean(): return raw[::2] * 2\ndef score(raw): return raw.sum()",
        "X = clean()",
    ]
    assert set(offered(notebook, *cells, *["score(X);  # raw"] * 5)) == {frozenset(["raw"])}


@pytest.mark.parametrize(
    ("made", "copied", "changed"),
    [
        ("torch.ones(2**22)", "one.clone()", "third[-1] = 2"),
        (MODEL, "copy.deepcopy(one)", "third[3].bias.data += 1"),
        ("pd.DataFrame({'n': np.arange(2**21), 's': 'text'})", "one.copy()", "third.iloc[-1, 0] = 2"),
        ("[np.ones(2**19) for _ in range(4)]", "copy.deepcopy(one)", "third[3][-1] = 2"),
    ],
)
def test_a_copy_is_exact_only_if_its_last_value_is_equal_too(notebook, made, copied, changed):
    groups = offered(notebook, f"one = {made}\nother = {copied}\nthird = {copied}\n{changed}", *IDLE)
    assert re.findall(r"`(\w+)` is an exact copy of `(\w+)`", str(groups)) == [("other", "one")]


@pytest.mark.parametrize(
    ("last", "copies"),
    [("x = 1", {"backup": "raw", "again": "raw"}), ("len(again);", {"raw": "again", "backup": "again"})],
)
def test_of_equal_variables_one_is_the_original(notebook, last, copies):
    made = "raw = np.ones(2**22)\nbackup = raw.copy()\nagain = raw.copy()"
    groups = offered(notebook, made, last, command="%gpumem unused 1")
    assert dict(re.findall(r"`(\w+)` is an exact copy of `(\w+)`", str(groups))) == copies


BIG = "np.ones(2**22)"
# name: what is said of `rows` without the times, and the cells from [3] on
STORIES = {
    "appended": ("Made in cell [3], and filled or changed in cell [4]. No other", "rows = []", f"rows.append({BIG})"),
    "by item": (
        "Made in cell [3], and filled or changed in cell [4]. Last read in cell [5].",
        "rows = np.zeros(2**22)", "rows[:] = 1", "rows.sum();",
    ),
    "from itself": (
        "Made in cell [3], and filled or changed in cell [4] and [5]. No other",
        f"rows = {BIG}", "rows += 1", "rows = rows * 2",
    ),
    "through a parameter": (
        "Made in cell [3], and filled or changed in cell [5]. No other",
        "rows = []", f"def fill(out): out.append({BIG})", "fill(rows)",
    ),
    "as a global": ("Made in cell [4]. No other", f"def load():\n    global rows\n    rows = {BIG}", "load()"),
    "an older object was read": ("Made in cell [5]. No other", "rows = 1", "rows + 1;", f"rows = {BIG}"),
    "only the name comes up": (
        "Made in cell [3]. No other", f"rows = {BIG}", "[rows + 1 for rows in range(3)];", "!echo rows",
    ),
    "timed": ("Made in cell [3]. Last read in cell [4].", f"%time rows = {BIG}", "%time len(rows)"),
}  # fmt: skip


def story_of(groups):
    return re.sub(r", which took .*? s(?=\.)", "", groups[frozenset(["rows"])]["why"])


@pytest.mark.parametrize("name", STORIES)
def test_it_knows_which_cells_made_filled_and_read_a_name(notebook, name):
    story, *cells = STORIES[name]
    assert story_of(offered(notebook, *cells, *IDLE)).startswith(story)


def test_lines_that_a_failed_cell_did_not_reach_made_and_read_nothing(notebook):
    notebook.play(SETUP, f"rows = {BIG}")
    notebook.run("rows = np.load('absent.npy')\nrows.sum()")
    findings = notebook.play(*IDLE, "%gpumem unused").report["findings"]
    assert story_of({frozenset(["rows"]): findings[0]}).startswith("Made in cell [3]. No other")


def test_an_estimator_is_marked_whichever_cell_fitted_it(live_notebook):
    pytest.importorskip("sklearn")
    made = "from sklearn.neighbors import KNeighborsRegressor\nruns = {'knn': KNeighborsRegressor(algorithm='brute')}"
    fit = "for it in runs.values(): it.fit(np.ones((2**12, 2**10)), np.ones(2**12))\ndel it"
    (group,) = offered(live_notebook, made, fit, *IDLE).values()
    assert "`runs` has been trained" in group["why"] and group["fixes"][0]["keeps_results"] is False


def test_a_keras_model_is_marked_once_a_cell_has_fitted_it(keras_notebook):
    make = "keras.Sequential([keras.Input((2048,)), keras.layers.Dense(2048)])"
    fit = "net.compile('sgd', 'mse')\nnet.fit(np.ones((2, 2048)), np.ones((2, 2048)), verbose=0)"
    cells = f"import keras, numpy as np\nnet, fresh = {make}, {make}", fit, *IDLE
    findings = keras_notebook.play(*cells, "%gpumem unused").report["findings"]
    found = {it["holder"]: it for it in findings if it["rule"] == "unused-variable"}
    assert {name: "has been trained" in it["why"] for name, it in found.items()} == {"net": True, "fresh": False}
    assert found["net"]["fixes"][0]["run"] == "%gpumem free --all"  # the cached `History` has the model
    keras_notebook.play("import weakref\nalive = weakref.ref(net)\ndel net", "%gpumem free")
    assert keras_notebook.value("alive() is not None")


def test_no_other_cell_has_the_list(notebook):
    offered(notebook, "X = np.ones(2**23, 'float32')", *IDLE)
    assert notebook.play("%%gpumem\nx = 2", "%gpumem").report["findings"] == []


def test_variables_that_fill_the_device_are_the_cause_and_get_the_list(small_device):
    fill = "first = torch.ones(2**26, device='cuda')\nsecond, third = first + 1, first + 2"
    played = small_device.run_out("unused-variable", fill, *IDLE, "result = torch.ones(3 * 2**25, device='cuda')")
    assert played.report["out_of_memory"]["cause"] == "variables" and "`second`: 256 MiB. Made in cell" in played.shown
    small_device.get_through(played, "len(result)")


def test_a_slight_step_is_not_blamed_for_a_device_that_the_cell_before_has_filled(cramped_notebook):
    fill = "features = torch.empty(2**30 - torch.cuda.memory_reserved() - 2**22, dtype=torch.uint8, device='cuda')"
    played = cramped_notebook.run_out("unused-variable", fill, "net(batch(512)).sum().backward()")
    assert played.first["holder"] == "features"
    cramped_notebook.get_through(played, "net[0][0].weight.grad is not None")
