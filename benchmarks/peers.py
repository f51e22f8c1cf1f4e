"""What this tool and its peers cost a kernel, side by side with a bare one. `make benchmark` runs it.

Every tool gets a kernel of its own, and all run the same cells in turns, so that a slow spell hits them alike.
Each figure is held against the bare kernel's of the same round. A second bare kernel shows the noise.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from statistics import median, quantiles

import psutil

from tests.support.kernel import MIB, Kernel

SETUP = """
from torch import nn
records = [{'id': i, 'text': str(i)} for i in range(500_000)]
mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
sgd = torch.optim.SGD(mlp.parameters(), 0.01)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
adam = torch.optim.Adam(encoder.parameters())
def train(model, optimizer, batch, steps):
    for _ in range(steps):
        loss = model(batch).pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
train(mlp, sgd, torch.randn(16, 32), 10)
train(encoder, adam, torch.randn(8, 128, 256), 1)
"""
TRIVIAL = "x = 1"
LOOPS = {
    "Small MLP": "train(mlp, sgd, torch.randn(16, 32), {steps})",
    "Transformer": "train(encoder, adam, torch.randn(8, 128, 256), {steps})",
    "Pure Python": "total = 0\nfor i in range({steps}): total += i",
}
STEPS = {"Small MLP": 2500, "Transformer": 3, "Pure Python": 6_000_000}
LEAK = "outs = []\nfor _ in range(4):\n    outs.append(encoder(torch.randn(2, 128, 256)))"
# Children count, since `%%memit` samples from one.
CPU_SECONDS = "__import__('time').process_time() + sum(__import__('os').times()[2:4])"
MOST_TRIVIAL_CELLS, TRIVIAL_FOR_S = 40, 0.3


@dataclass
class Tool:
    name: str
    package: str | None = None
    load: str = "pass"
    cell: str = "{}"  # how a cell is run under it
    figures: dict[str, list[float]] = field(default_factory=dict)  # one for each round
    load_s: float = 0.0
    own_bytes: int = 0


def tools():
    return [
        Tool("bare kernel"),
        Tool("second bare kernel (noise)"),
        Tool("jupyter-gpumem, loaded", load="%load_ext jupyter_gpumem"),
        Tool("jupyter-gpumem, `%%gpumem`", load="%load_ext jupyter_gpumem", cell="%%gpumem\n{}"),
        Tool("ipython-memory-usage", "ipython-memory-usage", "%load_ext ipython_memory_usage\n%imu_start"),
        Tool("ipyexperiments", "ipyexperiments", "import ipyexperiments\n_run = ipyexperiments.IPyExperimentsCPU()"),
        Tool("`%%memit`", "memory_profiler", "%load_ext memory_profiler", "%%memit\n{}"),
        Tool("`%%memray_flamegraph`", "memray", "%load_ext memray", "%%memray_flamegraph\n{}"),
        # Its line profiler does nothing without CUDA, so this is its report on the live tensors.
        Tool("pytorch_memlab", "pytorch_memlab", "import pytorch_memlab", "{}\npytorch_memlab.MemReporter().report()"),
    ]


def timed(kernel, code, most=1):
    """The kernel's CPU seconds and the wall seconds for one run. A quick cell is run up to `most` times."""
    cpu, started, runs = kernel.value(CPU_SECONDS), time.perf_counter(), 0
    while not runs or (runs < most and time.perf_counter() - started < TRIVIAL_FOR_S):
        kernel.ok(code)
        runs += 1
    wall = time.perf_counter() - started
    return (kernel.value(CPU_SECONDS) - cpu) / runs, wall / runs


def run_in_all(pairs, code):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda pair: pair[1].ok(code), pairs))


def load(tool, kernel):
    process = psutil.Process(kernel.pid)
    before = process.memory_info().rss
    tool.load_s = timed(kernel, tool.load)[1]
    timed(kernel, tool.cell.format(TRIVIAL), MOST_TRIVIAL_CELLS)
    tool.own_bytes = process.memory_info().rss - before


def play_round(pairs, scale):
    def note(tool, name, figure):
        tool.figures.setdefault(name, []).append(figure)

    for tool, kernel in pairs:
        cpu, wall = timed(kernel, tool.cell.format(TRIVIAL), MOST_TRIVIAL_CELLS)
        note(tool, "trivial CPU", cpu)
        note(tool, "trivial wall", wall)
    for name, loop in LOOPS.items():
        for tool, kernel in pairs:
            note(tool, name, timed(kernel, tool.cell.format(loop.format(steps=max(1, int(STEPS[name] * scale)))))[0])
    for tool, kernel in pairs:
        note(tool, "report", timed(kernel, tool.cell.format(LEAK))[1])
        kernel.ok("del outs")


def spread(values, form):
    """The median, and half the distance between the quartiles."""
    low, _, high = quantiles(values, method="inclusive")
    return f"{median(values):{form}} ± {(high - low) / 2:{form.lstrip('+')}}"


def table(bare, others):
    def added_ms(tool, name, form):
        return spread([(a - b) * 1e3 for a, b in zip(tool.figures[name], bare.figures[name], strict=True)], form)

    def ratio(tool, name):
        return spread([a / b for a, b in zip(tool.figures[name], bare.figures[name], strict=True)], ".2f")

    header = ["", "`x = 1`, CPU ms", "`x = 1`, wall ms", *(f"{name}, CPU" for name in LOOPS)]
    header += ["A leak and its report, wall ms", "Loading, wall ms", "Own RSS, MiB"]
    own = [f"{median(bare.figures[name]) * 1e3:.1f}" for name in ("trivial CPU", "trivial wall")]
    own += [f"{median(bare.figures[name]):.2f} s" for name in LOOPS]
    own += [f"{median(bare.figures['report']) * 1e3:.0f}", "", ""]
    rows = [header, ["---", *["---:"] * (len(header) - 1)], [bare.name, *own]]
    for tool in others:
        cells = [added_ms(tool, "trivial CPU", "+.1f"), added_ms(tool, "trivial wall", "+.1f")]
        cells += [ratio(tool, name).replace(" ±", "x ±") for name in LOOPS]
        cells += [added_ms(tool, "report", "+.0f"), f"{(tool.load_s - bare.load_s) * 1e3:+.0f}"]
        rows.append([tool.name, *cells, f"{(tool.own_bytes - bare.own_bytes) / MIB:+.1f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def method(all_tools, rounds, load_average):
    packages = ["torch", "ipython", "ipykernel", *(tool.package for tool in all_tools if tool.package)]
    return (
        f"Medians of {rounds} rounds against the bare kernel, ± half the interquartile range. A loop's ratio includes"
        " what the tool adds to any cell. Loading, and own RSS after a few trivial cells, are measured once, with"
        " torch already imported."
        f" {platform.system()} on {platform.machine()}, {os.cpu_count()} cores, no GPU in use, one torch thread,"
        " one hash seed,"
        f" load average {load_average:.1f} at the start. Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in packages)
        + "."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=270, help="begin no round that would end later than this")
    parser.add_argument("--quick", action="store_true", help="two rounds of short loops, to see that it works")
    options = parser.parse_args()
    all_tools, load_average, deadline = tools(), psutil.getloadavg()[0], time.monotonic() + options.seconds
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        # The hash seed decides which global names collide, and so moves the pure Python loop's time by up to 15%.
        env = {"JUPYTER_GPUMEM_DIR": folder, "IPYTHONDIR": folder, "PYTHONHASHSEED": "0"}
        pairs = [(tool, stack.enter_context(Kernel(env, extension=False, cwd=folder))) for tool in all_tools]
        run_in_all(pairs, "import torch")
        for tool, kernel in pairs:  # before the set-up, whose freed memory a tool could settle into unseen
            load(tool, kernel)
        run_in_all(pairs, SETUP)
        rounds, round_s = 0, 0.0
        while rounds < 2 or (not options.quick and time.monotonic() + round_s < deadline):
            started = time.monotonic()
            play_round(pairs[::-1] if rounds % 2 else pairs, 0.1 if options.quick else 1)
            rounds, round_s = rounds + 1, time.monotonic() - started
            print(f"round {rounds} took {round_s:.0f} s", file=sys.stderr)
    print(table(all_tools[0], all_tools[1:]), method(all_tools, rounds, load_average), sep="\n\n")


if __name__ == "__main__":
    main()
