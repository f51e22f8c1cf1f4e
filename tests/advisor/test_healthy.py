"""Code that looks like a fault and is none. Every pass here is larger than `warn_above`."""

import pytest

from tests.support.models import SETUP

LARGE = "batches = [(torch.randn(2048, 8), torch.randint(0, 4, (2048,))) for _ in range(6)]"
HEALTHY = {
    "losses kept after backward, with little behind them": """
        losses = []
        for x, y in batches:
            loss = F.cross_entropy(net(x), y)
            losses.append(loss)
            time.sleep(0.05)
            opt.zero_grad(); loss.backward(); opt.step()
    """,
    "accumulation": """
        for i, (x, y) in enumerate(batches):
            (F.cross_entropy(net(x), y) / 3).backward()
            if i % 3 == 2:
                opt.step(); opt.zero_grad()
    """,
    "triplet loss": """
        for x, _ in batches:
            views = []
            for noise in (0, 0.1, 1):
                views.append(net(x + noise))
            time.sleep(0.03)
            F.triplet_margin_loss(*views).backward()
    """,
    "triplet whose backward is in the next cell": "views = [net(x) for x, _ in batches[:3]]",
    "decoder over time": """
        cell = nn.GRUCell(8, 256)
        state, loss = torch.zeros(2048, 256), 0
        for x, _ in batches:
            state = cell(x, state)
            loss = loss + state.pow(2).mean()
            time.sleep(0.02)
    """,
    "shared head on one large pass": """
        head = nn.Linear(4, 4)
        out = net(torch.randn(8192, 8))
        terms = []
        for scale in range(1, 7):
            terms.append(head(out * scale).mean())
            time.sleep(0.02)
        sum(terms).backward()
    """,
    "loop over layers": """
        h = batches[0][0]
        for layer in [*net, nn.Tanh()]:
            h = layer(h)
    """,
    "evaluation under no_grad": """
        @torch.no_grad()
        def predict(x):
            return net(x)
        outs = [predict(x) for x, _ in batches]
    """,
    "generator beside a critic": """
        critic = nn.Linear(4, 1)
        for x, _ in batches:
            fake = net(x)
            time.sleep(0.02)
            critic(fake.detach()).mean().backward()
    """,
    "saliency in the next cell": """
        del opt
        image = batches[0][0].requires_grad_()
        logits = net.eval()(image)
    """,
    "backward in a library's hands": """
        import operator, types
        trainer = types.SimpleNamespace(**{"learn": operator.methodcaller("backward")})
        for _ in range(2):
            total = 0
            for x, y in batches[:3]:
                total += F.cross_entropy(net(x), y)
                time.sleep(0.02)
            vars(trainer)["learn"](total)
    """,
    "closure of an optimizer": """
        lbfgs = torch.optim.LBFGS(net.parameters(), max_iter=3)
        def closure():
            lbfgs.zero_grad()
            loss = F.cross_entropy(net(batches[0][0]), batches[0][1])
            time.sleep(0.02)
            loss.backward()
            return loss
        for _ in range(2):
            lbfgs.step(closure)
    """,
    "gradients with respect to the input": """
        maps = []
        for x, _ in batches:
            x = x.clone().requires_grad_()
            out = net(x).sum()
            time.sleep(0.02)
            maps.append(torch.autograd.grad(out, x)[0])
    """,
    "unrolled inner steps": """
        fast = [p.clone() for p in net.parameters()]
        def forward(x, w):
            return F.linear(F.gelu(F.linear(x, w[0], w[1])), w[2], w[3])
        for x, y in batches[:5]:
            grads = torch.autograd.grad(F.cross_entropy(forward(x, fast), y), fast, create_graph=True)
            fast = [w - 0.1 * g for w, g in zip(fast, grads)]
        F.cross_entropy(forward(batches[5][0], fast), batches[5][1]).backward()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_warning(notebook, name):
    played = notebook.play(SETUP, LARGE, HEALTHY[name])
    assert played.warnings == []
    assert played.shown == ""
