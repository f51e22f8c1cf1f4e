"""The time and the memory of `%gpumem unused` beside 200 variables that hold 4 GiB. It needs Linux."""

import sys
import time
from pathlib import Path

from tests.support.kernel import MIB, Kernel

MOST_SECONDS, MOST_BYTES = 3, 50 * MIB
SETUP = "import numpy as np, pandas as pd, torch\nLENGTH = 2**32 // 200 // 8"
# All of one kind differ only in their last value, so that each search for a copy reads to the end.
KINDS = (
    "{0} = np.ones(LENGTH); {0}[-1] = {1}",
    "{0} = torch.ones(2 * LENGTH); {0}[-1] = {1}",
    "{0} = pd.DataFrame(np.ones((LENGTH // 4, 4))); {0}.iloc[-1, -1] = {1}",
    "{0} = [np.ones(LENGTH // 64) for _ in range(64)]; {0}[-1][-1] = {1}",
)


def status_bytes(pid, key):
    line = next(it for it in Path(f"/proc/{pid}/status").read_text().splitlines() if it.startswith(key))
    return int(line.split()[1]) * 1024


def main():
    with Kernel() as kernel:
        kernel.ok(SETUP)
        for start in range(0, 200, 10):
            kernel.ok("\n".join(KINDS[at % 4].format(f"data_{at}", at) for at in range(start, start + 10)))
        for _ in range(5):
            kernel.ok("x = 1")
        Path(f"/proc/{kernel.pid}/clear_refs").write_text("5")
        before, started = status_bytes(kernel.pid, "VmRSS"), time.perf_counter()
        kernel.ok("%gpumem unused")
        seconds, own = time.perf_counter() - started, status_bytes(kernel.pid, "VmHWM") - before
        found = [it["bytes"] for it in kernel.report()["findings"] if it["rule"] == "unused-variable"]
    print(f"{len(found)} groups with {sum(found) / 2**30:.2f} GiB, in {seconds:.2f} s and {own / MIB:.1f} MiB")
    return int(len(found) != 200 or seconds > MOST_SECONDS or own > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
