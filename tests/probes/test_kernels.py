import re
import subprocess
import sys
from pathlib import Path

import pytest

from jupyter_gpumem.probes.kernels import _session_name, _telling_end
from tests.support.kernel import ROOT, Kernel

pytestmark = pytest.mark.kernel
FORK = """import multiprocessing, time
worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60], daemon=True)
worker.start()"""


def rows(text, *pids):
    return [row for line in text.splitlines() if len(row := re.split(r"\s{2,}", line)) > 2 and row[1] in map(str, pids)]


def test_a_kernel_that_never_loaded_the_extension_is_listed_once_by_its_notebook(notebook):
    with Kernel({"JPY_SESSION_NAME": "/home/someone/train.ipynb"}, extension=False) as other:
        other.ok(f"data = b'x' * 2**30\n{FORK}")
        pids = notebook.pid, other.pid, other.value("worker.pid")
        command = [sys.executable, "-m", "jupyter_gpumem", "kernels"]
        shown = notebook.ok("%gpumem kernels").shown
        printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
        assert other.manager.is_alive()
    for text in (shown, printed):
        listed, own = sorted(rows(text, *pids), key=lambda row: row[1] != str(other.pid))
        assert listed[:2] == ["train.ipynb", str(other.pid)] and re.fullmatch(r"1\.\d+ GiB", listed[2])
        assert own[0].endswith("(this one)") == (text is shown) and "someone" not in text


def test_a_kernel_below_a_launcher_knows_itself(tmp_path):
    launcher = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    kernel = "import os, jupyter_gpumem.probes.kernels as k; print(os.getpid() in [it.pid for it in k.kernels(None)])"
    words = [sys.executable, "-c", kernel, "ipykernel_launcher", "-f", str(tmp_path / "kernel-1.json")]
    done = subprocess.run([sys.executable, "-c", launcher, *words], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def test_a_notebook_on_colab_is_known_by_its_name_and_not_by_its_id():
    assert _session_name({"path": "fileId=1aB", "name": "My%20run.ipynb"}) == "My run.ipynb"
    assert _session_name({"path": "work/50%25.ipynb", "name": ""}) == "work/50%25.ipynb"


def test_notebooks_of_one_name_get_the_folders_that_tell_them_apart():
    folders = [Path.home(), Path("/work/cats/runs"), Path("/work/dogs/runs"), Path("/work/other")]
    paths = [*(folder / "a.ipynb" for folder in folders), Path("/work/b.ipynb"), Path("/work/b.ipynb")]
    names = ["~/a.ipynb", "cats/runs/a.ipynb", "dogs/runs/a.ipynb", "other/a.ipynb", "b.ipynb", "b.ipynb"]
    assert [_telling_end(path, paths) for path in paths] == names


@pytest.mark.cuda
def test_the_notebook_that_has_the_card_is_named(notebook):
    with Kernel({"JPY_SESSION_NAME": "hog.ipynb"}, extension=False) as other:
        notebook.ok("import torch\ntorch.ones(1, device='cuda');")
        other.ok(
            "import torch\nx = torch.empty(torch.cuda.mem_get_info()[0] - 2**29, dtype=torch.uint8, device='cuda')"
        )
        failure = notebook.run("torch.empty(2**30, dtype=torch.uint8, device='cuda')").shown
        listed = rows(notebook.ok("%gpumem kernels").shown, notebook.pid, other.pid)
    assert f"the notebook hog.ipynb (process {other.pid}, " in failure
    assert listed[0][0] == "hog.ipynb" and listed[0][3].endswith("GiB")
