"""Where an operation has a workspace that no trace sees, the prediction is no lower than a real step."""

import sys

import pytest

from tests.support.kernel import MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="resets the peak of RSS through /proc")

LAYERS = {
    "LSTM": ("nn.LSTM(128, 256, 2, batch_first=True)", "32, 200, 128"),
    "wide input": ("nn.LSTM(1024, 64, batch_first=True)", "32, 200, 1024"),
    "both directions": ("nn.LSTM(16, 256, bidirectional=True)", "200, 32, 16"),
    "GRU": ("nn.GRU(128, 256, 2, batch_first=True)", "32, 200, 128"),
    "convolution": ("nn.Conv2d(32, 32, 3)", "16, 32, 128, 128"),
}
MEASURE = """
import jupyter_gpumem, re, torch
from torch import nn
model = {layer}
optimizer = torch.optim.SGD(model.parameters())
def step():
    out = model(torch.randn({shape}))
    return (out[0] if type(out) is tuple else out).mean()
def resident(name): return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
step().backward()
before = resident("VmRSS")
with open("/proc/self/clear_refs", "w") as file: file.write("5")
step().backward()
taken = resident("VmHWM") - before
found = jupyter_gpumem.estimate(step, model=model, optimizer=optimizer, memory=round(0.9 * taken))
"""


@pytest.mark.parametrize("name", LAYERS)
def test_what_does_not_fit_is_never_said_to(notebook, name):
    notebook.restart(extension=False)
    notebook.ok(MEASURE.format(layer=LAYERS[name][0], shape=LAYERS[name][1]))
    taken, predicted, fits = notebook.value("[taken, found.peak_bytes, found.fits]")
    assert fits is not True and 0.9 * taken < predicted < 3 * taken, (taken / MIB, predicted / MIB)
