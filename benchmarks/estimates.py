"""How close `estimate()` comes to the true peak on public models, and what it costs. Exits 1 on a miss.

    python benchmarks/estimates.py ram cost                              # in the CPU environment
    python benchmarks/estimates.py laptop > laptop.json                  # in the CPU environment
    tests/simulated-gpu/with-gpu python benchmarks/estimates.py cuda largest --laptop laptop.json

Each model runs in a process of its own. The RAM figures need Linux.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

MIB = 2**20
TOLERANCE = 0.05
# Name: loader, checkpoint, sizes in RAM, sizes on a GPU.
MODELS = {
    "gpt2": ("AutoModelForCausalLM", "openai-community/gpt2", (2, 256), (4, 800)),
    "bert": ("AutoModelForSequenceClassification", "google-bert/bert-base-uncased", (8, 128), (16, 512)),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", (16, 224), (64, 224)),
    "t5": ("AutoModelForSeq2SeqLM", "google-t5/t5-small", (4, 256), (16, 512)),
}
OPTIMIZERS = ("SGD", "AdamW")
# glibc then hands freed blocks straight back, so that resident memory is a fair witness.
HONEST_RSS = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}


def resident_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def reset_resident_peak():
    Path("/proc/self/clear_refs").write_text("5")


def cost_of(estimate):
    reset_resident_peak()
    before, seconds = resident_bytes("VmRSS"), []
    for size in (2, 64, 100_000):
        start = time.process_time()
        estimate(batch=size)
        seconds.append(time.process_time() - start)
    return {"seconds": max(seconds), "bytes": resident_bytes("VmHWM") - before}


def trial(kind, name, optimizer_name):
    import torch
    import transformers

    from jupyter_gpumem import estimate, largest_batch

    loader, checkpoint, in_ram, on_gpu = MODELS[name]
    device = "cuda" if kind in ("cuda", "largest") else "cpu"
    model = getattr(transformers, loader).from_pretrained(checkpoint).train().to(device)
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=1e-5)
    batch, length = in_ram if kind == "ram" else on_gpu

    def step(batch, length):
        classes = torch.zeros(batch, dtype=torch.long, device=device)
        if name == "resnet50":
            return model(torch.randn(batch, 3, length, length, device=device), labels=classes).loss
        tokens = torch.randint(999, 9999, (batch, length), device=device)
        return model(tokens, labels=classes if name == "bert" else tokens).loss

    def train(batch, length, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            step(batch, length).backward()
            optimizer.step()

    def runs(batch):
        try:
            train(batch, length, 4)
        except torch.OutOfMemoryError:
            return False
        return True

    given = {"model": model, "optimizer": optimizer, "length": length}
    if kind == "largest":
        batch = largest_batch(step, memory="15GiB", **given)
        more = max(batch + 2, -(-batch * 5 // 4))
        return {"batch": batch, "runs": runs(batch), "more": more, "more_runs": runs(more)}
    if kind == "cost":
        return cost_of(partial(estimate, step, **given))

    said = estimate(step, batch=batch, target="cuda" if kind == "laptop" else None, **given).peak_bytes
    if kind == "laptop":
        return {"said": said}
    if kind == "cuda":
        train(batch, length, 1)
        torch.cuda.reset_peak_memory_stats()
        train(batch, length, 1)
        return {"said": said, "true": torch.cuda.max_memory_allocated()}
    for weight in model.parameters():
        weight.data = weight.data.clone()  # off the memory-mapped file
    train(batch, length, 1)
    optimizer.zero_grad()
    state = [value for values in optimizer.state.values() for value in values.values() if value is not None]
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *state))
    floor = resident_bytes("VmRSS") - held
    reset_resident_peak()
    train(batch, length, 1)
    return {"said": said, "true": resident_bytes("VmHWM") - floor}


def run(*arguments):
    command = [sys.executable, __file__, "--trial", *arguments]
    done = subprocess.run(command, env=os.environ | HONEST_RSS, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def close(label, said, true):
    print(f"{label:28} said {said / MIB:8.1f} MiB, true {true / MIB:8.1f}, off {said / true - 1:+.1%}", flush=True)
    return abs(said / true - 1) <= TOLERANCE


def check(kind, models, laptop):
    if kind == "cost":
        cost = run(kind, "gpt2", "AdamW")
        print(f"gpt2: at most {cost['seconds']:.1f} CPU seconds and {cost['bytes'] / MIB:.0f} MiB for one estimate")
        yield cost["seconds"] < 10 and cost["bytes"] < 200 * MIB
    elif kind == "laptop":
        print(json.dumps({f"{m} {o}": run(kind, m, o)["said"] for m in models for o in OPTIMIZERS}))
    elif kind == "largest":
        for name in models:
            result = run(kind, name, "AdamW")
            print(f"{name} on 15 GiB: {result}", flush=True)
            yield result["runs"] and not result["more_runs"]
    else:
        for label in (f"{m} {o}" for m in models for o in OPTIMIZERS):
            result = run(kind, *label.split())
            yield close(f"{label}, {kind}", **result)
            if kind == "cuda" and label in laptop:
                yield close(f"{label}, laptop", laptop[label], result["true"])


def main():
    if sys.argv[1:2] == ["--trial"]:
        return print(json.dumps(trial(*sys.argv[2:])))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="+", choices=["ram", "cost", "laptop", "cuda", "largest"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--laptop", type=Path, help="what `laptop` printed, to hold against the device's peak")
    options = parser.parse_args()
    laptop = json.loads(options.laptop.read_text()) if options.laptop else {}
    results = [held for kind in options.kinds for held in check(kind, options.models, laptop)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
