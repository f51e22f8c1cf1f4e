import io

import pytest
import torch
import torch.utils.mkldnn
from torch import nn

from tests.support.scanning import mebibytes, scanned

pytestmark = pytest.mark.filterwarnings("ignore")  # torch has deprecated most of these


def dense():
    return nn.Sequential(nn.Linear(2048, 2048, bias=False)).eval()


class Wrapper(torch.Tensor):
    """As torchao's weights: it claims a float's size, and holds one byte for each element."""

    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        raise AssertionError


def wrapped():
    model = nn.Module()
    model._parameters["weight"] = Wrapper(torch.ones(2048, 2048, dtype=torch.int8))
    return model


quantized = torch.ao.quantization.quantize_dynamic
MODELS = {
    "scripted": (lambda: torch.jit.load(io.BytesIO(torch.jit.script(dense()).save_to_buffer())), 16),
    "traced beside its source": (lambda: [model := dense(), torch.jit.trace(model, torch.ones(2048))], 16),
    "int8": (lambda: quantized(dense()), 4),
    "float16": (lambda: quantized(dense(), dtype=torch.float16), 8),
    "an int8 LSTM": (lambda: quantized(nn.Sequential(nn.LSTM(512, 512, 2))), 4),
    "a subclass": (wrapped, 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_weights_outside_the_usual_table_count_as_parameters(name):
    make, mib = MODELS[name]
    assert scanned(model=make()).breakdown["ram"].parameters / 2**20 == pytest.approx(mib, abs=0.1)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_a_blocked_weight_also_keeps_its_source_unless_gradients_were_off():
    assert mebibytes(model=torch.utils.mkldnn.to_mkldnn(dense())) == pytest.approx(32, abs=0.1)
    with torch.no_grad():
        assert mebibytes(model=torch.utils.mkldnn.to_mkldnn(dense())) == pytest.approx(16, abs=0.1)
