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


def test_no_promise_when_the_base_is_written_to(notebook):
    played = notebook.play(SETUP, evaluating("rows = []", "rows.append(wide[0])", "wide.relu_()"))
    assert played.first["fixes"][0]["keeps_results"] is None


def test_a_warning_outlives_an_unrelated_failure(notebook):
    notebook.play(SETUP, "first = np.ones((2048, 2048))[0]")
    notebook.run("raise MemoryError")
    assert [it["holder"] for it in notebook.play("%gpumem").report["findings"]] == ["first"]
