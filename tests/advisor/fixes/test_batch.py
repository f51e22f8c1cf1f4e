import pytest

from tests.support.on_cpu import Comparison

# Its result is a pair, so it cannot be fed in parts.
MODEL = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(16, WIDTH), nn.Linear(WIDTH, 3)
        def forward(self, x):
            hidden = torch.tanh(self.first(x)).mean(1)
            return self.last(hidden), hidden
    X, y = torch.randn(1280, 128, 16), torch.randint(3, (1280,))
    model = Net().to(device)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
"""
STEP = """
    optimizer.zero_grad()
    F.cross_entropy(model(X[rows].to(device))[0], y[rows].to(device)).backward()
    optimizer.step()
    seen += rows.tolist()
"""
HEADERS = {
    "twice as a number": "for i in range(0, len(X), 512):\n    rows = order[i : i + 512]",
    "a name and a number": "batch_size = 512\nfor i in range(0, len(X), batch_size):\n    rows = order[i : i + 512]",
    "through a variable": "for i in range(0, len(X), 512):\n    end = min(i + 512, len(X))\n    rows = order[i:end]",
    "three times": "for i in range(math.ceil(len(X) / 512)):\n    rows = order[i * 512 : (i + 1) * 512]",
    "counted before": "count = math.ceil(1280 / 512)\nfor i in range(count):\n    rows = order[i*512:i*512+512]",
    "once": "for rows in DataLoader(order, batch_size=512):",
}
UNCLEAR = {
    "leave data out": "batch_size = 512\nfor i in range(2):\n    rows = order[i * batch_size : (i + 1) * batch_size]",
    "worked out from": "for i in range((len(X) + 511) // 512):\n    rows = order[i * 512 : (i + 1) * 512]",
    "may or may not be": "for rows in DataLoader(order, batch_size=512):\n    weights = torch.ones(512, 1)",
}


def training(notebook, header):
    cells = [MODEL, "order = torch.arange(len(X))", header + STEP]
    return Comparison(notebook, "oversized-batch", cells, "list(model.parameters())")


@pytest.mark.parametrize("name", HEADERS)
def test_a_lower_batch_still_covers_each_sample_once(small_device, name):
    compared = training(small_device, HEADERS[name])
    fix = compared.says_no("in place of 512")
    assert "512" not in compared.code(fix)
    assert compared.run(fix, "seen").tolist() == list(range(1280))


@pytest.mark.parametrize("reason", UNCLEAR)
def test_a_size_that_cannot_be_changed_everywhere_is_changed_nowhere(small_device, reason):
    compared = training(small_device, UNCLEAR[reason])
    assert compared.fixes == [] and reason in compared.played.first["fixes"][0]["remark"]


def evaluating(notebook, *lines, loader="DataLoader(TensorDataset(X, y), batch_size=1000)", after="", before="pass"):
    body = "\n".join(" " * 16 + line for line in lines)
    cell = f"""
        loader, out, total = {loader}, [], 0
        {before}
        with torch.no_grad():
            for xb, yb in loader:
                scores, _ = model(xb.to(device))
{body}
        {after}
    """
    return Comparison(notebook, "oversized-batch", [MODEL, cell], "out, total")


@pytest.mark.parametrize(
    ("lines", "after"),
    [
        (["out.append(scores.softmax(-1).cpu())"], "out = torch.cat(out)"),
        (["out.extend(scores.argmax(1).tolist())", "total += len(xb)"], ""),
        (["_, best = torch.max(scores.data, 1)", "total += (best == yb.to(device)).sum().item()"], ""),
        (["total += F.cross_entropy(scores, yb.to(device)).item() * xb.size(0)"], ""),
    ],
)
def test_an_evaluation_that_gathers_or_sums_rows_gives_the_same(small_device, lines, after):
    evaluating(small_device, *lines, after=after).says_yes("batch_size=")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("total += F.cross_entropy(scores, yb.to(device)).item()", "one figure from each batch"),
        ("out.append(scores.mean().item())", "one figure from each batch"),
        ("out.extend(scores.softmax(0).tolist())", "over the whole batch"),
    ],
)
def test_an_evaluation_that_depends_on_its_batches_says_no(small_device, line, reason):
    evaluating(small_device, line).says_no(reason)


def test_a_loader_that_drops_its_last_batch_says_no(small_device):
    loader = "DataLoader(TensorDataset(X, y), batch_size=1000, drop_last=True)"
    evaluating(small_device, "out.extend(scores.tolist())", loader=loader).says_no("`drop_last`")


def test_a_loader_that_may_pad_each_batch_by_itself_is_named(small_device):
    loader = "DataLoader(TensorDataset(X, y), batch_size=1000, collate_fn=torch.utils.data.default_collate)"
    evaluating(small_device, "out.extend(scores.tolist())", loader=loader).says_unknown("`collate_fn` on line 1")


def test_workers_that_augment_at_random_are_named(small_device):
    noisy = """
        class Noisy(TensorDataset):
            def __getitem__(self, index):
                return X[index] + torch.randn(16), y[index]
        out = []
        with torch.no_grad():
            for xb, yb in DataLoader(Noisy(X), batch_size=1000, num_workers=1):
                out.extend(model(xb.to(device))[0].tolist())
    """
    Comparison(small_device, "oversized-batch", [MODEL, noisy], "out").says_unknown("random augmentations")


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        ("total = out[0]", "`out`, which has an item for each batch"),
        ("total = scores", "`scores`, which is left from the last batch"),
        ("total = len(loader)", "counts the batches"),
    ],
)
def test_later_code_that_may_see_the_batches_is_named(small_device, after, reason):
    evaluating(small_device, "out.append(scores)", after=after).says_unknown(reason)
