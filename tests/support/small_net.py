"""A small model, and a limit on RAM that a leak soon reaches."""

from tests.support.kernel import MIB

ROOM = 400 * MIB
SETUP = """
import psutil, resource, time, torch
net = torch.nn.Sequential(torch.nn.Linear(8, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1))
optimizer = torch.optim.SGD(net.parameters(), 0.01)
net(torch.randn(512, 8)).mean().backward()
"""
LEAK = """kept = []
for step in range({steps}):
    kept.append(net(torch.randn(512, 8)).mean())
    time.sleep(0.02)"""  # 4 MiB a step
CAP = f"resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + {ROOM}, resource.RLIM_INFINITY))"


def needed(report):
    """The RAM that the system cannot take back."""
    ram = report["memory"]["ram"]
    return ram["rss"] - ram["droppable"]


def limited(notebook, guard=False):
    notebook.ok(SETUP)
    limit = needed(notebook.report()) + ROOM
    notebook.ok(f"%config GpuMem.ram_limit = {limit}\n%config GpuMem.guard = {guard}")
    return limit


def blamed(report):
    first = report["findings"][0]
    return first["rule"], first["holder"], first["location"]["line"]
