import os
import subprocess
import sys

import pytest

from tests.support.kernel import ROOT, Kernel

pytestmark = pytest.mark.kernel
LOADED = "sorted({'autoreload', 'gpumem'} & set(get_ipython().magics_manager.magics['line']))"


def command(word, folder):
    environment = {**os.environ, "IPYTHONDIR": str(folder), "PYTHONPATH": str(ROOT)}
    arguments = [sys.executable, "-m", "jupyter_gpumem", word]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=120)


def test_enable_and_disable_keep_what_the_user_has(tmp_path):
    config = tmp_path / "profile_default" / "ipython_config.py"
    config.parent.mkdir()
    config.write_text(own := "c.InteractiveShellApp.extensions = ['autoreload']\nc.GpuMem.always_report = True")
    assert [command("enable", tmp_path).returncode for _ in range(2)] == [0, 0]
    with Kernel({"IPYTHONDIR": str(tmp_path)}, extension=False) as kernel:
        assert kernel.value(LOADED) == ["autoreload", "gpumem"]
        reply = kernel.ok("%who_ls")
        assert reply.result == "[]" and reply.shown.startswith("Cell [2]: RAM")
    assert "no longer" in command("disable", tmp_path).stdout
    assert "Nothing has changed" in command("disable", tmp_path).stdout
    with Kernel({"IPYTHONDIR": str(tmp_path)}, extension=False) as kernel:
        assert kernel.value(LOADED) == ["autoreload"]
    assert config.read_text() == own


def test_a_file_of_the_users_with_the_same_name_stays(tmp_path):
    command("enable", tmp_path)
    [file] = tmp_path.glob("profile_default/startup/*.py")
    file.write_text("mine = 1")
    for word in ("enable", "disable"):
        done = command(word, tmp_path)
        assert (done.returncode, done.stderr.count("\n"), file.read_text()) == (2, 1, "mine = 1")
