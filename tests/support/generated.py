"""Notebooks made from parts: how they call the model, store, train and clear. Each wastes memory, on purpose."""

# ruff: noqa: E501

import random
import textwrap

SETUP = """
%config GpuMem.warn_above = "4MiB"
import collections, contextlib, copy, functools, operator, random, threading, time, types
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
rng, gen, dice = np.random.default_rng(0), torch.Generator().manual_seed(1), random.Random(2)
class Pause(nn.Identity):
    def forward(self, x):
        time.sleep(0)
        return x
batches = [(torch.randn(256, 8), torch.randint(0, 4, (256,))) for _ in range(10)]
extra, others = [], {}
"""
LAYERS = "nn.Linear(8, 512), nn.GELU(), Pause(), {}nn.Linear(512, 4)"
# fmt: off
# Each part is what it defines beforehand, and then its code. The first of each kind is the everyday one.
MODELS = [
    ("", ""),
    ("", "nn.Dropout(0.2), "),
    ("", "nn.BatchNorm1d(512), "),
    ("class Noise(nn.Module):\n    def forward(self, x): return x * float(rng.random())", "Noise(), "),
    ("class Count(nn.Module):\n    def forward(self, x):\n        extra.append(1.0)\n        return x", "Count(), "),
    ("class Mode(nn.Module):\n    def forward(self, x): return x * (1 + torch.is_grad_enabled())", "Mode(), "),
    ("class Flag(nn.Module):\n    def forward(self, x): return x * 2 if x.requires_grad else x", "Flag(), "),
    ("seen = nn.Identity()\nseen.register_forward_hook(lambda m, i, o: extra.append(o.sum().item()))", "seen, "),
]
CALLS = [
    ("", "net(x)"),
    ("def predict(x):\n    return net(x)", "predict(x)"),
    ("predict = lambda x: net(x)", "predict(x)"),
    ("predict = functools.partial(lambda model, x: model(x), net)", "predict(x)"),
    ("def predict(x):\n    return net(x * (1 + i))", "predict(x)"),
    ("class Box:\n    def run(self, x): return net(x) * self.scale\nbox = Box(); box.scale = 1", "box.run(x)"),
    ("def timed(f):\n    def inner(*a, **k): return f(*a, **k)\n    return inner\n@timed\ndef predict(x): return net(x)", "predict(x)"),
    ("", "net.forward(x)"),
    ("models = {'a': net}", "models['a'](x)"),
]
STORES = [
    ("kept = []", "kept.append({})"),
    ("kept = 0", "kept += {}"),
    ("kept = 0", "kept = kept + {}"),
    ("kept = []; add = kept.append", "add({})"),
    ("kept = {}", "kept[i] = {}"),
    ("kept = []", "kept += [{}]"),
    ("kept = collections.deque(maxlen=8)", "kept.append({})"),
    ("kept = []\ndef note(value): kept.append(value)", "note({})"),
    ("class Log:\n    def __init__(self): self.items = []\n    def push(self, v): self.items.append(v)\nlog = Log(); kept = log.items", "log.push({})"),
    ("kept = 0", "kept = 0.9 * kept + {}"),
]
STEP = "def step(x, y):\n    opt.zero_grad()\n    F.cross_entropy(net(x), y).backward()\n    opt.step()\n"
TRAININGS = [
    ("", ""),
    ("", "opt.zero_grad(); F.cross_entropy(net(x), y).backward(); opt.step()"),
    ("", "opt.zero_grad(); loss.backward(retain_graph=True); opt.step()"),
    (STEP, "step(x, y)"),
    (STEP + "go = functools.partial(step, y=batches[0][1])", "go(x)"),
    (STEP, "globals()['st' + 'ep'](x, y)"),
    (STEP, "eval('step(x, y)')"),
    (STEP, "%time step(x, y)"),
    (STEP, "list(map(step, [x], [y]))"),
    (STEP + "hooks = sorted([step], key=id)[:1]", "for hook in hooks: hook(x, y)"),
    (STEP + "table = types.SimpleNamespace(step=step)", "operator.methodcaller('step', x, y)(table)"),
    (STEP, "functools.reduce(step, [x, y])"),
    (STEP + "@contextlib.contextmanager\ndef after(x, y):\n    yield\n    step(x, y)", "with after(x, y): pass"),
    (STEP + "class Fit:\n    def __getitem__(self, pair): step(*pair)\nfit = Fit()", "fit[x, y]"),
    (STEP + "class Fit:\n    @property\n    def now(self): step(x, y)\nfit = Fit()", "fit.now"),
    (STEP + "def steps():\n    while True: yield step(*batches[0])\nrunning = steps()", "next(running)"),
    ("def closure():\n    opt.zero_grad()\n    cost = F.cross_entropy(net(x), y)\n    cost.backward()\n    return cost", "opt.step(closure)"),
    ("", "getattr(loss, 'back' + 'ward')(retain_graph=True)"),
    ("", "back = loss.backward; back(retain_graph=True)"),
    ("", "torch.Tensor.backward(loss, retain_graph=True)"),
    ("", "extra.append(torch.autograd.grad(loss, net[0].bias, retain_graph=True)[0].sum())"),
    ("def run(f, *a, **k): return f(*a, **k)", "run(torch.autograd.backward, loss, retain_graph=True)"),
]
TOTAL = "(kept if torch.is_tensor(kept) else sum(kept.values() if isinstance(kept, dict) else kept))"
ENDINGS = [
    "",
    f"print(float({TOTAL}.detach()))",
    f"{TOTAL}.backward(retain_graph=True)",
    f"exec('{TOTAL}.backward(retain_graph=True)')",
    f"worker = threading.Thread(target={TOTAL}.backward, args=(None, True)); worker.start(); worker.join()",
    f"operator.methodcaller('backward', retain_graph=True)({TOTAL})",
    f"extra.append(float({TOTAL}.requires_grad))",
    f"{TOTAL}.register_hook(extra.append);",
]
# Graphs of the same model that have not leaked. `others` lets the results show whether they still have theirs.
BYSTANDERS = [
    "",
    "penalty = net(batches[0][0][:8]).pow(2).mean()",
    "penalty = net[0].weight.abs().sum()",
    "others['penalty'] = net(batches[0][0][:8]).pow(2).mean()",
]
SOURCES = [
    ("", "batches"),
    ("loader = torch.utils.data.DataLoader(batches, batch_size=None, generator=gen)", "loader"),
    ("order = torch.utils.data.RandomSampler(batches, generator=gen)", "[batches[at] for at in order]"),
    ("", "[(x + torch.empty_like(x).uniform_(generator=gen), y) for x, y in batches]"),
    ("", "[(torch.poisson(x.abs(), gen), y) for x, y in batches]"),
    ("", "[batches[at] for at in rng.permutation(10)]"),
    ("", "dice.sample(batches, 10)"),
]
# What is done to a loss before it is stored, and what reads the stored ones' gradients afterwards.
STORED = "(kept.values() if isinstance(kept, dict) else kept)"
GRADIENT_READS = [
    ("", ""),
    ("loss.retain_grad()", ""),
    ("loss.retain_grad()", f"extra += [it.grad for it in {STORED}]"),
    ("loss.retain_grad()", f"for item in {STORED}: extra.append(getattr(item, 'grad'))"),
    ("loss.retain_grad()", f"extra += map(operator.attrgetter('grad'), {STORED})"),
    ("loss.retain_grad()", f"exec('extra += [it.grad for it in {STORED}]')"),
]
# Ways to leave a step after some of its terms: what is defined, the line that leaves, and the code around the step.
FAIL = "if (epoch, i) == (0, 6): raise ValueError"
SKIPS = [
    ("", "", ""),
    ("", FAIL, "try:\n{inner}\nexcept ValueError:\n    continue"),
    ("", "assert (epoch, i) != (0, 6)", "try:\n{inner}\nexcept AssertionError:\n    print('skipped')"),
    ("", FAIL, "with contextlib.suppress(ValueError):\n{inner}"),
    ("class Calm:\n    def __enter__(self): pass\n    def __exit__(self, *error): return True", FAIL, "with Calm():\n{inner}"),
    ("@contextlib.contextmanager\ndef calm():\n    try: yield\n    except ValueError: pass", FAIL, "with calm():\n{inner}"),
    ("", "", "try:\n{inner}\nexcept KeyboardInterrupt:\n    break"),
]
CLEARS = [
    ("", "opt.zero_grad()"),
    ("", ""),
    ("", "net.zero_grad()"),
    ("", "for p in net.parameters(): p.grad = None"),
    ("def reset(): opt.zero_grad()", "reset()"),
    ("reset = opt.zero_grad", "reset()"),
    ("", "exec('opt.zero_grad()')"),
    ("", "for p in net.parameters():\n    if p.grad is not None: p.grad.mul_(0.5)"),
    ("", "extra.append(0.0 if net[0].bias.grad is None else net[0].bias.grad.sum().item())"),
]
LOSSES = [
    "{}", "{} / len(batches)", "{} / n", "2 * {}", "{}.sqrt()", "{} / {}.detach()", "{} + net[0].weight.sum()", "{} * rng.random()",
]
IN_LOOP = ["", "", "n += 1", "box.scale = i", "if i == 5: opt.zero_grad()", "if i == 2: kept = kept * 0", "if i == 8: break"]
VIEWS = ["big[0]", "big[:, 3]", "big.T[1]", "first(big)"]
WRITES = [
    "", "", "big += 1", "big[0] = 5", "kept[-1] *= 2", "fill(big)", "alias = big; alias[:] = 3", "exec('big += 1')",
    "big.T[3] = 4", "for row in kept: row += 1", "operator.iadd(big, 1)", "holder = {'a': big}; holder['a'] -= 1",
]
RESULTS = "[net, [p.grad for p in net.parameters() if p.grad is not None], [-1 if it is None else it for it in extra], list(kept) if isinstance(kept, collections.deque) else kept]"
# What no edit and no step may touch: the other graphs, and the next numbers of the notebook's own generators.
UNTOUCHED = """[
    [it.requires_grad for it in (*others.values(), globals().get('penalty')) if it is not None],
    torch.rand(2, generator=torch.Generator().set_state(gen.get_state())).tolist(),
    copy.deepcopy(rng).random(), copy.deepcopy(dice).random(),
]"""
# The code that these run, or what they run it on, is not written where the advisor could follow it.
HIDING = ("exec(", "eval('", "globals()", "getattr(loss", "operator.", "threading.", "functools.reduce")
# fmt: on


def generated(seed):
    """The cells, and whether all its parts are everyday ones."""
    chance = random.Random(seed)
    is_everyday = chance.random() < 0.25

    def pick(parts, everyday):
        return chance.choice(parts[:everyday] if is_everyday or chance.random() < 0.4 else parts)

    helpers, layer = pick(MODELS, 2)
    model = f"{helpers}\nnet = nn.Sequential({LAYERS.format(layer)})\nopt = torch.optim.SGD(net.parameters(), lr=0.05)"
    family = chance.choices([_kept_outputs, _one_backward, _views], [5, 4, 1])[0]
    cells = [SETUP, model + chance.choice(["", "\nnet.eval();"]), pick(BYSTANDERS, 4), *family(pick, chance)]
    return [it.strip("\n") for it in cells if it.strip()], is_everyday


def _indented(*lines):
    return textwrap.indent("\n".join(filter(None, lines)), "    ")


def _kept_outputs(pick, chance):
    (define, call), (start, store), (prepare, train) = pick(CALLS, 4), pick(STORES, 5), pick(TRAININGS, 4)
    value = f"F.cross_entropy({call}, y)"
    retain, read = pick(GRADIENT_READS, 1) if "loss" in train and start != "kept = 0" else ("", "")
    lines = [f"loss = {value}", retain, train, store.format("loss")]
    if "loss" not in train:
        lines = chance.choice([lines, [train, store.format(value)]])
    make_source, source = pick(SOURCES, 1)
    loop = f"for i, (x, y) in enumerate({source}):\n" + _indented(*lines)
    ending = pick(ENDINGS, 2) if "opt.step" not in prepare + train else ""
    is_apart = chance.random() < 0.3
    last = "\n".join([start * (not is_apart), loop, read, ending])
    return [f"{define}\n{prepare}\n{make_source}", start * is_apart, last]


def _one_backward(pick, chance):
    (define, call), (start, store), (prepare, clear) = (
        pick(CALLS, 4),
        pick(STORES[:3] + STORES[6:8] + STORES[9:], 3),
        pick(CLEARS, 3),
    )
    total = "kept" if start == "kept = 0" else chance.choice(["sum(kept)", "torch.stack(list(kept)).mean()"])
    start, _, helper = start.partition("\n")
    inner, (guard, leave, around) = pick(IN_LOOP, 3), pick(SKIPS, 1)
    term = store.format(f"F.cross_entropy({call}, y)")
    loop = "for i, (x, y) in enumerate(batches):\n" + _indented(term, inner, leave)
    loss = f"({pick(LOSSES, 4).format(total, total)}).backward()"
    order = chance.choice([[clear, loop, loss], [loop, clear, loss], [loop, loss, "opt.step()", clear]])
    step = _indented(start, "n = 1", *order, "opt.step()" * ("opt.step()" not in order))
    if around:
        step = _indented(around.format(inner=step))
    box = "" if "box" in define else "box = types.SimpleNamespace()"
    return ["\n".join([define, prepare, helper, box, guard]), f"for epoch in range(2):\n{step}"]


def _views(pick, chance):
    make = chance.choice(["torch.full((500, 500), 1.0 + i)", "np.full((500, 250), 1.0 + i)"])
    lines = [f"big = {make}", f"kept.append({pick(VIEWS, 2)})", pick(WRITES, 2), "extra.append(float(big.sum()))"]
    helpers = "def first(t): return t[0]\ndef fill(t): t[:] = 7"
    return [helpers, f"kept = []\nfor i in range(10):\n{_indented(*lines)}"]
