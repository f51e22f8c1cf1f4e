import pytest

from tests.advisor.common import SETUP, only_finding

RECURRENT = """
lstm, gru, cell = nn.LSTM(8, 64, batch_first=True), nn.GRU(8, 64, batch_first=True), nn.LSTMCell(8, 64)
head = nn.Linear(64, 1)
opt = torch.optim.SGD([*head.parameters()], lr=0.0)
windows = torch.randn(8, 256, 6, 8)
"""
STATEFUL = """
class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.state = gru, None
    def forward(self, x):
        if self.state is None:
            self.state = torch.zeros(1, len(x), 64)
        out, self.state = self.rnn(x, self.state)  # <-
        return out
"""
# name: the holder, what the fix must contain, and the cells
CARRIED = {
    "tuple": ("hidden", "hidden = tuple(part.detach() for part in hidden)", """
        hidden = None
        for epoch in range(2):
            for x in windows:
                out, hidden = gru(x, hidden and hidden[0]); hidden = (hidden, hidden * 2)  # <-
                out.pow(2).mean().backward(retain_graph=True)
        """),
    "two names, the loss from the state": ("h", "c = c.detach()", """
        h = c = torch.zeros(256, 64)
        for x in windows:
            for t in range(6):
                h, c = cell(x[:, t], (h, c))  # <-
            loss = head(h).mean()
            loss.backward(retain_graph=True)
        """),
    "in a function": ("last", "state = state.detach()", """
        def fit(rnn, data):
            state, step = None, 0
            while step < len(data):
                out, state = rnn(data[step], state)  # <-
                head(out).mean().backward(retain_graph=True)
                step += 1
            return state
        last = fit(gru, windows)
        """),
    "attribute": ("memory.state", "model.state = model.state.detach()", STATEFUL, """
        def fit(model):
            for x in windows:
                model(x).mean().backward(retain_graph=True)
        memory = Memory()
        fit(memory)
        """),
    "loss never reset": ("total", "total = total.detach()", """
        total = 0
        for x, y in batches[:12]:
            total += F.cross_entropy(net(x), y)  # <-
            total.backward(retain_graph=True)
            opt.step()
        """),
    "a list of layers' states": ("stack.memory", "stack.memory = [part.detach() for part in stack.memory]", """
        class Stack(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.GRU(8, 64, batch_first=True), nn.GRU(64, 64, batch_first=True)])
                self.memory = [None, None]
            def forward(self, x):
                for i, layer in enumerate(self.layers):
                    x, self.memory[i] = layer(x, self.memory[i])  # <-
                return x
        stack = Stack()
        """, """
        for x in windows:
            stack(x).mean().backward(retain_graph=True)
        """),
    "inside a Sequential": ("chain[0].state", "self.state = self.state.detach()", STATEFUL, """
        chain = nn.Sequential(Memory(), head)
        for x in windows:
            chain(x).mean().backward(retain_graph=True)
        """),
    "list of losses never emptied": ("losses", "[part.detach() for part in losses]", """
        losses = []
        for x, y in batches[:12]:
            losses.append(F.cross_entropy(net(x), y))  # <-
            torch.stack(losses).mean().backward(retain_graph=True)
        """),
    "cell run again": ("h", "h = h.detach()", "h = None", *["""
        out, h = gru(windows[:2].flatten(0, 1), h)  # <-
        out.mean().backward(retain_graph=True)
        """] * 4),
}  # fmt: skip


@pytest.mark.parametrize("name", CARRIED)
def test_carried_state_is_detached_at_the_edge_of_the_step(notebook, name):
    holder, expected, *cells = CARRIED[name]
    played = notebook.play(SETUP, RECURRENT, *cells)
    fix = only_finding(played, "carried-state", holder)["fixes"][0]
    source = fix["edits"][-1]["source"]
    assert expected in source and ("retain_graph" not in source or "Sequential" in source)
    assert fix["keeps_results"] is False
    original = fix["edits"][-1]["original"]
    fix["edits"] = [{"execution_count": n, "source": source} for n, it in played.cells.items() if it == original]
    assert notebook.play_fixed(played, fix).warnings == []


def test_the_steps_free_the_last_loss_too_which_has_the_whole_chain(notebook):
    played = notebook.play(SETUP, RECURRENT, *CARRIED["two names, the loss from the state"][2:])
    notebook.follow(played.first["fixes"][0], played.cells)
    assert notebook.report()["graph"]["nodes"] == 0


def test_an_optimised_input_is_detached_and_keeps_its_values(notebook):
    cell = """
        image = torch.rand(256, 512, requires_grad=True)
        for _ in range(24):
            (slope,) = torch.autograd.grad(net[4](image).pow(2).sum(), image)
            image = (image + 0.01 * slope.sign()).clamp(0, 1)  # <-
        """
    assert ".detach().requires_grad_()" in notebook.check_fix(
        notebook.play(SETUP, cell), "carried-state", "image", "image"
    )


HEALTHY_STATE = {
    "detached every few steps": """
        h = None
        for step, x in enumerate(windows):
            out, h = gru(x, h)
            out.mean().backward(retain_graph=True)
            if step % 5 == 0:
                h = h.detach()
        """,
    "two losses of one step": """
        h = None
        for x in windows:
            out, h = gru(x.repeat(4, 1, 1), h)
            out.mean().backward(retain_graph=True)
            out.std().backward()
            h = h.detach()
        """,
    "second-order inner loop": """
        fast = torch.randn(8, 1024, requires_grad=True)
        for x, _ in batches[:8]:
            (gradient,) = torch.autograd.grad((x @ fast).tanh().pow(2).mean(), fast, create_graph=True)
            fast = fast - 0.1 * gradient
        fast.sum().backward()
        """,
}


@pytest.mark.parametrize("name", HEALTHY_STATE)
def test_state_that_is_cut_or_needed_is_no_warning(notebook, name):
    assert notebook.play(SETUP, RECURRENT, HEALTHY_STATE[name]).warnings == []


# name: the loop, and the line by which a person would truncate it
TRUNCATED = {
    "one tensor": ("out, h = gru(x, h)", "h = h.detach()"),
    "a pair": ("out, h = lstm(x, h)", "h = (h[0].detach(), h[1].detach())"),
}


@pytest.mark.parametrize("name", TRUNCATED)
def test_the_edit_keeps_the_states_and_gives_the_gradients_of_truncation(notebook, name):
    step, by_hand = TRUNCATED[name]
    loop = f"h = None\nfor x in windows:\n    {step}\n    out.pow(2).mean().backward(retain_graph=True)"
    gradients = "_fingerprint([p.grad for p in (*gru.parameters(), *lstm.parameters()) if p.grad is not None])"
    played = notebook.play(SETUP, RECURRENT, loop)
    states, whole = notebook.value("_fingerprint(h)"), notebook.value(gradients)
    notebook.play_fixed(played, played.first["fixes"][0])
    truncated = notebook.value(gradients)
    assert notebook.value("_fingerprint(h)") == states and truncated != whole
    notebook.restart()
    notebook.play(SETUP, RECURRENT, f"{loop}\n    {by_hand}")
    assert notebook.value(gradients) == truncated


def test_a_gradient_that_is_also_taken_for_a_weight_does_change(notebook):
    cell = """
        state = torch.rand(256, 512, requires_grad=True)
        for _ in range(24):
            cost = state.pow(2).sum() + net[0].bias.sum()
            slope, other = torch.autograd.grad(cost, [state, net[0].bias], retain_graph=True)
            state = (state + net[0].bias - 0.01 * slope).tanh()  # <-
        """
    played = notebook.play(SETUP, cell)
    fix, before = played.first["fixes"][0], notebook.value("_fingerprint(other)")
    notebook.play_fixed(played, fix)
    assert fix["keeps_results"] is False and notebook.value("_fingerprint(other)") != before
