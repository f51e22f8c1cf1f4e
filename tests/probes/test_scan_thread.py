"""An interrupt or a timeout during a scan is the user's, and leaves nothing behind."""

import gc
import random
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.probes import collector
from jupyter_gpumem.probes.frameworks import Readers
from jupyter_gpumem.probes.scan.scanner import scan
from jupyter_gpumem.probes.scan_thread import is_interruption, on_scan_thread


@pytest.fixture
def handler():
    def install(function):
        signal.signal(signal.SIGUSR1, function)

    previous = signal.getsignal(signal.SIGUSR1)
    yield install
    install(previous)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, RuntimeError, AttributeError])
@pytest.mark.parametrize("seed", range(8))
def test_an_exception_at_any_point_of_a_scan_comes_through_and_pins_nothing(handler, kind, seed):
    model = torch.nn.Linear(4, 4)
    variables = {"model": model, "outs": [model(torch.ones(4)) for _ in range(30)], "rows": [{"v": np.ones(2)}] * 200}
    references = [weakref.ref(it) for it in (model.weight, variables["outs"][7], variables["rows"][0]["v"])]
    readers, raised, calls, stop_at = Readers().loaded(), threading.Event(), 0, None

    def on_signal(number, frame):
        raised.set()
        raise kind

    def count(frame, event, argument):
        nonlocal calls
        calls += 1
        if calls == stop_at:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            raised.wait()

    def work():
        sys.setprofile(count)
        return scan([(Root(name), it) for name, it in variables.items()], readers, budget_s=30)

    handler(on_signal)
    for _ in range(2):  # the first fills caches
        calls = 0
        on_scan_thread(work)
    calls, stop_at = 0, random.Random(seed).randrange(1, calls * 9 // 10)
    with pytest.raises(kind) as caught:
        on_scan_thread(work)
    del model
    variables.clear()
    assert [it() for it in references] == [None] * 3
    assert is_interruption(caught.value) and gc.isenabled()


@pytest.mark.parametrize("on_signal", [lambda number, frame: 1 / 0, lambda *arguments: 1 / 0])
def test_a_handlers_error_is_told_from_a_fault_of_ours(handler, on_signal):
    handler(on_signal)
    with pytest.raises(ZeroDivisionError) as theirs:
        signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(ZeroDivisionError) as ours:
        on_scan_thread(lambda: 1 / 0)
    assert is_interruption(theirs.value) and not is_interruption(ours.value)


@pytest.mark.parametrize("made", [-300, 5000])
def test_the_next_collection_comes_when_it_would_have(made):
    class Thing:
        pass

    collector.stock_up()
    things = [Thing() for _ in range(300)]
    gc.collect(0)
    kept = [Thing() for _ in range(400)]
    before = gc.get_count()
    collector.unnoticed(lambda: things.extend(Thing() for _ in range(made)) if made > 0 else things.clear())
    after = gc.get_count()
    assert abs(after[0] - before[0]) < 10 and after[1:] == before[1:] and kept


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the collector then visits every dict")
def test_the_spare_objects_are_not_among_those_that_the_collector_visits():
    collector.release_spares()
    before = len(gc.get_objects())
    collector.stock_up()
    assert len(gc.get_objects()) - before < 1000
