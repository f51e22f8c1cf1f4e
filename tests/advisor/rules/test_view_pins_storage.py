import pytest

from tests.advisor.common import SETUP, evaluating, only_finding

# name: the holder, what the fix must keep and contain, and the cell
VIEWS = {
    "to NumPy": ("rows", "rows", ".numpy().copy()", evaluating("rows = []", "rows.append(wide[0].numpy())  # <-")),
    "by key": ("rows", "rows", "first.clone()", evaluating("rows = {}", "first = wide[:, 0]  # <-", "rows[i] = first")),
    "in records": (
        "rows", "[it['v'] for it in rows]", "wide[:, :2].clone()",
        evaluating("rows = []", "rows.append({'name': 'abc'[:2], 'label': y, 'v': wide[:, :2]})  # <-"),
    ),
    "extended": ("rows", "rows", "wide[:2].clone()", evaluating("rows = []", "rows.extend(wide[:2])  # <-")),
    "attribute": ("bank.keys", "bank.keys", "key.clone()", evaluating("""
        class Bank:
            def __init__(self):
                self.keys = []
            def add(self, key):
                self.keys.append(key)
        bank = Bank()""", "bank.add(wide[-1])  # <-")),
    "comprehension over a helper": ("crops", "crops", "crop(k).copy()", """
        def crop(seed):
            return np.random.default_rng(seed).random((256, 512))[:8, :8]  # <-
        crops = [crop(k) for k in range(16)]
        """),
    "records with the loop's variable": ("crops", "[it['patch'] for it in crops]", "[:8, :8].copy()", """
        def crop(seed):
            return np.random.default_rng(seed).random((256, 512))[:8, :8]  # <-
        crops = [{"id": k, "patch": crop(k)} for k in range(16)]
        """),
    "named tuples": ("memory", "memory", "wide[:2, :2].clone()", evaluating("""
        Step, memory = collections.namedtuple("Step", "state number"), []
        def push(*parts):
            memory.append(Step(*parts))""", "push(wide[:2, :2], i)  # <-")),
    "base deleted": ("sample", "sample", "table[:100].copy()", """
        table = np.random.default_rng(0).random((30_000, 100))
        sample = table[:100]  # <-
        del table
        """),
    "a Series of objects": ("first", "first.str.len().tolist()", "texts.iloc[:10].copy()", """
        texts = pd.Series([str(k) * 200 for k in range(30_000)], dtype=object)
        first = texts.iloc[:10]  # <-
        del texts
        """),
    "a Series of arrays": ("first", "first.tolist()", "images.iloc[:5].copy()", """
        images = pd.Series([np.full((64, 64), k / 7) for k in range(800)])
        first = images.iloc[:5]  # <-
        del images
        """),
    "rows of frames": ("tops", "[it.values.copy() for it in tops]", "frame.iloc[:5].copy()", """
        tops = []
        for seed in range(16):
            frame = pd.DataFrame(np.random.default_rng(seed).random((16_000, 8)))
            tops.append(frame.iloc[:5])  # <-
        """),
}  # fmt: skip


@pytest.mark.parametrize("name", VIEWS)
def test_a_small_view_is_copied(notebook, name):
    holder, results, expected, cell = VIEWS[name]
    played = notebook.play(SETUP, cell)
    only_finding(played, "view-pins-storage", holder)
    assert expected in notebook.check_fix(played, "view-pins-storage", holder, results)


def test_a_view_is_reported_when_a_later_cell_deletes_its_base(notebook):
    played = notebook.play(SETUP, "table = torch.rand(60_000, 100)\ncolumn = table[:, 0]  # <-", "del table")
    only_finding(played, "view-pins-storage", "column")


@pytest.mark.parametrize(
    ("write", "says"),
    [("wide.relu_()", False), ("wide *= 2", False), ("wide[0] = 1", False), ("exec('wide *= 2')", None)],
)
def test_no_promise_when_the_base_is_written_to(notebook, write, says):
    played = notebook.play(SETUP, evaluating("rows = []", "rows.append(wide[0])", write))
    fix, before = played.first["fixes"][0], notebook.value("_fingerprint(rows)")
    assert fix["keeps_results"] is says and "line 6 of cell [3]" in fix["reason"]
    notebook.play_fixed(played, fix)
    assert notebook.value("_fingerprint(rows)") != before


@pytest.mark.parametrize(
    "whole",
    [
        "pd.Series([str(k) * 200 for k in range(30_000)], dtype=object)",
        "pd.Series([str(k) * 200 for k in range(30_000)])",
        "pd.Series([np.ones((64, 64)) for k in range(800)])",
    ],
)
def test_slices_of_objects_cost_nothing_beside_the_whole_or_the_rest(notebook, whole):
    cells = f"first = None\nwhole = {whole}\nfirst = whole.iloc[:10]", "rest = whole.iloc[10:]\ndel whole"
    assert notebook.play(SETUP, *(f"%%gpumem\n{it}" for it in cells)).warnings == []


@pytest.mark.parametrize("part", ["reviews.head(10)", "reviews['text'].iloc[:10]"])
def test_text_in_arrow_gets_a_copy_that_frees_it(live_notebook, part):
    pytest.importorskip("pyarrow")
    texts = "pd.array([str(k) * 200 for k in range(30_000)], 'string[pyarrow]')"
    cell = f"%%gpumem\nreviews = pd.DataFrame({{'text': {texts}, 'stars': 3}})\nfirst = {part}  # <-\ndel reviews"
    played = live_notebook.play(SETUP, cell)
    live_notebook.check_fix(played, "view-pins-storage", "first", "[ord(it) for it in first.to_csv()]")


def test_a_warning_outlives_an_unrelated_failure(notebook):
    notebook.play(SETUP, "first = np.ones((2048, 2048))[0]")
    notebook.run("raise MemoryError")
    assert [it["holder"] for it in notebook.play("%gpumem").report["findings"]] == ["first"]
