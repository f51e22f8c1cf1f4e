"""The command itself, with real kernels."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from jupyter_gpumem import Report
from tests.cli.forms import CLEAN, edited, percent, version_3
from tests.support.kernel import HONEST_RSS, MIB, QUIET, wait_until

pytestmark = pytest.mark.kernel

COMMAND = [sys.executable, "-m", "jupyter_gpumem", "run"]


@dataclass
class Done:
    status: int
    out: str
    err: str
    reports: list

    @property
    def findings(self):
        return [
            (report.cell.execution_count, it.rule, it.holder, it.location, it.fixes[0].edits, round(it.bytes / MIB))
            for report in self.reports
            for it in report.findings
        ]


def environment(**more):
    return {**os.environ, **QUIET, **HONEST_RSS, "PYTHONPATH": str(Path(__file__).parents[2]), **more}


def run(path, content, *options, **env):
    data, saved = content if isinstance(content, bytes) else content.encode(), path.parent / "reports.json"
    path.write_bytes(data)
    done = subprocess.run(
        [*COMMAND, path, "--json", saved, *options], capture_output=True, text=True, env=environment(**env), timeout=300
    )
    assert path.read_bytes() == data
    reports = list(map(Report.from_dict, json.loads(saved.read_text()))) if saved.exists() else []
    return Done(done.returncode, done.stdout, done.stderr, reports)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return run(folder / "clean.ipynb", CLEAN, "--html", folder / "page.html"), (folder / "page.html").read_text("utf-8")


def test_a_leak_fails_the_run_and_is_shown_once(clean):
    done, page = clean
    assert done.status == 1
    assert [it.cell.execution_count for it in done.reports] == [1, 2, 3]
    count, rule, holder, location, _, mebibytes = done.findings[0]
    assert (count, rule, holder, location.line, mebibytes) == (2, "missing-no-grad", "scores", 3, 64)
    assert done.out.count("warning[missing-no-grad]") == 1 and done.out.endswith("clean.ipynb: 1 warning.\n")
    assert [line[:5] for line in done.err.splitlines()] == ["[1/3]", "[2/3]", "[3/3]"]
    assert "missing-no-grad" in page


@pytest.mark.parametrize(
    ("name", "content", "remark"),
    [
        ("Résumé du café (2).ipynb", edited("conda-env-gone", "\r\n").encode("utf-8-sig"), "'conda-env-gone' is not"),
        ("loaded.ipynb", edited(last_line="%load_ext jupyter_gpumem"), ""),
        ("old.ipynb", version_3(), ""),
        ("script.py", percent(), ""),
    ],
    ids=["BOM, CRLF, accents and an absent kernel", "already loaded", "nbformat 3", "percent"],
)
def test_each_form_gives_the_same_findings(clean, tmp_path, name, content, remark):
    done = run(tmp_path / name, content)
    assert (done.status, done.findings) == (1, clean[0].findings)
    assert remark in done.err


def test_a_healthy_notebook_passes_unless_its_peak_is_too_high(tmp_path):
    (tmp_path / "data.txt").write_text("beside the notebook")
    script = percent(
        "%reload_ext jupyter_gpumem\nassert open('data.txt').read()",
        "pass",
        "import time\ndata = b'x' * 300 * 2**20\ntime.sleep(0.1)\ndel data",
    )
    script += '# %% tags=["skip-execution"]\nexit()\n# %% tags=["raises-exception"]\n1 / 0\n'
    done = run(tmp_path / "fine.py", script, "--max-peak", "2GiB")
    assert done.status == 0 and "no warning. Peak: RAM" in done.out
    assert [(it.cell.execution_count, it.cell.status) for it in done.reports] == list(
        enumerate(["ok"] * 3 + ["error"], 1)
    )
    done = run(tmp_path / "fine.py", script, "--max-peak", "300MiB")
    assert done.status == 1 and "in cell [3], over --max-peak 300 MiB" in done.out


@pytest.mark.parametrize(
    ("cell", "status", "exit_status", "told"),
    [
        ("dict()['key']", "error", 2, "stopped at cell [2]: KeyError: 'key'"),
        ("raise MemoryError", "oom", 1, "cell [2] ran out of memory"),
        ("os._exit(3)", "killed", 2, "stopped at cell [2]: the kernel exited with status 3"),
    ],
)
def test_a_failed_cell_ends_the_run(tmp_path, cell, status, exit_status, told):
    done = run(tmp_path / "fails.py", percent("import os", cell, "open('reached', 'w')"))
    assert (done.status, [it.cell.status for it in done.reports]) == (exit_status, ["ok", status])
    assert told in done.out + done.err
    assert "lack of RAM" not in done.out
    assert not (tmp_path / "reached").exists()


def test_a_kernel_that_is_killed_at_its_limit_is_explained(tmp_path):
    grow = """\
chunks = []
while psutil.Process().memory_info().rss < 400 * 2**20:
    chunks.append(os.urandom(2**22))
    time.sleep(0.01)
journal = next(pathlib.Path(os.environ["JUPYTER_GPUMEM_DIR"]).iterdir())
while not ((crash := records.parse(journal.read_bytes()).crash) and crash.was_at_limit and crash.report.holders):
    time.sleep(0.01)
os.kill(os.getpid(), 9)"""
    imports = "import os, pathlib, psutil, time\nfrom jupyter_gpumem.recording.journal import records"
    done = run(tmp_path / "grows.py", percent(imports, grow), MEM_LIMIT=str(400 * MIB))
    assert (done.status, done.reports[-1].cell.status) == (1, "killed")
    assert "The kernel died while cell [2] was running, most likely for lack of RAM" in done.out
    assert "`chunks` had grown" in done.out


def test_a_kernel_that_cannot_be_used_gets_one_line(tmp_path):
    spec = tmp_path / "kernels" / "broken"
    spec.mkdir(parents=True)
    argv = [sys.executable, "-c", "raise SystemExit('No module named ipykernel')"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Broken", "language": "python"}))
    for name, cause in (("broken", "did not start: No module named ipykernel"), ("absent", "no kernel 'absent'")):
        done = run(tmp_path / "any.py", "pass", "--kernel", name, JUPYTER_PATH=str(tmp_path))
        assert (done.status, done.err.count("\n"), done.reports) == (2, 1, [])
        assert cause in done.err


TAKES_A_PORT = """import json, os, runpy, socket, sys
ports = json.load(open(sys.argv[2]))
if not os.path.exists("taken"):
    open("taken", "w").close()
    other_program = socket.create_server((ports["ip"], ports["shell_port"]))
runpy.run_module("ipykernel_launcher", run_name="__main__")"""


def test_a_kernel_whose_port_was_taken_starts_again(tmp_path):
    spec = tmp_path / "kernels" / "unlucky"
    spec.mkdir(parents=True)
    argv = [sys.executable, "-c", TAKES_A_PORT, "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Unlucky", "language": "python"}))
    done = run(tmp_path / "any.py", "pass", "--kernel", "unlucky", JUPYTER_PATH=str(tmp_path))
    assert (done.status, len(done.reports), (tmp_path / "taken").exists()) == (0, 1, True), done.err


def test_a_cancelled_run_ends_its_kernel_and_keeps_the_reports_so_far(tmp_path):
    (tmp_path / "long.py").write_text(percent("import time", "open('began', 'w').close()\ntime.sleep(600)"))
    arguments = [*COMMAND, "long.py", "--json", "reports.json"]
    with subprocess.Popen(arguments, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True) as command:
        wait_until((tmp_path / "began").exists)
        (kernel,) = psutil.Process(command.pid).children()
        command.terminate()
        errors = command.communicate(timeout=120)[1]
    assert command.returncode == 2 and errors.splitlines()[2:] == ["jupyter gpumem: long.py was interrupted."]
    assert not kernel.is_running()
    assert len(json.loads((tmp_path / "reports.json").read_text())) == 1


AS_PYTHON_RUNS_IT = """# %%
import argparse, pathlib, sys
from rich import pretty
pretty.install()
parser = argparse.ArgumentParser(); parser.add_argument("--steps", default=3)
assert parser.parse_args().steps == 3 and pathlib.Path(__file__).samefile(sys.argv[0])
# %%
sys.exit({code})
# %%
1 / 0
"""


@pytest.mark.parametrize(("code", "status"), [("", 0), ("0", 0), ("3", 2), ("'no data'", 2)])
def test_a_script_runs_as_under_python_and_may_exit(tmp_path, code, status):
    done = run(tmp_path / "it's.py", AS_PYTHON_RUNS_IT.format(code=code))
    assert (done.status, len(done.reports)) == (status, 2), done.err
    assert done.reports[1].cell.status == ("error" if status else "ok")


FILL = """# %%
import multiprocessing, time
def fill(seconds=0):
    data = b"x" * 2**28
    time.sleep(seconds)
# %%
"""
IN_A_CHILD = "child = multiprocessing.get_context('fork').Process(target=fill, args=[{}]); child.start(); child.join()"
UNSEEN = {
    "a child": (IN_A_CHILD.format(1), 1, "RAM with child processes peaked at"),
    "a brief child": (IN_A_CHILD.format(0), 1, "RAM with child processes peaked at"),
    "unloaded": ("%unload_ext jupyter_gpumem\nfill()\n# %%\npass", 2, "checked: cell [2] was not recorded."),
    "reloaded after": ("fill()\n%reload_ext jupyter_gpumem", 2, "cell [2] loads the extension again"),
    "reloaded first": ("%reload_ext jupyter_gpumem\nx = 1", 0, "no warning"),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_max_peak_passes_nothing_that_it_did_not_see(tmp_path, name):
    cell, status, words = UNSEEN[name]
    done = run(tmp_path / "work.py", FILL + cell, "--max-peak", "200MiB")
    assert done.status == status and words in done.out + done.err


def test_a_file_that_the_notebook_itself_writes_is_not_replaced(tmp_path):
    done = run(tmp_path / "work.py", "open('page.html', 'w').write('mine')", "--html", tmp_path / "page.html")
    assert (done.status, (tmp_path / "page.html").read_text()) == (2, "mine") and "--force" in done.err


# Each save goes on only once the command has said that it waits, which is when a kernel used to be killed.
UNFINISHED = """import atexit, concurrent.futures, multiprocessing, os, subprocess, sys, threading, time
def save(name):
    with open(name, "w") as file:
        while not os.path.exists("go"):
            time.sleep(0.01)
        file.write("whole")
multiprocessing.get_context("fork").Process(target=save, args=["child"]).start()
threading.Thread(target=save, args=["thread"]).start()
threading.Thread(target=time.sleep, args=[600], daemon=True).start()
pool = concurrent.futures.ThreadPoolExecutor(1)
pool.submit(save, "running"); pool.submit(save, "queued")
atexit.register(save, "handler")
left_open = open("unflushed", "w"); left_open.write("whole")
subprocess.Popen(["sh", "-c", "while [ ! -e ended ]; do sleep 0.05; done; printf whole > program"])
"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("1 / 0", 2)])
def test_what_python_would_wait_for_is_finished(tmp_path, ending, status):
    (tmp_path / "work.py").write_text(UNFINISHED + ending)
    arguments = [*COMMAND, "work.py"]
    with subprocess.Popen(arguments, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True) as command:
        has_waited = any("Waiting, as Python does" in line for line in command.stderr)
        (tmp_path / "go").touch()
        command.communicate(timeout=120)
    (tmp_path / "ended").touch()
    assert (has_waited, command.returncode) == (True, status)
    for name in ("child", "thread", "running", "queued", "handler", "unflushed"):
        assert (tmp_path / name).read_text() == "whole", name
    wait_until((tmp_path / "program").exists)


def test_max_wait_ends_a_thread_that_never_ends(tmp_path):
    script = "import threading\nthreading.Thread(target=threading.Event().wait).start()"
    done = run(tmp_path / "work.py", script, "--max-wait", "0.5")
    assert done.status == 0 and "still at work after --max-wait 0.5" in done.err
