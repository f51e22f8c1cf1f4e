"""How long the post-mortem takes, and whether it allocates on the device. It needs a card of 15 GiB.

Run it as `SIMULATED_GPU_COUNT=1 tests/simulated-gpu/with-gpu .venv-cuda/bin/python -m benchmarks.post_mortem`.
"""

from tests.support.kernel import Kernel

TIMED = """
import tempfile, time, torch, peft
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments
from jupyter_gpumem.recording.recorder import Recorder

def timed(finish):
    def allocations():
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    def timed_finish(self, error=None):
        before, start = allocations(), time.perf_counter()
        report = finish(self, error)
        Recorder.cost = time.perf_counter() - start, allocations() - before
        return report
    return timed_finish

Recorder.finish = timed(Recorder.finish)

def load(dtype):
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(LlamaConfig(), dtype=dtype)
"""
FAILURES = {
    "Loading a 7B model in float32": ["model = load(torch.float32)"],
    "A LoRA step of that model in float16": [
        "model = peft.get_peft_model(load(torch.float16), peft.LoraConfig(task_type='CAUSAL_LM'))\n"
        "rows = [{'input_ids': [1] * 512, 'labels': [1] * 512} for _ in range(20_000)]",
        "Trainer(model, TrainingArguments(tempfile.mkdtemp()), train_dataset=rows).train()",
    ],
    "A loop that keeps 7,000 graphs": [
        "net = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(8)]).cuda()",
        "kept = [net(torch.ones(256, 256, device='cuda')).mean() for _ in range(9000)]",
    ],
}


def main():
    for name, (*setup, failing) in FAILURES.items():
        with Kernel() as kernel:
            for cell in (TIMED, *setup):
                kernel.ok(cell)
            assert "OutOfMemory" in kernel.run(failing).error
            seconds, allocations = kernel.value("Recorder.cost")
            print(f"{name}: {seconds:.2f} s, {allocations} allocations, {kernel.report()['findings'][0]['rule']}")


if __name__ == "__main__":
    main()
