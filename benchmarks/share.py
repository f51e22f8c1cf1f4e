"""The CPU time that the extension takes, as a share of the cell's own: python -m benchmarks.share

Two kernels run the same loop at speeds that differ by more than this cost. So each cell is held against itself: all
that its process spent outside the cell's code, less what a bare kernel spends there. Scans have their own thread.
That leaves out indirect costs, such as a colder cache after each sample.
"""

from statistics import median

from benchmarks.peers import LOOPS, SETUP, STEPS
from tests.support.kernel import Kernel

ROUNDS = 5
CLOCKS = "from time import process_time, thread_time"


def split_seconds(kernel, code, magic):
    """The median CPU time of the cell's own code, and of everything else."""
    own, rest = [], []
    for _ in range(ROUNDS + 1):
        before = kernel.value("process_time()")
        kernel.ok(f"{magic}started = thread_time()\n{code}\nseconds = thread_time() - started")
        after, seconds = kernel.value("[process_time(), seconds]")
        own.append(seconds)
        rest.append(after - before - seconds)
    return median(own[1:]), median(rest[1:])


def main():
    print("| Cell | Its own time | Loaded | With `%%gpumem` |\n|---|---|---|---|")
    with Kernel(extension=False) as bare, Kernel() as loaded:
        for kernel in (bare, loaded):
            kernel.ok(f"import torch, transformers\nbert = transformers.BertModel(transformers.BertConfig()){SETUP}")
            kernel.ok(CLOCKS)
        for name, loop in LOOPS.items():
            code = loop.format(steps=2 * STEPS[name])
            seconds, usual = split_seconds(bare, code, "")
            splits = [split_seconds(loaded, code, magic) for magic in ("", "%%gpumem\n")]
            shares = " | ".join(f"{(rest - usual) / own:+.1%}" for own, rest in splits)
            print(f"| {name} | {seconds:.1f} s | {shares} |", flush=True)


if __name__ == "__main__":
    main()
