"""Predictions against torch's CUDA allocator."""

import pytest

from tests.support.kernel import MIB, Kernel

pytestmark = [pytest.mark.cuda, pytest.mark.kernel]

SETUP = """
import contextlib, torch, transformers, jupyter_gpumem
config = transformers.{config}
model = transformers.AutoModelForCausalLM.from_config(config).train()
optimizer = torch.optim.AdamW(model.parameters())
def step(batch, length=250, half=False):
    tokens = torch.randint(999, (batch, length), device="cuda")
    with torch.autocast("cuda") if half else contextlib.nullcontext():
        return model(tokens, labels=tokens).loss
def peak(**sizes):
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad(); step(**sizes).backward(); optimizer.step()
    return torch.cuda.max_memory_allocated()
def plan(function=jupyter_gpumem.estimate, **options):
    return function(step, model=model, optimizer=optimizer, **options)
"""
GPT2 = "GPT2Config(n_layer=3, n_embd=256, n_head=4, vocab_size=4000)"
LLAMA = """LlamaConfig(vocab_size=4000, hidden_size=256, intermediate_size=512, num_hidden_layers=3,
    num_attention_heads=8, num_key_value_heads=2)"""


@pytest.mark.parametrize("config", [GPT2, LLAMA], ids=["gpt2", "llama"])
def test_predictions_match_the_allocator(config):
    with Kernel(extension=False) as kernel:
        kernel.ok(SETUP.format(config=config))
        kernel.ok("laptop = plan(batch=16, target='cuda')")
        assert not kernel.value("torch.cuda.is_initialized()")
        kernel.ok("model.cuda(); before = torch.cuda.max_memory_allocated(); device = plan(batch=16)")
        assert kernel.value("torch.cuda.max_memory_allocated() - before") == 0
        kernel.ok("measured = plan(batch=16, measure=True)")
        full, half = kernel.value("peak(batch=16)"), kernel.value("peak(batch=16, half=True)")
        for name in ("laptop", "device", "measured"):
            said = kernel.value(f"{name}.to_dict()")
            ways = {way["kind"]: way["peak_bytes"] for way in said["ways"]}
            assert said["peak_bytes"] == pytest.approx(full, rel=0.05), name
            assert ways["mixed-precision"] == pytest.approx(half, rel=0.05), name
            assert ways["checkpointing"] < full, name


def test_the_largest_batch_runs_in_what_is_left_and_a_quarter_more_does_not():
    with Kernel(extension=False) as kernel:
        kernel.ok(SETUP.format(config=GPT2))
        kernel.ok(f"""
            torch.cuda.set_per_process_memory_fraction({2000 * MIB} / torch.cuda.mem_get_info()[1])
            model.cuda(); other = torch.empty({500 * MIB}, dtype=torch.uint8, device="cuda")
            batch = plan(jupyter_gpumem.largest_batch)
            peak(batch=batch)
        """)
        assert "OutOfMemoryError" in kernel.run("peak(batch=batch * 5 // 4)").error
