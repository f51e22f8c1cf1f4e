"""`make test-panel-cuda` runs this, with kernels on simulated GPUs."""

import os
import re

import pytest

from tests.panel.browser.jupyter import LOAD, button
from tests.support.kernel import ROOT
from tests.support.leaks import LEAK, MODEL

expect = pytest.importorskip("playwright.sync_api").expect
PYTHON = os.environ.get("GPUMEM_CUDA_PYTHON")
pytestmark = [pytest.mark.browser, pytest.mark.skipif(not PYTHON, reason="run it with make test-panel-cuda")]

ON_GPUS = """table = torch.empty(2**30, dtype=torch.uint8, device="cuda:0")
model = model.to("cuda:1")
batches = [batch.to("cuda:1") for batch in batches]"""
NET = """import torch
net = torch.nn.Sequential(torch.nn.Linear(2, 512), *[torch.nn.Tanh() for _ in range(5)]).cuda()
sounds = torch.zeros(1024, 256, 2)"""
TRAIN = """for x in torch.utils.data.DataLoader(sounds, batch_size=batch_size):
    net(x.cuda()).mean().backward()"""


def test_each_gpu_has_its_own_meter(page, server):
    settings = {"SIMULATED_GPU_COUNT": "2", "SIMULATED_GPU_MIB": "4096"}
    server.add_kernel("gpus", [ROOT / "tests/simulated-gpu/with-gpu", PYTHON], settings)
    notebook = server.open(page, [LOAD, "%gpumem panel", MODEL, ON_GPUS, LEAK], kernel="gpus")
    notebook.command("gpumem:open")
    notebook.run(0, 1, 2, 3, 4)
    for panel in (notebook.sidebar, notebook.widget):
        expect(panel.get_by_role("meter")).to_have_count(3)
        first, second = (panel.get_by_role("meter", name=f"cuda:{index}") for index in range(2))
        expect(first).to_have_attribute("aria-valuetext", re.compile(r"^1\.00 GiB of 3\.\d+ GiB"))
        expect(second).to_have_attribute("aria-valuetext", re.compile(r"^1\d\d MiB of 3\.\d+ GiB"))
        expect(panel.locator(".gpumem-holders li").first).to_contain_text(re.compile("table.*on cuda:0"))
        expect(panel.locator(".gpumem-message")).to_contain_text(re.compile("scores.*on cuda:1"))
    expect(notebook.cell(4).locator(".gpumem-badge")).to_have_text(re.compile(r"^cuda:1 \+1?\d\d(\.\d)? MiB"))


def test_a_retry_edits_an_earlier_cell_and_leaves_no_word_of_the_old_error(page, server):
    settings = {"SIMULATED_GPU_COUNT": "1", "SIMULATED_GPU_MIB": "1024"}
    server.add_kernel("gpu", [ROOT / "tests/simulated-gpu/with-gpu", PYTHON], settings)
    notebook = server.open(page, [LOAD, NET, "batch_size = 1024", TRAIN], kernel="gpu")
    notebook.run(0, 1, 2)
    notebook.run(3, wait=False)
    cell = notebook.cell(3)
    expect(button(cell, "Retry")).to_be_visible()
    notebook.wait_until_idle()
    button(cell, "Retry").click()
    expect(cell).to_contain_text("fixed[oversized-batch]")
    assert re.fullmatch("batch_size = (256|128|64)", notebook.source(2))
    [first, *_] = notebook.save().cells[3].outputs
    assert first.data["text/plain"].startswith("Try 1")


def test_the_list_of_kernels_has_each_ones_gpu_memory(page, server, tmp_path):
    # Each run of `with-gpu` has a card of its own, unless it is given another's ledger.
    ledger = f"os.environ['SIMULATED_GPU_LEDGER'] = {str(tmp_path / 'ledger')!r}"
    share = f"import os, sys; {ledger}; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    launcher = [ROOT / "tests/simulated-gpu/with-gpu", PYTHON, "-c", share]
    server.add_kernel("gpu", launcher, {"SIMULATED_GPU_COUNT": "1", "SIMULATED_GPU_MIB": "4096"})
    fill = 'import torch\ntable = torch.empty({}, dtype=torch.uint8, device="cuda")'
    hog = server.visit(page, server.write([fill.format(2**31)], "gpu", name="hog"))
    hog.run(0)
    own = hog.open_beside(server.write([LOAD, fill.format(2**20)], "gpu", name="own"))
    own.command("gpumem:open")
    own.run(0, 1)
    button(own.sidebar, "All my kernels").click()
    first, second = (own.sidebar.locator(".gpumem-result p").nth(index) for index in range(2))
    expect(first).to_have_text(re.compile(r"^hog\.ipynb\. .* GPU 2\.\d+ GiB$"))
    expect(second).to_have_text(re.compile(r"^own\.ipynb \(this one\)\. .* GPU \d+ MiB$"))
