import pytest

from tests.advisor.common import QUIET_TRAINER, llama, texts

IMPORTS = "from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig"
CONFIG = (
    "config = LlamaConfig(vocab_size=8000, hidden_size=1024, intermediate_size=4096,"
    " num_hidden_layers=18, num_attention_heads=16)"
)
STACK = "net = nn.Sequential(*[nn.Linear(2048, 2048, device='cuda') for _ in range({layers})])"
TRAIN = """
    for step in range(2):
        opt.zero_grad()
        net(torch.ones(4, 2048, device="cuda")).mean().backward()
        opt.step()  # <-
"""


def test_a_model_that_cannot_be_built_is_sized_by_its_config_and_a_t4_gets_no_bfloat16(small_device):
    load = "with torch.device('cuda'):\n    lm = AutoModelForCausalLM.from_config(config)  # <-"
    played = small_device.run_out("oversized-model", IMPORTS, CONFIG, load)
    code = small_device.get_through(played, "lm.device.type == 'cuda'")
    assert played.first["bytes"] == pytest.approx(4 * small_device.value("lm.num_parameters()"), rel=0.01)
    assert ("torch.bfloat16" in code) == small_device.value("torch.cuda.get_device_capability()[0] >= 8")


@pytest.mark.parametrize("cells", [("net = build().cuda()  # <-",), ("net = build()", "net.to('cuda');  # <-")])
def test_a_model_that_was_moved_halfway_is_cast_first(small_device, cells):
    build = "def build(): return nn.Sequential(*[nn.utils.skip_init(nn.Linear, 4096, 4096) for _ in range(18)])"
    played = small_device.run_out("oversized-model", build, *cells)
    assert played.first["bytes"] == 18 * 4097 * 4096 * 4
    small_device.get_through(played, "net[-1].weight.is_cuda")


@pytest.mark.parametrize(
    ("layers", "code"), [(14, "fused=True"), (24, "torch.optim.Adafactor(net.parameters(), lr=1e-3)")]
)
def test_the_optimizer_changes_as_little_as_it_can(small_device, layers, code):
    optimizer = "opt = torch.optim.Adam(net.parameters(), lr=1e-3, betas=(0.9, 0.99))"
    played = small_device.run_out("oversized-model", f"{STACK.format(layers=layers)}\n{optimizer}", TRAIN)
    assert played.first["bytes"] == layers * 2049 * 2048 * 16
    assert code in small_device.get_through(played, "step == 1")


@pytest.mark.parametrize(("layers", "code"), [(5, 'optim="adafactor"'), (9, "peft.get_peft_model(lm, ")])
def test_a_trainer_gets_a_lean_optimizer_or_an_adapter(small_device, layers, code):
    played = small_device.run_out(
        "oversized-model",
        llama(layers=layers, width=1024, vocabulary=1000),
        texts(16, 32),
        f"""
        args = TrainingArguments({QUIET_TRAINER}, max_steps=2, per_device_train_batch_size=4)
        coach = Trainer(model=lm, args=args, train_dataset=texts)
        coach.train()  # <-
        """,
    )
    assert code in small_device.get_through(played, "coach.state.global_step == 2")


def test_a_layer_with_most_of_the_weights_is_named(small_device):
    net = (
        "net = nn.Sequential(nn.Linear(2048, 40_000), nn.Linear(40_000, 2)).cuda()\nopt ="
        " torch.optim.Adam(net.parameters())"
    )
    played = small_device.run_out("oversized-model", net, TRAIN)
    assert "`model[0]`" in played.first["why"] and "[40000, 2048]" in played.first["why"]
    assert "batch of" not in played.shown


def test_a_large_model_that_fits_is_not_blamed_for_a_large_batch(small_device):
    setup = f"{STACK.format(layers=32)}\nnet.requires_grad_(False);"
    small_device.run_out("oversized-batch", setup, "net(torch.ones(30_000, 2048, device='cuda'))")


def test_a_layer_that_cannot_even_be_made_is_found_by_its_line(notebook):
    net = """
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.stem = torch.nn.Conv2d(3, 8, 3)
                self.head = torch.nn.Linear(8 * 2048 * 2048, 100_000)  # <-
    """
    finding = notebook.run_out("oversized-model", net, "net = Net()").first
    assert "3.36 trillion of them" in finding["why"] and "fewer inputs" in finding["fixes"][0]["title"]
