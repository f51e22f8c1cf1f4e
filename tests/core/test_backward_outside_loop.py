import pytest

from tests.core.models import SETUP

IN_LOOP, CHECKPOINT = "backward()", "use_reentrant=False"
# name: the holder, the kind of the first fix, and the cell
PEAKS = {
    "sum": ("total", IN_LOOP, """
        for _ in range(2):
            total = 0
            for x, y in batches:
                loss = F.cross_entropy(net(x), y)
                total += loss  # <-
            opt.zero_grad()  # fresh gradients
            total.backward()
            opt.step()
    """),
    "mean by a known count": ("total", IN_LOOP, """
        def step(data):
            opt.zero_grad()
            total = 0.0
            for x, y in data:
                total = total + F.cross_entropy(net(x), y)  # <-
            loss = total / len(data)
            loss.backward()
            opt.step()
            return loss.item()
        step(batches); step(batches)
    """),
    "mean of a list": ("losses", IN_LOOP, """
        for _ in range(2):
            losses = []
            for x, y in batches:
                losses.append(F.cross_entropy(net(x), y))  # <-
            opt.zero_grad()
            torch.stack(losses).mean().backward()
            opt.step()
    """),
    "window with an incomplete end": ("pending", IN_LOOP, """
        for epoch in range(2):
            pending = 0
            for i, (x, y) in enumerate(batches):
                pending += F.cross_entropy(net(x), y) / 20  # <-
                if (i + 1) % 20 == 0:
                    opt.zero_grad()
                    pending.backward()
                    opt.step()
                    pending = 0
    """),
    "window that is cleared": ("window", IN_LOOP, """
        window = []
        for x, y in batches * 2:
            window.append(F.cross_entropy(net(x), y))  # <-
            if len(window) == 24:
                opt.zero_grad()
                (sum(window) / len(window)).backward()
                opt.step()
                window.clear()
    """),
    "loss of a sum": ("score", CHECKPOINT, """
        for _ in range(2):
            score = 0
            for x, _ in batches:
                score += net(x).mean()  # <-
            opt.zero_grad()
            (score - 1).pow(2).backward()
            opt.step()
    """),
    "keywords": ("parts", CHECKPOINT, """
        parts = []
        for x, _ in batches:
            parts.append(net(  # <-
                input=x,  # by name
            ))
        torch.cat(parts).logsumexp(0).sum().backward()
        opt.step()
    """),
    "comprehension": ("scores", CHECKPOINT, """
        scores = [net(x).mean(0) for x, _ in batches]  # <-
        torch.stack(scores).max(0).values.sum().backward()
        opt.step()
    """),
    "generator expression": ("loss", CHECKPOINT, """
        loss = sum(F.cross_entropy(net(x), y) for x, y in batches)  # <-
        loss.backward()
        opt.step()
    """),
    "passes that share a start": ("total", CHECKPOINT, """
        shift = nn.Linear(1, 8)(torch.ones(1))
        total = 0
        for x, y in batches:
            total += F.cross_entropy(net(x + shift), y)  # <-
        total.backward()
        opt.step()
    """),
    "two statements add to the sum": ("total", CHECKPOINT, """
        total = 0
        for x, y in batches:
            out = net(x)
            total += out.pow(2).mean()
            total += F.cross_entropy(out, y)  # <-
        total.backward()
        opt.step()
    """),
    "sum that starts from a penalty": ("total", CHECKPOINT, """
        total = net[0].weight.pow(2).sum()
        for x, y in batches:
            total = total + F.cross_entropy(net(x), y)  # <-
        total.backward()
        opt.step()
    """),
    "list of vectors": ("losses", CHECKPOINT, """
        losses = []
        for x, y in batches:
            losses.append(F.cross_entropy(net(x), y, reduction="none"))  # <-
        opt.zero_grad()
        torch.stack(losses).mean().backward()
        opt.step()
    """),
    "function of the weights": ("score", CHECKPOINT, """
        def rate(x):
            time.sleep(0.004)
            return F.gelu(x @ net[0].weight.T).tanh().mean()
        score = 0
        for x, _ in batches:
            score += rate(x)  # <-
        score.exp().backward()
        opt.step()
    """),
    "chunks inside a model": ("pooled", CHECKPOINT, """
        class Reader(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder, self.head = net, nn.Linear(4, 1)
            def forward(self, chunks):
                pooled = []
                for chunk in chunks:
                    pooled.append(self.encoder(chunk).mean(0))  # <-
                return self.head(torch.stack(pooled).mean(0))
        reader = Reader()
        reader([x for x, _ in batches]).pow(2).sum().backward()
        opt.step()
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", PEAKS)
def test_peak_is_named_and_fixed(notebook, name):
    holder, kind, cell = PEAKS[name]
    played = notebook.play(SETUP, cell)
    assert not played.first["standing"]
    fixed = notebook.check_fix(played, "backward-outside-loop", holder, "net")
    assert (CHECKPOINT in fixed) == (kind == CHECKPOINT)
    assert notebook.report()["graph"]["peak_saved_bytes"] < played.report["graph"]["peak_saved_bytes"] / 2


def test_a_scan_after_the_loop_does_not_rename_the_holder(notebook):
    cell = """
        def pool(chunks):
            parts = []
            for chunk in chunks:
                parts.append(net(chunk).mean(0))
            return torch.stack(parts)
        loss = pool([x for x, _ in batches]).max()
        more = b"y" * 2**27; time.sleep(0.1)
        loss.backward()
    """
    assert [(it["rule"], it["holder"]) for it in notebook.play(SETUP, cell).warnings] == [
        ("backward-outside-loop", "parts")
    ]


def test_backward_in_the_loop_is_marked_as_changing_a_loss_that_is_no_sum(notebook):
    fixes = notebook.play(SETUP, PEAKS["loss of a sum"][2]).first["fixes"]
    assert [(fix["keeps_results"], bool(fix["edits"])) for fix in fixes] == [(True, True), (False, False)]


def test_checkpointing_promises_nothing_with_batch_norm(notebook):
    played = notebook.play(SETUP, "net.insert(1, nn.BatchNorm1d(512));", PEAKS["loss of a sum"][2])
    assert played.first["fixes"][0]["keeps_results"] is None


def test_a_cell_that_fails_before_its_backward_is_not_called_inference(notebook):
    notebook.play(SETUP)
    cell = "score = 0\nfor x, _ in [*batches, (None, None)]:\n    score += net(x).mean()\nscore.pow(2).backward()"
    assert notebook.run(cell).status == "error"
    finding = notebook.report()["findings"][0]
    assert (finding["rule"], finding["holder"], finding["standing"]) == ("backward-outside-loop", "score", True)
