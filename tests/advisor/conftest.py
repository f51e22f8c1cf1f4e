"""Here a test that takes a notebook runs twice: on its recorded snapshots, and in a live kernel."""

import re

import pytest

from tests.support.kernel import GIB
from tests.support.recordings import Recording, Replay, Shelf

WHOLE_DEVICE = """
import torch
torch.cuda.set_per_process_memory_fraction(1.0)
torch._C._cuda_clearCublasWorkspaces()
torch.cuda.empty_cache()
"""
SMALL_DEVICE = f"""
import math, tempfile, time, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
torch.cuda.set_per_process_memory_fraction({GIB} / torch.cuda.get_device_properties(0).total_memory)
"""
CRAMPED = f"""{SMALL_DEVICE}
net = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU()) for _ in range(8)]).cuda()
optimizer = torch.optim.SGD(net.parameters(), 0.01)
def batch(rows): return torch.randn(rows, 512, device="cuda")
torch.cuda.empty_cache()
"""


def both_ways(*live_marks):
    return pytest.fixture(params=["recorded", pytest.param("live", marks=[pytest.mark.kernel, *live_marks])])


@pytest.fixture(scope="module")
def shelf(request):
    return Shelf(request.path)


def opened(request, imports=None):
    shelf, name = request.getfixturevalue("shelf"), re.sub(r"\[(recorded|live)-?", "[", request.node.name)
    if request.param == "recorded":
        notebook = Replay(shelf.recordings.get(name))
    else:
        notebook = live = request.getfixturevalue("shared_notebook")
        if imports:  # so that they are part of no cell's figures
            live.run(f"import {imports}", silent=True)
        if request.config.option.record:
            notebook = Recording(live)
            request.addfinalizer(lambda: shelf.save(name, notebook.steps, live.folder.parent))
    notebook.restart()
    return notebook


@both_ways()
def notebook(request):
    return opened(request)


@both_ways(pytest.mark.tensorflow)
def keras_notebook(request):
    return opened(request, "keras, tensorflow")


@both_ways(pytest.mark.cuda)
def cuda_notebook(request):
    notebook = opened(request)
    notebook.ok(WHOLE_DEVICE)
    return notebook


@pytest.fixture
def small_device(cuda_notebook):
    """With torch's usual imports, on a device of 1 GiB."""
    cuda_notebook.play(SMALL_DEVICE)
    return cuda_notebook


@pytest.fixture
def cramped_notebook(cuda_notebook):
    """With `net`, `optimizer` and `batch(rows)`, on a device of 1 GiB."""
    cuda_notebook.ok(CRAMPED)
    return cuda_notebook


@pytest.fixture
def live_notebook(shared_notebook):
    """For a test that cannot be recorded, such as one that involves files."""
    shared_notebook.restart()
    return shared_notebook
