"""Are scans bounded, and is the extension light? Run from the project's folder: python -m benchmarks.bounds

Times are the kernel's CPU time. It exits with 1 if a bound is missed.
"""

import compileall
import shutil
import sys
import tempfile
import time
from statistics import median

from tests.support.kernel import MIB, Kernel

MOST_REPORT_S, MOST_TIME_RATIO, MOST_HISTORY_MIB, MOST_LOAD_MS, MOST_IDLE_MS = 3.0, 15, 15, 150, 5

SETUP = """
import torch
net = torch.nn.Sequential(torch.nn.Linear(8, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1))
w = torch.ones(1, requires_grad=True)
"""
LEAK = "kept = [net(torch.ones(512, 8)).mean() for _ in range(20)]"
NEIGHBOURS = {
    "dicts": (5_000_000, "big = [{{'id': i, 'text': 'x'}} for i in range({n})]"),
    "tensors": (300_000, "big = [torch.ones(4) for _ in range({n})]"),
    "graph nodes": (500_000, "big = w\nfor _ in range({n}): big = big + 1"),
    "levels of nested lists": (200_000, "big = []\nfor _ in range({n}): big = [big]"),
    "tensors on one graph": (
        50_000,
        "root = w\nfor _ in range(1000): root = root + 1\nbig = [root * 2 for _ in range({n})]",
    ),
}


def cpu_seconds(kernel, code, times=1):
    clock = "__import__('time').process_time()"
    start = kernel.value(clock)
    for _ in range(times):
        kernel.ok(code)
    return kernel.value(clock) - start


def report_beside(neighbour):
    with Kernel() as kernel:
        for cell in (SETUP, neighbour, LEAK):
            kernel.ok(cell)
        seconds, report = cpu_seconds(kernel, "%gpumem"), kernel.report()
    found = any((it["rule"], it["holder"]) == ("missing-no-grad", "kept") for it in report["findings"])
    return seconds, found, report["truncated"]


def scans():
    print("| A report beside | Seconds | At a tenth of the size | Finds the leak | Truncated |\n|---|---|---|---|---|")
    for name, (count, code) in NEIGHBOURS.items():
        small = report_beside(code.format(n=count // 10))[0]
        seconds, found, truncated = report_beside(code.format(n=count))
        words = ["yes" if it else "no" for it in (found, truncated)]
        print(f"| {count:,} {name} | {seconds:.2f} | {small:.2f} | {' | '.join(words)} |", flush=True)
        yield seconds < MOST_REPORT_S and seconds <= MOST_TIME_RATIO * small and found


def growth_over_cells(extension):
    rss = "__import__('psutil').Process().memory_info().rss"
    with Kernel(extension=extension) as kernel:
        kernel.ok(SETUP + "data = [torch.ones(2**18) for _ in range(9)]\nfirst, second, third = data[:3]")
        before = kernel.value(rss)
        for number in range(5000):
            kernel.ok(f"x = net(torch.ones(1, 8)) * {number}" if number % 5 == 0 else f"x = {number}")
        return kernel.value(rss) - before


def time_to_load(compiled):
    """In ms, from a copy of the package. pip compiles the files of one that it installs."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree("jupyter_gpumem", f"{folder}/jupyter_gpumem", ignore=lambda *_: ["__pycache__"])
        if compiled:
            compileall.compile_dir(copy, quiet=1)
        times = []
        for _ in range(7):
            with Kernel({"PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": folder}, extension=False, cwd=folder) as kernel:
                times.append(cpu_seconds(kernel, "%load_ext jupyter_gpumem") * 1e3)
    return median(times)


def footprint():
    history_mib = (growth_over_cells(True) - growth_over_cells(False)) / MIB
    load_ms, uncompiled_ms = time_to_load(compiled=True), time_to_load(compiled=False)
    idle = []
    for extension in (True, False):
        with Kernel(extension=extension) as kernel:
            start = kernel.value("__import__('time').process_time()")
            time.sleep(5)
            idle.append((kernel.value("__import__('time').process_time()") - start) * 1e3)
    idle_ms = idle[0] - idle[1]
    print(f"\n5,000 cells, a fifth of them scanned: {history_mib:.1f} MiB more than in a bare kernel")
    print(f"%load_ext: {load_ms:.0f} ms, and {uncompiled_ms:.0f} ms with no compiled files (medians of 7)")
    print(f"Idle for 5 s: {idle_ms:+.1f} ms against a bare kernel")
    yield history_mib < MOST_HISTORY_MIB and load_ms < MOST_LOAD_MS and idle_ms < MOST_IDLE_MS


if __name__ == "__main__":
    parts = {"scans": scans, "footprint": footprint}
    held = [it for name in sys.argv[1:] or parts for it in parts[name]()]
    sys.exit(not all(held))
