import pytest

from tests.support.kernel import MIB

BLOCK = "torch.ones(2**21)"  # 8 MiB
HOLDERS = {
    "meter.history": f"class Meter: pass\nmeter = Meter(); meter.history = [{BLOCK}]",
    "slim.data": f"class Slim: __slots__ = ('data',)\nslim = Slim(); slim.data = {BLOCK}",
    "log['loss']": f"log = {{'loss': [{BLOCK}], 'step': []}}",
    "Cache.store": f"class Cache: store = {{1: {BLOCK}}}",
    "closure": f"closure = (lambda kept: lambda: kept)({BLOCK})",
    "paused": f"def stream():\n    kept = {BLOCK}\n    yield\npaused = stream(); next(paused)",
    "cached": f"import functools\n@functools.cache\ndef cached(i): return {BLOCK}\ncached(1); pass",
    "net[0].last": f"net = torch.nn.Sequential(torch.nn.ReLU()); net[0].last = {BLOCK}",
    "among": f"among = [0.5] * 5000 + [{BLOCK}] + [0.5] * 5000",
    "frame": "import numpy, pandas\nframe = pandas.DataFrame(numpy.ones((2**19, 2)))",
    "whole": f"whole = {BLOCK}; view = whole[:9]; array = whole[:99].numpy()",
}


@pytest.mark.parametrize("path", HOLDERS)
def test_the_path_is_what_one_would_type_and_shared_memory_counts_once(notebook, path):
    holders = notebook.play("import torch", HOLDERS[path], "%gpumem").report["holders"]
    assert [holder["path"] for holder in holders] == [path]
    assert holders[0]["bytes"] == pytest.approx(8 * MIB, rel=0.05)


def test_a_large_list_of_records_is_sized_from_a_sample(notebook):
    report = notebook.play("records = [{'id': i, 'text': str(i) * 9} for i in range(300_000)]").report
    ram = report["memory"]["ram"]
    assert report["holders"][0]["bytes"] == pytest.approx(ram["after"] - ram["before"], rel=0.15)
    assert not report["truncated"]


def test_a_scan_that_runs_out_of_budget_says_so_and_still_sees_the_neighbours():
    import torch

    from jupyter_gpumem.model.paths import Root
    from jupyter_gpumem.probes.frameworks import Readers
    from jupyter_gpumem.probes.scan.scanner import scan

    many, one = list(torch.ones(20_000, 1)), torch.ones(2**20)
    snapshot = scan([(Root("many"), many), (Root("one"), one)], Readers().loaded(), budget_s=0)
    assert snapshot.truncated
    assert [it.owned_bytes for it in snapshot.holdings if it.path == "one"] == [4 * MIB]
