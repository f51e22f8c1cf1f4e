import gc
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch

import jupyter_gpumem
from jupyter_gpumem import Report, watch
from tests.support.kernel import MIB, QUIET, Kernel

SCRIPT = """\
import json, multiprocessing, sys
import torch
import jupyter_gpumem

def evaluate(net):
    with jupyter_gpumem.watch() as watched:
        inner = []
        for step in range(24):
            inner.append(net(torch.randn(1024, 512)).mean())
    print(json.dumps(watched.report.to_dict()), flush=True)

def worker():
    evaluate(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU()))

if __name__ == "__main__":
    net = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU())
    for method in ("fork", "spawn"):
        process = multiprocessing.get_context(method).Process(target=worker)
        process.start()
        process.join()
    with jupyter_gpumem.watch() as watched:
        kept = []
        for step in range(24):
            kept.append(net(torch.randn(1024, 512)).mean())
    print(json.dumps(watched.report.to_dict()))
    assert "IPython" not in sys.modules
"""


def make_net():
    return torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU())


def warnings_of(report):
    return [(it.rule, it.holder) for it in report.findings if it.severity == "warning"]


def run_script(path):
    environment = {**os.environ, **QUIET, "PYTHONPATH": str(Path(jupyter_gpumem.__file__).parents[1])}
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, env=environment, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return [Report.from_dict(json.loads(line)) for line in done.stdout.splitlines()]


@pytest.mark.kernel  # it starts processes
def test_a_script_and_its_workers_get_the_line_and_a_diff(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    forked, spawned, main = run_script(script)
    for report, holder, line in ((forked, "inner", 9), (spawned, "inner", 9), (main, "kept", 24)):
        assert warnings_of(report) == [("missing-no-grad", holder)]
        finding = report.findings[0]
        assert (finding.location.file, finding.location.line) == (str(script), line)
        assert finding.bytes == pytest.approx(96 * MIB, rel=0.05)
        assert "+        with torch.no_grad():" in finding.fixes[0].diff
        assert (finding.fixes[0].edits, finding.fixes[0].release, finding.fixes[0].run) == ((), (), None)
    assert "train.py, line 24" in str(main)
    assert "kernel" not in str(main)


def test_locals_are_holders_and_are_not_kept_alive():
    net = make_net()
    with watch() as watched:
        outputs = []
        for _ in range(12):
            outputs.append(net(torch.randn(1024, 512)).mean())
    assert warnings_of(watched.report) == [("missing-no-grad", "outputs")]
    assert watched.report.findings[0].location.text == "outputs.append(net(torch.randn(1024, 512)).mean())"
    assert watched.report.holders[0].function == "test_locals_are_holders_and_are_not_kept_alive"
    first = weakref.ref(outputs[0])
    del outputs
    assert first() is None


def test_healthy_training_has_no_finding():
    net = make_net()
    with watch() as watched:
        for _ in range(12):
            net(torch.randn(1024, 512)).mean().backward()
    assert warnings_of(watched.report) == []
    assert "No waste found" in str(watched.report)


def test_off_the_main_thread():
    reports = []

    def work():
        net = make_net()
        with watch() as watched:
            scores = []
            for _ in range(12):
                scores.append(net(torch.randn(1024, 512)).mean())
        reports.append(watched.report)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert warnings_of(reports[0]) == [("missing-no-grad", "scores")]


def test_nested_blocks_measure_their_own_span_and_leave_nothing_behind():
    def handlers():
        return {number: signal.getsignal(number) for number in signal.valid_signals()}

    gc.collect()  # or the garbage of earlier tests may be freed inside a block
    threads, before = set(threading.enumerate()), handlers()
    with watch() as outer:
        first = torch.ones(16 * MIB)
        with watch() as inner:
            second = torch.ones(16 * MIB)
    assert inner.report.memory["ram"].change == pytest.approx(second.nbytes, rel=0.2)
    assert outer.report.memory["ram"].change == pytest.approx(first.nbytes + second.nbytes, rel=0.2)
    assert {it.path for it in outer.report.holders[:2]} == {"first", "second"}
    assert set(threading.enumerate()) <= threads
    assert handlers() == before


def test_an_error_passes_through_and_sets_the_status():
    error = MemoryError("no room")
    with pytest.raises(MemoryError) as caught, watch() as watched:
        data = torch.ones(16 * MIB)
        raise error
    assert caught.value is error
    assert watched.report.cell.status == "oom"
    assert [it.bytes // MIB for it in watched.report.holders if it.path == "data"] == [data.nbytes // MIB]


def test_settings_and_misuse():
    net = make_net()
    with watch(ignore=["missing-no-grad"], ram_limit="3GiB") as ignoring, watch(warn_above="1GiB") as lenient:
        outputs = []
        for _ in range(12):
            outputs.append(net(torch.randn(1024, 512)).mean())
        with pytest.raises(RuntimeError, match="no report yet"):
            _ = lenient.report
    assert warnings_of(ignoring.report) == warnings_of(lenient.report) == []
    assert ignoring.report.memory["ram"].limit <= 3 * 1024 * MIB
    with pytest.raises(ValueError, match="no rule 'no-grad'"):
        watch(ignore=["no-grad"])
    with pytest.raises(ValueError, match="not a size"):
        watch(warn_above="lots")


@pytest.mark.kernel
def test_in_a_notebook_with_and_without_the_extension():
    with Kernel(extension=False) as kernel:
        defined = kernel.ok("""
            import jupyter_gpumem, torch
            net = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU())
            def evaluate():
                with jupyter_gpumem.watch() as watched:
                    kept = []
                    for step in range(12):
                        kept.append(net(torch.randn(1024, 512)).mean())
                return watched.report
        """).execution_count
        for before in ("pass", "%load_ext jupyter_gpumem"):
            kernel.ok(before)
            reply = kernel.ok("report = evaluate()\ndisplay(report)")
            finding = kernel.value("report.to_dict()")["findings"][0]
            assert (finding["rule"], finding["holder"]) == ("missing-no-grad", "kept")
            assert (finding["location"]["execution_count"], finding["location"]["line"]) == (defined, 7)
            assert "with torch.no_grad():" in finding["fixes"][0]["edits"][0]["source"]
            assert "missing-no-grad" in reply.displays[0]["text/plain"]
            assert "<div" in reply.displays[0]["text/html"]
        assert kernel.report()["cell"]["execution_count"] == reply.execution_count
