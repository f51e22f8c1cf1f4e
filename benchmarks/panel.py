"""What the panel costs a kernel, in CPU time. Run from the checkout with `python -m benchmarks.panel`."""

from statistics import median

from tests.support.kernel import Kernel

CELLS, ROUNDS, SECONDS = 200, 5, 10
CPU = "__import__('time').process_time()"
SIDEBAR = "get_ipython().meta.update(gpumem_sidebars=dict(page={})) or get_ipython().meta.gpumem_greet()"


def cpu_ms(kernel, cells):
    before = kernel.value(CPU)
    for cell in cells:
        kernel.ok(cell)
    return (kernel.value(CPU) - before) * 1000


def main():
    with Kernel() as none, Kernel() as closed, Kernel() as opened, Kernel() as widget:
        closed.value(SIDEBAR.format(False))
        opened.value(SIDEBAR.format(True))
        widget.ok("%gpumem panel")
        kernels = {"no panel": none, "sidebar closed": closed, "sidebar open": opened, "widget": widget}
        # Rounds take turns, so that a change in the machine's load hits every kernel alike.
        rounds = [[cpu_ms(one, ["x = 1"] * CELLS) / CELLS for one in kernels.values()] for _ in range(ROUNDS)]
        for (name, kernel), per_cell in zip(kernels.items(), zip(*rounds, strict=True), strict=True):
            busy = cpu_ms(kernel, [f"import time; time.sleep({SECONDS})"]) / SECONDS
            print(f"{name:15} {median(per_cell):5.2f} ms a trivial cell  {busy:5.1f} ms a second while a cell runs")


if __name__ == "__main__":
    main()
