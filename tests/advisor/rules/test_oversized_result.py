import pytest

from tests.advisor.common import SETUP

IDS = "ids = np.arange(1_000_000)\nlog = pd.DataFrame({'user': ids, 'item': ids[::-1], 'shop': ids % 2, 'units': 1})"


@pytest.mark.parametrize(
    ("setup", "cell", "check"),
    [
        ("tall = np.ones((2_000_000, 3))", "u, s, v = np.linalg.svd(tall)", "u.shape == tall.shape"),
        ("tall = torch.ones(2_000_000, 3)", "u, s, v = torch.linalg.svd(tall)", "u.shape == tall.shape"),
        ("words = ['a'] * 200_000 + ['b' * 5_000_000]", "column = np.array(words)", "len(column) == 200_001"),
        (
            f"{IDS}\nlog = log.astype({{'user': 'category', 'item': 'category'}})",
            "groups = log.groupby(['user', 'item'], observed=False)\ntotals = groups.units.sum()",
            "len(totals) == len(log)",
        ),
        (
            "links = torch.sparse_coo_tensor([[0], [1]], [1.0], (2_000_000, 2_000_000))",
            "kept = links.to_dense()",
            "kept.is_sparse",
        ),
    ],
    ids=["svd", "torch's svd", "strings", "groupby", "dense"],
)
def test_one_argument_avoids_the_result(notebook, setup, cell, check):
    notebook.get_through(notebook.run_out("oversized-result", SETUP, setup, cell + "  # <-"), check)


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ("pd.merge(log, log, on='shop')", "500 billion rows"),
        ("pd.get_dummies(log.user)", "1,000,000 distinct values"),
        ("F.one_hot(torch.tensor(ids))", "The one-hot table"),
        ("log.pivot(index='user', columns='item', values='units')", "The wide table"),
        ("points = np.ones((len(ids), 2))\nnp.dot(points, points.T)", "points[start : start +"),
        ("np.corrcoef(np.ones((len(ids), 2)))", "The table of all pairs"),
        ("nodes = torch.ones(4, 1_000_000)\nsources = torch.tensor(ids % 4)\nnodes[sources]", "[1000000, 1000000]"),
        ("np.zeros((len(ids), 500, 500))", "One result, of shape [1000000, 500, 500]"),
    ],
)
def test_each_known_call_gets_its_own_words(notebook, cell, says):
    played = notebook.run_out("oversized-result", SETUP, IDS, f"{cell}  # <-")
    assert says in played.shown and played.report["out_of_memory"]["cause"] == "result"


def test_a_leak_is_not_blamed_for_a_request_that_could_never_fit(notebook):
    played = notebook.run_out(
        "oversized-result", SETUP, "kept = [net(x) for x, _ in batches]", "np.ones((2**20, 2**20))"
    )
    assert "missing-no-grad" in [it["rule"] for it in played.report["findings"][1:]]


def test_the_last_request_of_a_leak_is_not_the_cause(small_device):
    loop = "rows = torch.ones(4000, 8).cuda()\nkept = []\nfor _ in range(40):\n    kept.append(rows @ rows.T)"
    small_device.run_out("growing-container", loop)
