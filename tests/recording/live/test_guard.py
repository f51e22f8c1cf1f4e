import os
import subprocess
import sys

import pytest

from tests.support.kernel import HONEST_RSS, MIB, ROOT, Kernel
from tests.support.small_net import CAP, LEAK, ROOM, SETUP, blamed, limited, needed

pytestmark = [pytest.mark.kernel, pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")]


def test_the_guard_stops_the_cell_and_the_kernel_goes_on(notebook):
    limit = limited(notebook, guard=True)
    reply, report = notebook.run(LEAK.format(steps=200)), notebook.report()
    assert reply.error.startswith("MemoryGuardError")
    assert limit - ROOM / 3 < needed(report) < limit
    assert (report["cell"]["status"], report["out_of_memory"]["cause"]) == ("oom", "leak")
    assert blamed(report) == ("missing-no-grad", "kept", 3)
    assert notebook.ok("time.sleep(0.2); print(len(kept) > 50); del kept").stdout == "True\n"


def test_the_guard_interrupts_code_that_swallows_its_error(notebook):
    limited(notebook, guard=True)
    reply = notebook.run("""kept, swallowed = [], 0
for step in range(200):
    try:
        kept.append(torch.ones(2**20)); time.sleep(0.02)
    except Exception:
        swallowed += 1""")
    assert reply.error.startswith("KeyboardInterrupt") and notebook.value("swallowed") <= 1
    assert notebook.report()["cell"]["status"] == "oom"


GREEDY = """
import io
sink, kept, finished, me = io.BytesIO(), [], False, psutil.Process()
def grow():
    global finished
    while (info := me.memory_info()).rss - info.shared < {until}:
        kept.append(torch.ones(2**18)); time.sleep(0.002)
    time.sleep(0.1); finished = True
def save_embeddings():
    grow()
class Greedy(torch.optim.SGD):
    def step(self):
        grow()
    def __getstate__(self):
        return grow()
"""
UNFINISHED = {
    "Greedy(net.parameters(), 0.1).step()": "only some of the weights",
    "torch.save(Greedy(net.parameters(), 0.1), sink)": "`save`, so what it saves may be incomplete",
    "save_embeddings()": "`save_embeddings`",
    "with open('results.txt', 'w'): grow()": "writing results.txt, which may be incomplete",
}


@pytest.mark.parametrize("call", list(UNFINISHED)[:2])
def test_the_guard_waits_for_an_optimizer_step_or_a_save_that_fits(notebook, call):
    notebook.ok(GREEDY.format(until=limited(notebook, guard=True) - 25 * MIB))
    reply = notebook.run(f"{call}\nfor _ in range(300): time.sleep(0.02)")
    assert reply.error.startswith("MemoryGuardError") and notebook.value("finished")
    assert "no room to finish" not in reply.error


@pytest.mark.parametrize("call", UNFINISHED)
def test_no_wait_goes_past_the_limit_and_the_error_says_what_was_cut_short(notebook, call):
    limit = limited(notebook, guard=True)
    notebook.ok(GREEDY.format(until=limit + 100 * MIB))
    reply = notebook.run(call)
    assert reply.error.startswith("MemoryGuardError") and UNFINISHED[call] in reply.error
    assert needed(notebook.report()) < limit + 16 * MIB


@pytest.mark.parametrize("kept_as", ["sys.stderr.fileno()", "os.dup(2); os.dup2(os.pipe()[1], 2)"])
def test_the_servers_log_is_no_save(tmp_path, kept_as):
    """ipykernel moves the inherited descriptor, as the second form does."""
    code = f"""import os, sys
from jupyter_gpumem.probes.open_files import files_being_written
{kept_as}
files_being_written()
with open("results.txt", "w"):
    print([os.path.basename(path) for path, _ in files_being_written()])"""
    with open(tmp_path / "server.log", "w") as log:
        command, env = [sys.executable, "-c", code], {**os.environ, "PYTHONPATH": str(ROOT)}
        assert subprocess.check_output(command, stderr=log, cwd=tmp_path, env=env, text=True) == "['results.txt']\n"


def test_the_guard_goes_by_an_address_space_limit_too():
    with Kernel(HONEST_RSS) as kernel:
        kernel.install("patient_sleep")
        kernel.ok(f"{SETUP}\n{CAP}\n%config GpuMem.guard = True")
        assert kernel.run(LEAK.format(steps=200)).error.startswith("MemoryGuardError")


def test_the_guard_works_under_capture_and_the_warning_stays_out_of_it(notebook):
    limited(notebook, guard=True)
    reply = notebook.run("%%capture captured\n" + LEAK.format(steps=200))
    assert notebook.report()["cell"]["status"] == "oom" and 50 < notebook.value("len(kept)") < 100
    assert "is filling up" in reply.shown and notebook.value("len(captured.outputs)") == 0


def test_the_guard_lets_a_file_larger_than_the_limit_be_mapped_and_read(notebook):
    limited(notebook, guard=True)
    reply = notebook.ok("""
        import numpy, tempfile
        data = numpy.memmap(tempfile.TemporaryFile(), "u1", "w+", shape=(600 * 2**20,))
        for start in range(0, len(data), 2**24):
            data[start : start + 2**24 : 4096].sum(); time.sleep(0.02)
    """)
    assert reply.displays == [] and notebook.report()["memory"]["ram"]["droppable"] > ROOM


def test_the_guard_counts_a_child_process(notebook):
    limited(notebook, guard=True)
    notebook.ok("import subprocess, sys")
    try:
        reply = notebook.run(f"""code = "data = b'x' * {ROOM}; input()"
child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE)
for _ in range(3000): time.sleep(0.02)""")
        assert reply.error.startswith("MemoryGuardError")
        assert notebook.report()["memory"]["ram"]["children"] > ROOM / 2
    finally:
        notebook.ok("child.kill(); child.wait()")


def test_the_guard_lets_a_file_be_finished_that_fits_whatever_writes_it(notebook):
    limit = limited(notebook, guard=True)
    reply = notebook.run(f"""kept, me = [], psutil.Process()
with open("results.txt", "w") as file:
    while (info := me.memory_info()).rss - info.shared < {limit} - 25 * 2**20:
        kept.append(torch.ones(2**18)); time.sleep(0.002)
    time.sleep(0.1); file.write("whole")
for _ in range(3000): time.sleep(0.02)""")
    assert reply.error.startswith("MemoryGuardError") and (notebook.folder / "results.txt").read_text() == "whole"
