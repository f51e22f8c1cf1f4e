"""Runs many cells beside two training threads, with interrupts at random: python -m benchmarks.soak [CELLS] [SEED]

It exits with 1 if the kernel dies or hangs, if a fault of ours shows, or if a deleted array stays alive.
"""

import queue
import random
import sys
import time
from collections import Counter
from contextlib import suppress

from tests.support.kernel import Kernel

LONGEST_CELL_S = 120
INTERRUPTED_SHARE = 0.25
CHECK_EVERY = 50

SETUP = """
import gc, itertools, threading, time, weakref, numpy as np, torch
from torch import nn
def network(): return nn.Sequential(*[it for _ in range(12) for it in (nn.Linear(64, 64), nn.Tanh())])
models, losses, steps, references, net = [network(), network()], [None, None], [0, 0], [], network()
def train(at, set_to_none):
    optimizer = torch.optim.SGD(models[at].parameters(), 1e-3)
    while True:
        losses[at] = models[at](torch.randn(1024, 64)).pow(2).mean()
        optimizer.zero_grad(set_to_none=set_to_none); losses[at].backward(); optimizer.step()
        steps[at] += 1
def noted(array):
    references.append(weakref.ref(array))
    return array
def grow():
    chunks = []
    for _ in range(6):
        chunks.append(noted(np.ones(2**20))); time.sleep(0.01)
records = [{"v": np.zeros(2)} for _ in range(2000)]
for at in (0, 1): threading.Thread(target=train, args=(at, bool(at)), daemon=True).start()
"""
CELLS = (
    "x = len(losses) + len(models)",
    "data = noted(np.ones(2**22))",
    "data = None",
    "grow()",
    "outs = [noted(net(torch.ones(1024, 64))) for _ in range(12)]",
    "outs = None",
    "%%gpumem\nx = losses[0]",
    "%gpumem top",
)
# An error of the user's own takes the place of the last interrupt's traceback, which holds their frames.
RELEASE = ("data = outs = None\n1 / 0", "gc.collect()")
OUR_FAULTS = ("Error in callback", "failed, so its results are unknown")


def run(kernel, code, interrupt_after_s=None):
    """All that the cell showed, and the name of its error."""
    request, started, shown, error = kernel.client.execute(code, stop_on_error=False), time.monotonic(), "", None
    has_begun = False
    while True:
        seconds = time.monotonic() - started
        if not kernel.manager.is_alive():
            sys.exit(f"The kernel died in {code!r}.")
        if seconds > LONGEST_CELL_S:
            sys.exit(f"The kernel hangs in {code!r}.")
        if has_begun and interrupt_after_s is not None and seconds >= interrupt_after_s:
            kernel.manager.interrupt_kernel()
            interrupt_after_s = None
        try:
            message = kernel.client.get_iopub_msg(timeout=0.002)
        except queue.Empty:
            continue
        content = message["content"]
        if message["parent_header"].get("msg_id") == request:
            has_begun |= message["msg_type"] == "execute_input"
            shown += content.get("text", "") + content.get("data", {}).get("text/plain", "")
            error = content.get("ename", error)
            if content.get("execution_state") == "idle":
                return shown, error


def discard_replies(kernel):
    """An interrupt while ipykernel sends a reply tears it, also in a bare kernel, and its signature is then wrong."""
    while kernel.client.shell_channel.msg_ready():
        with suppress(ValueError):
            kernel.client.get_shell_msg()


def main(cells=2000, seed=0):
    generator, errors, started = random.Random(seed), Counter(), time.monotonic()
    with Kernel() as kernel:
        kernel.ok(SETUP)
        for number in range(1, cells + 1):
            code, delay_s = generator.choice(CELLS), generator.uniform(0.005, 0.15)
            shown, error = run(kernel, code, delay_s if generator.random() < INTERRUPTED_SHARE else None)
            errors[error] += 1
            if any(it in shown for it in OUR_FAULTS) or error not in (None, "KeyboardInterrupt"):
                sys.exit(f"Cell {number}, {code!r}: {error}\n{shown}")
            if number % CHECK_EVERY == 0:
                for code in RELEASE:
                    run(kernel, code)
                discard_replies(kernel)
                if alive := kernel.value("sum(it() is not None for it in references)"):
                    sys.exit(f"After cell {number}, {alive} deleted arrays are still alive.")
        steps, watched = kernel.value("[sum(steps), len(references)]")
    print(
        f"{cells:,} cells in {time.monotonic() - started:.0f} s, {errors['KeyboardInterrupt']} of them interrupted,"
        f" beside {steps:,} training steps. No crash, no hang, and all {watched:,} watched arrays were freed."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
