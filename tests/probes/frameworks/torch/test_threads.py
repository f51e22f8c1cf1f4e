"""A scan beside other threads, and what it leaves in a graph."""

import subprocess
import sys
import threading
import warnings
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from jupyter_gpumem.probes.frameworks.torch.threads import Busy, Gate
from jupyter_gpumem.recording.live.interrupter import _CALL, _IS_TRUE, Interrupter, _add_pending_call, _waiting
from tests.support.kernel import ROOT
from tests.support.scanning import scanned


@contextmanager
def held_in(work):
    """Runs `work` on a thread, up to its call of the function that it is given."""
    inside, release = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=(lambda *_: inside.set() or (release.wait() and None),))
    thread.start()
    try:
        assert inside.wait(60)
        yield
    finally:
        release.set()
        thread.join()


@pytest.fixture
def model():
    model = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Tanh())
    model(torch.ones(1, 8)).sum().backward()
    return model


def in_backward(model, pause):
    loss = model(torch.ones(1, 8)).sum()
    loss.register_hook(pause)
    loss.backward()


def dropping(drop):
    def work(model, pause):
        weakref.finalize(model[0].weight.grad, pause)
        drop(model)

    return work


BUSY = {
    "backward": in_backward,
    "zero_grad": dropping(lambda model: model.zero_grad()),
    "setattr": dropping(lambda model: setattr(model[0].weight, "grad", None)),
}


@pytest.mark.parametrize("name", BUSY)
def test_what_another_thread_may_be_freeing_is_unknown(model, name):
    out = model(torch.ones(512, 8))
    with held_in(partial(BUSY[name], model)):
        snapshot = scanned(model=model, out=out)
    assert (snapshot.saved_bytes, snapshot.breakdown["ram"].gradients) == (None, None)
    assert snapshot.nodes == 5 and snapshot.breakdown["ram"].parameters == 9 * 512 * 4


def test_a_thread_that_waits_between_two_steps_costs_nothing(model):
    def train(pause):
        model[0].bias.grad = None
        model(torch.ones(1, 8)).sum().backward()
        pause()

    out = model(torch.ones(512, 8))
    with held_in(train):
        snapshot = scanned(model=model, out=out)
    assert snapshot.saved_bytes >= 2**20 and snapshot.breakdown["ram"].gradients == 9 * 512 * 4


def test_a_scan_that_stops_a_cell_just_after_backward_reads_everything(model):
    """A request that comes during backward is answered when that returns, and so still inside torch's own frame."""
    snapshots = []
    interrupter = Interrupter(lambda frame: snapshots.append((frame.f_code.co_name, scanned(model=model, loss=loss))))
    loss = model(torch.ones(512, 8)).sum()
    # Only C functions make the request, so there is no earlier bytecode at which to answer it.
    request = map({0: None}.get, map(_add_pending_call, [_IS_TRUE], [id(_CALL)]))
    loss.register_hook(partial(next, request))
    _waiting[interrupter] = None
    loss.backward()
    [(function, snapshot)] = snapshots
    assert function == "_engine_run_backward"
    assert (snapshot.unread, snapshot.saved_bytes, snapshot.breakdown["ram"].gradients) == ((), 0, 9 * 512 * 4)


def test_a_thread_that_starts_backward_after_the_first_read_is_noticed(model):
    gate, read = Gate(), partial(map, str)
    assert gate.read(1, read) == ["1"]
    with held_in(partial(in_backward, model)), pytest.raises(Busy):
        gate.read(1, read)


def test_a_view_whose_base_has_changed_is_not_rebuilt():
    base = torch.ones(2, 4, requires_grad=True).exp() * 1
    views = [*base.unbind(), base[0]]
    base.mul_(2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        snapshot = scanned(views=views)
    assert (snapshot.nodes, snapshot.unreadable) == (4, ())


def test_a_nested_tensor_with_a_graph_is_read():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ragged = torch.nested.nested_tensor([torch.ones(2**20), torch.ones(3)], requires_grad=True).relu()
    snapshot = scanned(ragged=ragged)
    assert snapshot.unreadable == () and snapshot.reached["ram"] > 2**22


LONG_CHAIN = """
import threading, weakref, torch
from tests.support.scanning import scanned
def run():
    leaf = torch.ones(1, requires_grad=True)
    alive, total = weakref.ref(leaf), leaf * 1
    for _ in range({scans}):
        for _ in range(80_000 // {scans}):
            total = total + 1
        assert scanned({budget_s}, total=total).nodes > 500
    del total, leaf
    print(alive())
threading.stack_size(2**22)
threading.Thread(target=run).start()
"""


@pytest.mark.kernel  # it starts a process
@pytest.mark.parametrize(("scans", "budget_s"), [(1, 60), (160, 0)], ids=["one scan", "many that run out of time"])
def test_a_long_graph_can_be_freed_after_it_was_walked(scans, budget_s):
    code = LONG_CHAIN.format(scans=scans, budget_s=budget_s)
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "None\n"), done.stderr
