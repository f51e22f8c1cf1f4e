import subprocess
import sys

import pytest

from tests.support.kernel import ROOT
from tests.support.models import SETUP
from tests.support.notebook import Notebook

pytestmark = pytest.mark.kernel


def test_a_built_wheel_diagnoses_a_notebook_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True)
    with Notebook(tmp_path, {"PYTHONPATH": str(site)}) as notebook:
        assert notebook.value("__import__('jupyter_gpumem').__file__").startswith(str(site))
        assert notebook.play(SETUP, "outs = [net(x) for x, _ in batches]").first["holder"] == "outs"
