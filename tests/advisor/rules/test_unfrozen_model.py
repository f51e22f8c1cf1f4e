import pytest

MODELS = """import copy, time, torch
from torch import nn
torch.manual_seed(0)
big = nn.Sequential(nn.Linear(64, 256), *[it for _ in range(8) for it in (nn.GELU(), nn.Linear(256, 256))]).eval()
small = nn.Linear(64, 256)
optimizer = torch.optim.SGD(small.parameters(), 0.1)
x = torch.randn(4096, 64)"""
LOOP = """for step in range(2):
    loss = (small(x) - big(x)).square().mean()
    time.sleep(0.01)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()"""
AGENT = """class Agent:
    def __init__(self):
        self.target = big
    def learn(self):
        loss = (small(x) - self.target(x)).square().mean()
        time.sleep(0.01)
        loss.backward()
        optimizer.step()
agent = Agent()
del big
for step in range(2):
    agent.learn()"""
LOSS_NETWORK = """%config GpuMem.warn_above = "1MiB"
small = nn.Linear(64, 64)
optimizer = torch.optim.SGD(small.parameters(), 0.1)
for step in range(2):
    optimizer.zero_grad()
    big(small(x[:4])).square().mean().backward()
    optimizer.step()"""


@pytest.mark.parametrize(
    ("cell", "holder"),
    [
        (LOOP, "big"),
        (AGENT, "agent.target"),
        (LOSS_NETWORK, "big"),
        (f"def train():\n    {LOOP.replace(chr(10), chr(10) + '    ')}\ntrain()", "big"),
    ],
    ids=["teacher", "target network", "loss network", "in a function"],
)
def test_freezing_ends_it_and_the_other_model_learns_the_same(notebook, cell, holder):
    played = notebook.play(MODELS, cell)
    finding, learned = played.first, notebook.value("small.weight.sum().item()")
    fix = finding["fixes"][0]
    assert (finding["rule"], finding["severity"], finding["holder"]) == ("unfrozen-model", "warning", holder)
    assert f"{holder}.requires_grad_(False)\n" in fix["edits"][0]["source"] and fix["rerun"] == []
    notebook.ok(fix["run"])
    assert notebook.play("%gpumem").report["findings"] == []
    assert notebook.play_fixed(played, fix).warnings == []
    assert notebook.value("small.weight.sum().item()") == pytest.approx(learned)


@pytest.mark.parametrize(
    "more",
    [
        "    for weight in big.parameters():\n        weight.data -= 0.01 * weight.grad",
        "    with torch.no_grad():\n        for weight in big.parameters():\n            weight.mul_(0.99)",
        "norm = big[0].weight.grad.norm()",
        "    torch.optim.SGD(big.parameters(), 0.1).step()",
        "    torch.optim.SGD(nn.ModuleList([big]).parameters(), 0.1).step()",
        "    torch.optim.SGD([big[0].bias], 0.1).step()",
        "    exec('big.zero_grad')",
    ],
)
def test_a_model_that_is_updated_or_whose_gradients_are_read_is_healthy(notebook, more):
    played = notebook.play(MODELS, f"{LOOP}\n{more}")
    assert "unfrozen-model" not in [it["rule"] for it in (*played.warnings, *played.report["findings"])]


def test_a_model_in_training_mode_gets_only_a_note(notebook):
    played = notebook.play(MODELS.replace(".eval()", ""), LOOP)
    assert (played.first["rule"], played.warnings) == ("unfrozen-model", [])


def test_after_running_out_the_fix_is_to_freeze_and_not_to_cut_the_batch(small_device):
    models = MODELS.replace(".eval()", ".eval().cuda()").replace("64, 256)\nopt", "64, 256).cuda()\nopt")
    played = small_device.run_out("unfrozen-model", models.replace("4096, 64", "80_000, 64, device='cuda'"), LOOP)
    assert "big.requires_grad_(False)" in small_device.get_through(played, "step == 1")


OWN_CLASS = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 256))
        self.scale = nn.Parameter(torch.ones(1))
    def forward(self, rows):
        return self.body(rows) * self.scale
small, big = Net(), Net().eval()
optimizer = torch.optim.SGD(small.parameters(), 0.1)"""


@pytest.mark.parametrize(
    ("more", "is_found"),
    [
        ("nn.utils.clip_grad_value_(small.parameters(), 1)\nbig.load_state_dict(small.state_dict());", True),
        ("for weight in small.parameters():\n    weight.grad.clamp_(-1, 1)", True),
        ("size = big.scale.grad.abs()", False),
    ],
)
def test_only_what_is_done_to_the_models_own_weights_counts(notebook, more, is_found):
    played = notebook.play(MODELS, OWN_CLASS, f"{LOOP}\n{more}")
    assert [it["holder"] for it in played.report["findings"] if it["rule"] == "unfrozen-model"] == ["big"] * is_found


@pytest.mark.parametrize(
    ("made", "more", "is_found"),
    [
        ("small = big\nbig = copy.deepcopy(small).eval()", "", True),
        ("small = copy.deepcopy(big).train()", "", True),
        ("small = big\nbig = copy.deepcopy(small).eval()", "for it in big.parameters():\n    it.data *= 0.99", False),
        ("small = big\nbig = copy.deepcopy(small).eval()", "big[0].weight.data *= 0.99", False),
    ],
    ids=["target is the copy", "student is the copy", "moving average", "one weight by hand"],
)
def test_a_deep_copy_is_told_from_its_original(notebook, made, more, is_found):
    played = notebook.play(MODELS, f"{made}\noptimizer = torch.optim.SGD(small.parameters(), 0.1)", f"{LOOP}\n{more}")
    assert [it["holder"] for it in played.report["findings"] if it["rule"] == "unfrozen-model"] == ["big"] * is_found
