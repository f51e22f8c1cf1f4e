import pytest

from tests.support.keras_models import LONG_INPUTS
from tests.support.kernel import MIB
from tests.support.models import SETUP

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
    "backward on a condition": ("total", IN_LOOP, """
        def sweep(phase):
            total = 0.0
            for x, y in batches:
                total += F.cross_entropy(net(x), y)  # <-
            if phase == "fit":
                opt.zero_grad()
                total.backward()
                opt.step()
        sweep("fit")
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
    "copies of the weights, as in meta-learning": ("cost", CHECKPOINT, """
        fast = {name: it.clone() for name, it in net.named_parameters()}
        for _ in range(2):
            cost = 0
            for x, y in batches:
                cost += F.cross_entropy(torch.func.functional_call(net, fast, x), y)  # <-
            slopes = torch.autograd.grad(cost, list(fast.values()))
            fast = {name: it - slope for (name, it), slope in zip(fast.items(), slopes)}
        sum(it.pow(2).sum() for it in fast.values()).backward()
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


def test_a_scan_inside_a_layer_finds_the_holder_in_the_outer_forward(notebook):
    cell = """
        class Late(nn.Identity):
            def forward(self, x):
                if len(seen) == 23:
                    ballast = b"y" * 2**27; time.sleep(0.1)
                return x
        class Reader(nn.Module):
            def forward(self, chunks):
                pooled = []
                for chunk in chunks:
                    pooled.append(layers(chunk).mean(0))
                    seen.append(0)
                return torch.stack(pooled).max()
        layers, seen = nn.Sequential(net, Late()), []
        Reader()([x for x, _ in batches]).backward()
    """
    [found] = notebook.play(SETUP, cell).warnings
    assert found["holder"] == "pooled" and found["bytes"] > 34 * MIB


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


def test_a_cell_that_fails_before_its_backward_is_not_called_inference(notebook):
    notebook.play(SETUP)
    cell = "score = 0\nfor x, _ in [*batches, (None, None)]:\n    score += net(x).mean()\nscore.pow(2).backward()"
    assert notebook.run(cell).status == "error"
    finding = notebook.report()["findings"][0]
    assert (finding["rule"], finding["holder"], finding["standing"]) == ("backward-outside-loop", "score", True)


def test_after_failing_before_backward_the_advice_makes_the_cell_run(cramped_notebook):
    source = """for chunks in (2, 60):
    score = 0
    for chunk in range(chunks):
        score += net(batch(2048)).mean()
    (score - 1).pow(2).backward()"""
    reply, finding = cramped_notebook.run(source), cramped_notebook.report()["findings"][0]
    assert (finding["rule"], finding["holder"]) == ("backward-outside-loop", "score")
    cramped_notebook.follow(finding["fixes"][0], {reply.execution_count: source})


TAPE_IN_LOOP, RECOMPUTE = "add_gradients(", "tf.recompute_grad(net)"
KERAS_FAULTS = {
    "mean, in a function, with dropout": (TAPE_IN_LOOP, """
        def train(data):
            with tf.GradientTape() as tape:  # <-
                total, seen = 0.0, 0
                for ids, labels in data:
                    loss = criterion(labels, net(ids, training=True))  # one batch
                    total = total + loss
                    seen += 1
                    if seen == 18:
                        break
                total /= seen
            grads = tape.gradient(total, weights)
            opt.apply_gradients((g, w) for g, w in zip(grads, weights) if g is not None)
            return grads[:-1]
        grads = train(batches)
    """),
    "list of losses for each sample": (TAPE_IN_LOOP, """
        losses = []
        with tf.GradientTape() as tape:  # <-
            for ids, labels in batches:
                losses.append(keras.losses.sparse_categorical_crossentropy(labels, net(ids), from_logits=True))
            loss = tf.reduce_mean(tf.stack(losses))
        grads = tape.gradient(loss, net.trainable_variables)
        opt.apply(grads, net.trainable_variables)
    """),
    "generator": (TAPE_IN_LOOP, """
        with tf.GradientTape() as tape:  # <-
            loss = 0.5 * sum(criterion(y, net(x)) for x, y in batches)
        grads = tape.gradient(loss, net.trainable_variables)
    """),
    "loss of a sum": (RECOMPUTE, """
        with tf.GradientTape() as tape:  # <-
            score = 0.0
            for ids, _ in batches:
                score += net(ids)
            loss = criterion(batches[0][1], score)
        grads = tape.gradient(loss, net.trainable_variables)
    """),
    "penalty on the weights": (RECOMPUTE, """
        with tf.GradientTape() as tape:  # <-
            loss = tf.nn.l2_loss(weights[1])
            for ids, labels in batches:
                loss += criterion(labels, net(ids))
        grads = tape.gradient(loss, net.trainable_variables)
    """),
}  # fmt: skip
KERAS_HEALTHY = {
    "one large batch for each tape": """
        total = 0.0
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = criterion(posts[:, 0] % 2, net(posts))
            total += loss
            grads = tape.gradient(loss, weights)
    """,
    "steps that hand on state": """
        cell = layers.Dense(128, "tanh")
        with tf.GradientTape() as tape:
            state, loss = net.layers[0](posts[:16]), 0.0
            for _ in range(30):
                state = cell(state)
                loss += tf.reduce_mean(state)
        grads = tape.gradient(loss, cell.trainable_variables)
    """,
    "triplet": """
        with tf.GradientTape() as tape:
            a, p, n = [net(x) for x in (posts[:50], posts[50:100], posts[100:150])]
            loss = tf.norm(a - p) - tf.norm(a - n)
        grads = tape.gradient(loss, weights)
    """,
}


@pytest.mark.parametrize("name", KERAS_FAULTS)
def test_the_fix_keeps_gradients_and_weights(keras_notebook, name):
    kind, cell = KERAS_FAULTS[name]
    played = keras_notebook.play(LONG_INPUTS, cell)
    assert kind in keras_notebook.check_fix(played, "backward-outside-loop", "tape", "[*grads, *weights[:1]]")
    assert keras_notebook.value("type(grads[0]).__name__") == "IndexedSlices" or kind == RECOMPUTE


@pytest.mark.parametrize("name", KERAS_HEALTHY)
def test_a_tape_that_is_needed_earns_no_warning(keras_notebook, name):
    played = keras_notebook.play(LONG_INPUTS, KERAS_HEALTHY[name])
    assert played.report["graph"]["peak_saved_bytes"] > 32 * MIB
    assert played.warnings == []


DROPPING_OUT = {
    "in the call": ("pass", "net(ids, training=True)"),
    "inside the user's model": (
        "class Wrapper(keras.Model):\n    def call(self, ids): return net(ids, training=True)\nwrapper = Wrapper()",
        "wrapper(ids)",
    ),
}


@pytest.mark.parametrize("name", DROPPING_OUT)
def test_recomputing_dropout_is_said_to_change_results(keras_notebook, name):
    helper, call = DROPPING_OUT[name]
    played = keras_notebook.play(LONG_INPUTS, helper, KERAS_FAULTS["loss of a sum"][1].replace("net(ids)", call))
    fix, before = played.first["fixes"][0], keras_notebook.value("_fingerprint(grads)")
    keras_notebook.play_fixed(played, fix)
    assert fix["keeps_results"] is False and keras_notebook.value("_fingerprint(grads)") != before
