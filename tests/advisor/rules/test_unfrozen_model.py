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
HELPER = "def run(model):\n    return model(x)\n" + LOOP.replace("small(x)", "run(small)").replace("big(x)", "run(big)")
CRITERION = "criterion = nn.MSELoss()\n" + LOOP.replace(
    "(small(x) - big(x)).square().mean()", "criterion(small(x), big(x))"
)
# A scan during the first model's pass can take the turn of the one at `sleep`, so the gradients alone must be enough.
COPY = '%config GpuMem.warn_above = "1MiB"\n'
COPY += "small = big\nbig = copy.deepcopy(small)\noptimizer = torch.optim.Adam(small.parameters())\n"
COPY += LOOP.replace("- big(x)", "- 2 * big(x)")
LEARNED = "_fingerprint(small)"


@pytest.mark.parametrize(
    ("cell", "holder"),
    [
        (LOOP, "big"),
        (AGENT, "agent.target"),
        (LOSS_NETWORK, "big"),
        (HELPER, "big"),
        (CRITERION, "big"),
        (COPY, "big"),
        (f"def train():\n    {LOOP.replace(chr(10), chr(10) + '    ')}\ntrain()", "big"),
    ],
    ids=["teacher", "target network", "loss network", "one helper for both", "criterion", "copy", "in a function"],
)
def test_freezing_ends_it_and_the_other_model_learns_the_same(notebook, cell, holder):
    played = notebook.play(MODELS, cell)
    finding, learned = played.first, notebook.value(LEARNED)
    fix = finding["fixes"][0]
    assert (finding["rule"], finding["severity"], finding["holder"]) == ("unfrozen-model", "warning", holder)
    assert f"{holder}.requires_grad_(False)\n" in fix["edits"][0]["source"] and fix["rerun"] == []
    notebook.ok(fix["run"])
    assert notebook.play("%gpumem").report["findings"] == []
    assert notebook.play_fixed(played, fix).warnings == []
    assert fix["keeps_results"] and notebook.value(LEARNED) == learned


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


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ("big(x[:4]).sum().backward()", "would raise an error"),
        (
            "hidden = big[:2](x[:4])\nslope, = torch.autograd.grad(big[2:](hidden).sum(), hidden)",
            "would raise an error",
        ),
        ("spare = copy.deepcopy(big)", "could not learn"),
    ],
)
def test_where_freezing_would_break_other_code_there_is_no_edit_and_no_step(notebook, more, why):
    fix = notebook.play(MODELS, f"{LOOP}\n{more}").first["fixes"][0]
    assert (fix["edits"], fix["run"], fix["keeps_results"]) == ([], None, None) and why in fix["remark"], fix


ENCODER = """%config GpuMem.warn_above = "1MiB"
big = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, batch_first=True), 2).eval()
small = nn.Linear(64, 64)
optimizer = torch.optim.SGD(small.parameters(), 0.1)
x, padding = torch.randn(4, 8, 64), torch.arange(8).expand(4, 8) > 5
masks = {"src_key_padding_mask": None}"""


@pytest.mark.parametrize(
    ("setup", "cell", "figure", "keeps_results"),
    [
        (ENCODER, LOOP, "small", True),
        (ENCODER, LOOP.replace("big(x)", "big(x, src_key_padding_mask=padding)"), "small", False),
        (ENCODER, LOOP.replace("big(x)", "big(x, **masks)"), "small", None),
        ("pass", f"{LOOP}\ntracks = big(x[:4]).requires_grad", "tracks", False),
        ("pass", f"{LOOP}\nsize = sum(it.numel() for it in big.parameters() if it.requires_grad)", "size", False),
        ("pass", f"{LOOP}\nx.requires_grad_()\nslope, = torch.autograd.grad(big(x[:4]).sum(), x)", "slope", True),
    ],
    ids=["encoder", "padding mask", "hidden mask", "asks the output", "counts the weights", "gradient of the input"],
)
def test_the_numbers_change_only_where_the_fix_says_no(notebook, setup, cell, figure, keeps_results):
    played = notebook.play(MODELS, setup, cell)
    fix, (_, before) = played.first["fixes"][0], notebook.value(f"_fingerprint({figure})")
    assert fix["edits"] and fix["keeps_results"] is keeps_results, fix
    assert keeps_results or "of cell [4]" in fix["reason"]
    notebook.play_fixed(played, fix)
    is_same = notebook.value(f"_fingerprint({figure})")[1] == pytest.approx(before, abs=1e-5)
    assert is_same == (keeps_results is not False)
