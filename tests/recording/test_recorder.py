import json
import sys
import time

import pytest

from tests.support.kernel import MIB, Kernel
from tests.support.models import SETUP

pytestmark = pytest.mark.kernel

LEAK = "outs = [net(x) for x, _ in batches]"


def test_every_cell_is_recorded_and_none_shows_anything(notebook):
    replies = [
        notebook.run(code) for code in ("x = 1", "1 / 0", "def broken(:", "import asyncio\nawait asyncio.sleep(0)")
    ]
    replies.append(
        notebook.run(
            "import time\nprint('begun', flush=True)\nfor _ in range(9999): time.sleep(0.03)", interrupt_on="begun"
        )
    )
    cells = notebook.value("[r.to_dict()['cell'] for r in __import__('jupyter_gpumem').history()]")[1:]
    assert [cell["status"] for cell in cells] == ["ok", "error", "error", "ok", "interrupted"]
    assert [cell["execution_count"] for cell in cells] == [reply.execution_count for reply in replies]
    assert not any(reply.displays for reply in replies)


def test_silent_blank_and_nested_runs_make_no_report_of_their_own(notebook):
    notebook.ok("get_ipython().run_cell('y = 2')")
    count = notebook.value("len(__import__('jupyter_gpumem').history())")
    notebook.run("z = 3", silent=True)
    notebook.run("z = 4", store_history=False)
    notebook.run("  ")
    assert count == notebook.value("len(__import__('jupyter_gpumem').history())") == 2


def test_ram_change_and_peak(notebook):
    notebook.ok("import time")
    notebook.ok("kept = b'x' * 2**26\nspike = b'y' * 2**27\ntime.sleep(0)\ndel spike")
    ram = notebook.report()["memory"]["ram"]
    assert ram["after"] - ram["before"] == pytest.approx(64 * MIB, abs=3 * MIB)
    assert ram["peak"] - ram["before"] == pytest.approx(192 * MIB, abs=6 * MIB)
    assert notebook.report()["holders"][0]["path"] == "kept"


def test_freed_blocks_that_stay_resident_are_not_in_use():
    with Kernel() as kernel:
        kernel.ok("blocks, pins = zip(*[(b'x' * 100_000 + bytes([i % 9]), bytearray(2000)) for i in range(1000)])")
        kernel.ok("del blocks")
        ram = kernel.report()["memory"]["ram"]
    assert ram["before"] - ram["after"] == pytest.approx(100_000_000, rel=0.05)
    assert ram["rss"] - ram["after"] > 80 * MIB


def test_room_that_malloc_has_never_touched_is_not_taken_off_rss():
    # With one arena, all of that room is at the end of the main heap.
    with Kernel({"MALLOC_TOP_PAD_": str(256 * MIB), "MALLOC_ARENA_MAX": "1"}) as kernel:
        kernel.ok("texts = [str(i).zfill(200) for i in range(400_000)]")  # in Python's arenas, not malloc's
        ram = kernel.report()["memory"]["ram"]
    assert ram["after"] - ram["before"] == pytest.approx(400_000 * 264, rel=0.1)


def test_loading_imports_no_framework_and_unloading_leaves_nothing():
    state = """[
        sorted(t.name for t in __import__('threading').enumerate() if 'gpumem' in t.name),
        [str(__import__('signal').getsignal(n)) for n in sorted(__import__('signal').valid_signals()) if n > 31],
        {name: len(callbacks) for name, callbacks in get_ipython().events.callbacks.items()},
        len(get_ipython().input_transformers_cleanup), 'GpuMem' in str(get_ipython().configurables),
        [get_ipython().find_magic('gpumem', kind) is None for kind in ('line', 'cell')],
    ]"""
    with Kernel(extension=False) as kernel:
        bare = kernel.value(state)
        kernel.ok("%load_ext jupyter_gpumem")
        assert "data" in kernel.ok("%%gpumem\ndata = list(range(10**6))").shown
        heavy = (
            "[m for m in ('torch', 'tensorflow', 'plotly', 'ipywidgets', 'pynvml') if m in __import__('sys').modules]"
        )
        assert kernel.value(heavy) == []
        assert kernel.value(state) != bare
        kernel.ok("%unload_ext jupyter_gpumem")
        assert kernel.value(state) == bare
        assert "%load_ext" in kernel.run("import jupyter_gpumem; jupyter_gpumem.last_report()").error


def test_a_warning_is_shown_once_and_stands_until_the_memory_is_gone(notebook):
    assert "missing-no-grad" in notebook.play(SETUP, LEAK).shown
    later = notebook.play("x = 1", "y = net(batches[0][0][:1])")
    assert (later.shown, later.first["holder"]) == ("", "outs")
    assert notebook.play("del outs").report["findings"] == []
    assert "missing-no-grad" in notebook.play(LEAK).shown


def test_loaded_late_it_knows_the_earlier_cells(notebook):
    notebook.restart(extension=False)
    notebook.ok(SETUP.replace('%config GpuMem.warn_above = "8MiB"', "") + "batches = batches * 2")
    notebook.ok("\n\ndef embed():\n    return [net(x) for x, _ in batches]".replace("\n", "# first\n", 1))
    notebook.ok("vectors = embed()")
    assert "missing-no-grad" in notebook.ok("%load_ext jupyter_gpumem").shown
    assert "`vectors` holds" in notebook.ok("%gpumem").shown
    location = notebook.report()["findings"][0]["location"]
    assert (location["execution_count"], location["line"]) == (3, 4)


def test_the_rest_of_the_cell_that_loads_it_is_recorded(notebook):
    notebook.restart(extension=False)
    notebook.ok("%load_ext jupyter_gpumem\ndata = b'x' * 2**26")
    assert notebook.report()["holders"][0]["path"] == "data"


def test_breakdown_counts_tied_weights_once(notebook):
    report = notebook.play("""
        import torch
        first, second = torch.nn.Linear(1024, 1024, bias=False), torch.nn.Linear(1024, 1024, bias=False)
        second.weight = first.weight
        model = torch.nn.Sequential(first, second)
        adam = torch.optim.Adam(model.parameters())
        model(torch.ones(1, 1024)).sum().backward(); adam.step()
        out = model(torch.ones(512, 1024))
    """).report  # fmt: skip
    parts = report["breakdown"]["ram"]
    assert [round(parts[name] / MIB) for name in ("parameters", "gradients", "optimizer")] == [4, 4, 8]
    assert sum(size or 0 for size in parts.values()) == report["memory"]["ram"]["after"]


def test_a_fault_of_ours_costs_one_line_and_never_the_cell(notebook):
    notebook.ok("import jupyter_gpumem.probes.scan.scanner as _w\n_scan = _w.scan")
    try:
        reply = notebook.ok("_w.scan = None\ndata = b'x' * 2**26\n7")
        report = notebook.report()
        again = notebook.ok("more = b'y' * 2**26")
    finally:
        notebook.ok("_w.scan = _scan")
    assert reply.result == "7" and "unknown" in reply.shown and again.shown == ""
    assert report["graph"]["nodes"] is None and report["memory"]["ram"]["after"] > 64 * MIB


def test_the_report_is_plain_json_and_reads_back(notebook):
    from jupyter_gpumem import Report

    started = time.time()
    report = notebook.play(SETUP, LEAK).report
    assert json.loads(json.dumps(Report.from_dict(report).to_dict())) == report
    assert report["format"] == 1 and report["cell"]["started"] >= started


@pytest.mark.kernel
@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_a_short_cell_that_fills_freed_heap_is_seen():
    with Kernel({"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}) as kernel:
        for cell in ("import numpy as np\nold = np.ones(2**21)", "del old", "new = np.ones(2**20)"):
            kernel.ok(cell)
        ram = kernel.report()["memory"]["ram"]
    assert ram["after"] - ram["before"] == pytest.approx(8 * MIB, abs=MIB)
