"""The check against real torch: a model that it passes must give the same in parts, in outputs and in gradients."""

import random
import sys
import textwrap

import pytest

from jupyter_gpumem.advisor.flow.interpreter import analyse
from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.rows.checker import Checker
from jupyter_gpumem.advisor.rows.expressions import CheckedFrame
from jupyter_gpumem.advisor.rows.values import Tensor, has_rows
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.probes.frameworks import Readers
from jupyter_gpumem.recording.snapshots.facts import describing

torch = pytest.importorskip("torch")

IMPORTS = "import math, torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"
SIDE = 6  # of every axis, so that code that confuses two of them still runs


def follow(source, shape):
    """The model that the source makes, an input, what the checker says that it gives, and the checker."""
    source = IMPORTS + textwrap.dedent(source)
    namespace = {"__name__": "__main__"}
    torch.manual_seed(0)
    exec(source, namespace)
    program = Program(analyse([Code(source, execution_count=1)], lambda name: None, frozenset()))
    with describing(Readers().loaded()) as describer:
        layer = describer.model(namespace["model"]).layer
    call = parse("model(x)").tree.body[0].value
    checker = Checker(program, CheckedFrame(Code("model(x)", execution_count=2), program.record.notebook, seen={}))
    checker.assumed = {call.func: layer, call.args[0]: Tensor(len(shape), 0, is_input=True)}
    return namespace["model"], torch.randn(shape), checker.evaluate(call), checker


def is_passed(result, checker):
    return has_rows(result) and not (checker.mixing or checker.unfollowed or checker.drawing)


def is_same_in_parts(model, rows, axis):
    whole = model(rows.clone())
    try:
        parts = torch.cat([model(part) for part in rows.clone().split([1, 2, len(rows) - 3])], axis)
    except (RuntimeError, IndexError, AssertionError, ValueError):
        return False
    return parts.shape == whole.shape and torch.allclose(parts, whole, rtol=1e-3, atol=1e-4, equal_nan=True)


def net(layers, *lines):
    body = "\n".join(" " * 8 + line for line in lines)
    init = f"    def __init__(self):\n        super().__init__()\n        {layers}\n"
    return f"class Net(nn.Module):\n{init}    def forward(self, x):\n{body}\nmodel = Net()"


LAYERS = (
    "self.linear, self.norm, self.conv = nn.Linear(6, 6), nn.LayerNorm(6), nn.Conv1d(6, 6, 1); "
    "self.gru, self.time_first = nn.GRU(6, 6, batch_first=True), nn.LSTM(6, 6); self.flatten = nn.Flatten(); "
    "self.table, self.bias = nn.Parameter(torch.randn(6, 6)), nn.Parameter(torch.randn(6)); self.soft = nn.Softmax(0)"
)
OPERATIONS = """
    self.linear(x); self.norm(x); self.conv(x); self.gru(x)[0]; self.gru(x)[1]; self.time_first(x)[0]; self.flatten(x);
    self.soft(x); F.relu(x) + x; x * self.bias; x @ self.table; x @ self.bias; x @ x.transpose({axis}, {other});
    x.softmax({axis}); F.normalize(x, dim={axis}); x.mean({axis}); x - x.mean({axis}, keepdim=True); x - x.mean();
    x.sum(({axis}, {other})); x.max({axis})[0]; x.std({axis}); x.cumsum({axis}); x.transpose({axis}, {other}); x.mT;
    x.unsqueeze({axis}); x.unsqueeze({axis}).squeeze({axis}); x.squeeze();
    x.flatten({axis}); x.reshape(-1, 6); x.reshape(len(x), -1);
    x.reshape(6, -1); x.reshape(x.size({axis}), -1); x[:, 0]; x[0]; x[..., -1]; x[None]; x[:, None] - x; x[1:];
    x[:, :3]; torch.cat([x, x], {axis}); torch.stack([x, x], {axis}); x.chunk(2, {axis})[0]; x / x.size({axis});
    x + torch.ones(x.shape[{axis}], 1); x + x.sum({axis}); F.pad(x, (1, 1)); x.topk(1, {axis})[0]; x.repeat(2, 1);
    torch.where(x > 0, x, x.mean({axis})); x.permute(1, 0, 2); F.avg_pool1d(x, 1); x - self.bias[:, None, None, None];
    x + self.table; x + self.bias.view(1, -1); x + self.bias.unsqueeze({axis}); x.expand(2, -1, -1); self.table @ x;
    x[:, :1].expand(6, -1); x * self.table[None].transpose({axis}, {other}); x + self.bias.repeat(len(x), 1)
"""


def test_whatever_it_passes_is_the_same_in_parts():
    chance, passed, mixed = random.Random(0), 0, 0
    for _ in range(600):
        steps = chance.choices(OPERATIONS.split(";"), k=chance.randint(1, 3))
        lines = [f"x = {it.strip().format(axis=chance.randint(-2, 2), other=chance.randint(-2, 2))}" for it in steps]
        model, rows, result, checker = follow(net(LAYERS, *lines, "return x"), (SIDE,) * chance.randint(2, 3))
        try:
            model(rows)
        except (RuntimeError, IndexError, AssertionError, ValueError, TypeError):
            continue
        mixed += checker.mixing is not None
        if is_passed(result, checker):
            passed += 1
            assert is_same_in_parts(model, rows, result.batch_axis), lines
    assert passed > 100 and mixed > 50


EVERYDAY = {
    "a small convolutional net": (
        net(
            "self.conv, self.drop, self.fc = nn.Conv2d(3, 4, 3), nn.Dropout2d(), nn.Linear(36, 5)",
            "x = F.relu(F.max_pool2d(self.drop(self.conv(x)), 2))",
            "x = F.dropout(x.view(-1, 36), training=self.training)",
            "return F.log_softmax(self.fc(x), dim=1)",
        )
        + ".eval()",
        (5, 3, 8, 8),
    ),
    "a residual block": (
        net(
            "self.conv, self.act, self.shortcut = nn.Conv2d(3, 3, 1), nn.ReLU(inplace=True), None",
            "identity, out = x, self.act(self.conv(x))",
            "if self.shortcut is not None:",
            "    identity = self.shortcut(x)",
            "out += identity",
            "return torch.flatten(self.act(out), 1)",
        ),
        (5, 3, 4, 4),
    ),
    "a U-Net": (
        net(
            "self.down, self.up = [nn.ModuleList([nn.Conv2d(n, 2, 1), nn.Conv2d(n, 2, 1)]) for n in (2, 4)]",
            "skips = []",
            "for layer in self.down:",
            "    skips.append(layer(x))",
            "    x = F.avg_pool2d(skips[-1], 2)",
            "for number, layer in enumerate(self.up):",
            "    x = layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1))",
            "return x",
        ),
        (5, 2, 8, 8),
    ),
    "an LSTM": (
        net(
            "self.size, self.lstm, self.fc = 4, nn.LSTM(3, 4, batch_first=True), nn.Linear(8, 2)",
            "h0 = torch.zeros(1, x.size(0), self.size).to(x.device)",
            "out, (h, _) = self.lstm(x, (h0, h0))",
            "return self.fc(torch.cat((out[:, -1, :], h[-1]), 1))",
        ),
        (5, 7, 3),
    ),
    "attention": (
        net(
            "self.qkv, self.start = nn.Linear(4, 12), nn.Parameter(torch.randn(1, 1, 4))",
            "x = torch.cat([self.start.expand(x.shape[0], -1, -1), x], dim=1)",
            "B, T, C = x.shape",
            "q, k, v = self.qkv(x).view(B, T, 2, 6).transpose(1, 2).chunk(3, dim=-1)",
            "weights = (q @ k.transpose(-2, -1) / math.sqrt(C)).softmax(dim=-1)",
            "return (weights @ v).transpose(1, 2).reshape(B, T, C).mean(1)",
        ),
        (5, 3, 4),
    ),
    "a transformer's encoder": (
        net(
            "self.encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)",
            "return self.encoder(x.permute(1, 0, 2))[-1]",
        ),
        (5, 3, 4),
    ),
}


@pytest.mark.parametrize("name", EVERYDAY)
def test_everyday_models_pass(name):
    model, rows, result, checker = follow(*EVERYDAY[name])
    assert is_passed(result, checker), (checker.mixing, checker.unfollowed, checker.drawing)
    assert is_same_in_parts(model, rows, result.batch_axis)


@pytest.mark.parametrize(
    ("layers", "line", "remark"),
    [
        ("self.rnn = nn.GRU(6, 6)", "return self.rnn(x)[0]", "the axis that it takes for time"),
        ("self.act = nn.ReLU(inplace=True)", "return self.act(x)", "cannot follow"),
        ("pass", "x /= 255; return x", "in place"),
        ("self.register_buffer('calls', torch.zeros(1))", "self.calls.add_(1); return x", "in place"),
        ("self.norm = nn.BatchNorm1d(6)", "return self.norm(x)", "batch norm"),
        ("self.fc = nn.utils.spectral_norm(nn.Linear(6, 6))", "return self.fc(x)", "has a hook"),
        ("pass", "return x if x.sum() > 0 else -x", "cannot follow"),
        ("pass", "return x + torch.randn_like(x)", "draws random numbers"),
    ],
)
def test_what_stands_in_the_way_is_named_with_its_line(layers, line, remark):
    *_, checker = follow(net(layers, line), (SIDE,) * 3)
    found = str(checker.mixing or checker.unfollowed or checker.drawing)
    assert found.startswith("line 9 of cell [1]") and remark in found


def test_a_model_whose_class_was_defined_again_is_not_judged_by_the_new_source(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Net", type("Net", (), {}), raising=False)
    *_, checker = follow(net("pass", "return x"), (SIDE, SIDE))
    assert "has changed since it was made" in str(checker.unfollowed)
