import textwrap

import pytest

from tests.support.models import SETUP


def training(setup, *lines):
    """`extra` is a side branch, whose saved tensors backward does not free."""
    step = textwrap.indent("\n".join(lines), "    ")
    return f"""{textwrap.dedent(setup)}
for x, y in batches:
    out = net(x)
    loss = F.cross_entropy(out, y)
    extra = out.repeat(1, 256).tanh().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
{step}"""


METER = """
class Meter:
    def __init__(self):
        self.val = self.sum = self.count = 0
    def update(self, val, n=1):
        self.val = val
        self.sum += val * n  # <-
        self.count += n
        self.avg = self.sum / self.count
"""
# name: the holder, what the fix must keep, the cell, and what the fix must contain
LEAKS = {
    "list": ("seen", "seen", training("seen = []", "seen.append(extra)  # <-"), "seen.append(extra.detach())"),
    "sum": ("total", "total", training("total = 0", "total += extra * len(x)  # <-"), "extra.detach() * len(x)"),
    "moving average": (
        "smooth", "smooth",
        training("smooth = 0", "smooth = 0.9 * smooth + 0.1 * extra  # <-"),
        "0.9 * smooth + 0.1 * extra.detach()",
    ),
    "heap": (
        "worst", "[it[1] for it in worst]",
        training("import heapq\nworst = []", "heapq.heappush(worst, (loss.item(), extra))  # <-"),
        "(loss.item(), extra.detach())",
    ),
    "items changed in place": (
        "sums", "sums",
        training("sums = [torch.zeros_like(p) for p in net.parameters()]", "for it in sums:", "    it += extra  # <-"),
        "it += extra.detach()",
    ),
    "concatenation": (
        "curve", "curve",
        training("curve = torch.zeros(0)", "curve = torch.cat([curve, extra[None]])  # <-"),
        "extra[None]]).detach()",
    ),
    "dict of lists": (
        "log['extra']", "log",
        training("log = {'loss': [], 'extra': []}", "log['loss'].append(loss.item())",
                 "log['extra'].append(extra)  # <-"),
        "append(extra.detach())",
    ),
    "defaultdict": (
        "log['extra']", "log",
        training(
            "from collections import defaultdict\nlog = defaultdict(list)",
            "for name, value in {'n': len(x), 'extra': extra}.items():",
            "    log[name].append(value)  # <-",
        ),
        "value.detach() if torch.is_tensor(value) else value",
    ),
    "totals by key, among plain numbers": (
        "totals", "totals",
        training(
            "totals = {}",
            "for key, value in {'n': len(x), 'extra': extra, 'rate': 0.1}.items():",
            "    totals[key] = totals.get(key, 0) + value  # <-",
        ),
        "totals.get(key, 0) + (value.detach() if torch.is_tensor(value) else value)",
    ),
    "records": (
        "rows", "rows",
        training("rows = []", "rows.append({'n': len(x),  # <-", "             'extra': extra})  # a side loss"),
        "'extra': extra.detach()})  # a side loss",
    ),
    "record in a variable": (
        "rows", "rows",
        training("rows = []", "row = {'n': len(x), 'extra': extra}", "rows.append(row)  # <-"),
        "for k, v in row.items()",
    ),
    "dataclass": (
        "rows", "[row.extra for row in rows]",
        training(
            "from dataclasses import dataclass\n@dataclass\nclass Row:\n    n: int\n    extra: object\nrows = []",
            "rows.append(Row(len(x), extra=extra))  # <-",
        ),
        "extra=extra.detach()",
    ),
    "meter that also gets numbers": (
        "side.sum", "[side.avg, speed.avg]",
        training(METER + "side, speed = Meter(), Meter()", "side.update(extra, len(x))", "speed.update(0.5)"),
        "side.update(extra.detach(), len(x))",
    ),
    "defaultdict of meters": (
        "log.meters['extra'].sum", "log.meters['extra'].avg",
        training(
            METER + """
from collections import defaultdict
class Log:
    def __init__(self):
        self.meters = defaultdict(Meter)
    def update(self, **values):
        for name, value in values.items():
            self.meters[name].update(value)
log = Log()""",
            "log.update(extra=extra, rate=0.1)",
        ),
        ".detach()",
    ),
    "two lists of one graph": (
        "first", "[first, second]",
        training("first, second = [], []", "first.append(extra * 2)  # <-", "second.append(extra)"),
        "second.append(extra.detach())",
    ),
    "sums of epochs": (
        "epochs", "epochs",
        """
        def train_epoch():
            running = 0.0
            for x, y in batches[:6]:
                opt.zero_grad()
                loss = F.cross_entropy(net(x), y)
                loss.backward(retain_graph=True)
                opt.step()
                running += loss  # <-
            return running / 6
        epochs = []
        for _ in range(3):
            epochs.append(train_epoch())
        """,
        "running += loss.detach()",
    ),
    "step that returns its loss": (
        "history", "history",
        """
        def step(x, y):
            opt.zero_grad()
            loss = F.cross_entropy(net(x), y)
            loss.backward(retain_graph=True)
            opt.step()
            return loss
        history = [step(x, y) for x, y in batches]  # <-
        """,
        "step(x, y).detach()",
    ),
    "nodes alone": (
        "total", "total",
        """
        w = torch.ones(2, requires_grad=True)
        total = 0
        for _ in range(100):
            loss = sum(w.sum() * 0.001 for _ in range(80))
            loss.backward()
            total += loss  # <-
        """,
        "total += loss.detach()",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", LEAKS)
def test_leak_is_named_and_fixed(notebook, name):
    holder, results, cell, expected = LEAKS[name]
    assert expected in notebook.check_fix(notebook.play(SETUP, cell), "missing-detach", holder, f"[net, {results}]")


def test_a_detached_view_that_would_keep_its_base_is_copied(notebook):
    cell = training("firsts = []", "firsts.append(out.repeat(1, 512).mul(extra)[0])  # <-")
    assert ".detach().clone()" in notebook.check_fix(notebook.play(SETUP, cell), "missing-detach", "firsts", "firsts")


def test_a_cell_that_is_run_again_and_again_is_a_loop(notebook):
    step = """
        loss = net(torch.randn(2048, 8)).mean()
        loss.backward(retain_graph=True)
        losses.append(loss)  # <-
    """
    played = notebook.play(SETUP, "losses = []", step, step, step)
    assert (played.first["rule"], played.first["holder"], played.first["location"]["line"]) == (
        "missing-detach",
        "losses",
        3,
    )


def test_objects_of_unknown_form_get_words_and_no_edit(notebook):
    setup = "from types import SimpleNamespace\nfrom copy import copy\nkept = []"
    fix = notebook.play(SETUP, training(setup, "kept.append(copy(SimpleNamespace(extra=extra)))")).first["fixes"][0]
    assert fix["edits"] == [] and ".detach()" in fix["title"]


def test_a_store_that_the_source_does_not_show_is_still_a_leak(notebook):
    played = notebook.play(SETUP, training("kept = []\nkeep = kept.append", "exec('keep(extra)')"))
    (finding,) = played.report["findings"]
    assert (finding["rule"], finding["severity"], finding["holder"]) == ("missing-detach", "warning", "kept")
    assert finding["location"] is None and finding["fixes"][0]["keeps_results"] is None


def test_a_moving_average_in_a_plain_class_beside_an_output_that_is_trained_on(notebook):
    cell = """
        class Centre:
            mean = 0.0
            def __call__(self, rows):
                self.mean = 0.9 * self.mean + 0.1 * rows.tanh().mean(0)  # <-
                self.out = rows - rows.mean(0)
                return self.out
        layers = [net[0], Centre(), Centre(), net[4]]
        for x, y in batches:
            for layer in layers:
                x = layer(x)
            opt.zero_grad(); F.cross_entropy(x, y).backward(); opt.step()
    """
    notebook.check_fix(notebook.play(SETUP, cell), "missing-detach", "layers", "[net, layers[1].mean]")
