"""Holders count distinct resident bytes."""

import asyncio
import mmap
import queue
import random
import sys
import tempfile
from collections import deque

import numpy as np
import pytest
import torch
import wrapt

from jupyter_gpumem.probes.frameworks.torch.objects import TorchObjects
from tests.support.scanning import mebibytes, scanned

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages are resident")
WINDOWS = np.lib.stride_tricks.sliding_window_view


def ones(mib=16):
    return np.ones(mib * 2**20, "u1")


def filled(container, put):
    for _ in range(4):
        getattr(container, put)(ones(4))
    return container


SIXTEEN = {
    "windows": lambda: WINDOWS(ones(), 1000),
    "windows of a slice": lambda: WINDOWS(ones()[:2000], 1000),
    "broadcast": lambda: np.broadcast_to(ones(), (500, 2**24)),
    "reversed": lambda: [(data := ones())[::-1], WINDOWS(data[::-1], 3)],
    "unfolded": lambda: torch.from_numpy(ones()).unfold(0, 1000, 1),
    "tensors of slices": lambda: [data := ones(), torch.from_numpy(data[:999]), torch.from_numpy(data[999:])],
    "overlapping slices": lambda: [torch.from_numpy((data := ones())[: 3 * 2**22]), torch.from_numpy(data[2**22 :])],
    "a bytearray and its tensor": lambda: [data := bytearray(b"x") * 2**24, torch.frombuffer(data, dtype=torch.uint8)],
    "a memoryview": lambda: np.frombuffer(memoryview(b"x" * 2**24)[:100], "u1"),
    "asyncio's queue": lambda: filled(asyncio.Queue(), "put_nowait"),
    "a queue": lambda: filled(queue.Queue(), "put"),
    "a simple queue": lambda: filled(queue.SimpleQueue(), "put"),
    "a proxy": lambda: wrapt.ObjectProxy(ones()),
}


@pytest.mark.parametrize("name", SIXTEEN)
def test_each_byte_counts_once(name):
    assert mebibytes(it=SIXTEEN[name]()) == pytest.approx(16, abs=0.1)


@linux
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("size", [2**25, 2**31])
def test_pages_count_once_they_are_touched(wrap, size):
    with tempfile.TemporaryFile() as file:
        for data in (np.frombuffer(mmap.mmap(-1, size), "u1"), np.memmap(file, "u1", "w+", shape=(size,))):
            assert mebibytes(it=wrap(data)) < 0.1
            data[: 2**24 : 4096] = 1
            assert mebibytes(it=wrap(data)) == pytest.approx(16, abs=2.5)


@pytest.mark.parametrize("place", [0, 7, 25_000, 50_000])
@pytest.mark.parametrize("kind", [list, deque, lambda items: dict(enumerate(items))])
def test_one_long_item_counts_once_wherever_it_is(kind, place):
    items = [f"text {at}" for at in range(50_000)]
    items.insert(place, "x" * 2**25)
    container, items = kind(items), None
    assert mebibytes(it=container) == pytest.approx(32 + 3 + sys.getsizeof(container) / 2**20, rel=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_texts_of_very_different_lengths(seed):
    generator = random.Random(seed)
    texts = ["x" * (2 + round(generator.lognormvariate(5, 1.5))) for _ in range(50_000)]
    assert mebibytes(it=texts) == pytest.approx(sum(map(sys.getsizeof, texts)) / 2**20, rel=0.2)


def test_an_object_that_cannot_be_read_costs_only_itself(monkeypatch):
    monkeypatch.setattr(TorchObjects, "_model", lambda *arguments: 1 / 0)
    snapshot = scanned(both=[torch.nn.ReLU(), ones()])
    assert snapshot.unreadable == ("ReLU",) and snapshot.reached["ram"] > 2**24 and not snapshot.truncated


def test_a_lazy_proxy_stays_lazy():
    woken = []
    assert mebibytes(it=[wrapt.LazyObjectProxy(lambda: woken.append(1)), ones()]) > 16
    assert woken == []


def test_thousands_of_variables_do_not_hide_one_array():
    rows = [np.zeros(2) for _ in range(1000)]
    snapshot = scanned(0.04, **{f"run_{at}": rows[:] for at in range(3000)}, last=ones())
    assert snapshot.truncated and [it.owned_bytes for it in snapshot.holdings if it.path == "last"] == [2**24]
