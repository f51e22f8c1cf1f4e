"""A plan leaves the user's files and objects as they were, and its verdict errs on the safe side."""

import os
import pickle
import queue
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from jupyter_gpumem import estimate, largest_batch
from tests.support.kernel import MIB

model = nn.Linear(32, 1)
inbox = queue.SimpleQueue()


def planned(extra, function=estimate, **more):
    def step(batch):
        loss = model(torch.randn(batch, 32)).mean()
        extra(loss)
        return loss

    return function(step, model=model, optimizer=torch.optim.SGD(model.parameters()), memory="100MiB", **more)


def atomic_save(path):
    path.with_suffix(".tmp").write_text("new")
    os.replace(path.with_suffix(".tmp"), path)


def pickled(path):
    with open(path, "wb") as file:
        pickle.dump(model, file)


SAVES = {
    "torch.save": lambda path: torch.save(model.state_dict(), path),
    "its old format": lambda path: torch.save(model, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda path: save_file({"counts": torch.ones(2)}, path),
    "pickle": pickled,
    "NumPy": lambda path: np.save(path, np.ones(2)),
    "a rename": atomic_save,
    "unlink": Path.unlink,
    "rmtree": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("measure", [False, True])
@pytest.mark.parametrize("name", SAVES)
def test_a_step_that_saves_is_refused_and_the_file_stays(tmp_path, name, measure):
    (path := tmp_path / "best.npy").write_text("precious")
    with pytest.raises(RuntimeError, match="take the saving out"):
        planned(lambda loss: SAVES[name](path), batch=4, measure=measure)
    assert path.read_text() == "precious"
    SAVES[name](path)  # afterwards it works again


def test_a_step_may_append_to_a_log(tmp_path):
    (log := tmp_path / "log").write_text("first\n")

    def note(loss):
        with open(log, "a") as file:
            file.write("step\n")

    assert planned(note, batch=4).fits and log.read_text().startswith("first\nstep\n")


class Meter:
    def __init__(self):
        self.count, self.sum, self.recent, self.by_name = 0, torch.zeros(()), deque([1], maxlen=2), {}

    def add(self, loss):
        self.count += 1
        self.sum += loss
        self.recent.append(loss)
        self.by_name.setdefault("loss", []).append(loss.detach())


@pytest.mark.parametrize("measure", [False, True])
def test_what_the_step_stores_through_a_method_is_taken_back(measure):
    meter = Meter()
    total = meter.sum
    planned(meter.add, batch=4, measure=measure)
    assert (meter.count, meter.sum is total, list(meter.recent), meter.by_name) == (0, True, [1], {})
    assert (total.item(), total.grad_fn) == (0, None)


def test_a_fake_tensor_that_cannot_be_taken_back_is_named():
    with pytest.raises(RuntimeError, match=r"left a fake tensor.*`inbox`"):
        planned(lambda loss: inbox.put(loss.detach()), batch=4)
    while not inbox.empty():
        inbox.get()


def test_the_step_is_never_called_with_a_huge_batch():
    sizes = queue.Queue()  # a list would be put back

    def step(batch):
        sizes.put(batch)
        return model(torch.ones(batch, 32)).mean()

    assert estimate(step, model=model, batch=8, memory="1GiB").largest_batch > 10**6 and max(sizes.queue) <= 16
    assert largest_batch(step, model=model, memory="1GiB") > 10**6 and max(sizes.queue) <= 64


DATA = np.ones((2**18, 32), "float32")  # 32 MiB
BATCHES = {
    "made by NumPy": (lambda rows: torch.from_numpy(np.ones((rows, 32), "float32")), 32),
    "by way of float64": (lambda rows: torch.from_numpy(np.ones((rows, 32)).astype("float32")), 96),
    "a slice of the data set": (lambda rows: torch.from_numpy(DATA)[:rows], 0),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_from_numpy_counts(name):
    make, mib = BATCHES[name]
    found = estimate(lambda batch: model(make(batch)).mean(), model=model, batch=len(DATA))
    assert found.peak_bytes / MIB == pytest.approx(mib + 1, abs=1.5)


def test_with_an_optimizer_the_plan_is_for_training_mode():
    net = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 1))
    optimizer, peaks = torch.optim.SGD(net.parameters()), []
    for is_training in (False, True):
        net.train(is_training)
        peaks.append(estimate(lambda: net(torch.ones(999, 64)).sum(), model=net, optimizer=optimizer).peak_bytes)
        assert [it.training for it in net.modules()] == [is_training] * 4
    assert peaks[0] == pytest.approx(peaks[1], rel=0.001)


def test_a_model_on_several_devices_is_never_said_to_fit():
    net = nn.ModuleList([nn.Linear(8, 8), nn.Linear(2, 2, device="meta")])
    found = estimate(lambda: net[0](torch.ones(8)).sum(), model=net, memory="1GiB")
    assert found.fits is None and "may or may not fit" in repr(found)
