"""Interrupts, profilers, mocks, warnings and imports behave as in a bare kernel."""

import subprocess
import sys

import pytest

from tests.support.kernel import Kernel

GROW = "for _ in range(12): kept.append(np.ones(2**20)); total += 1; time.sleep(0.02); total == 12 and print(total)"
# Sends the signal once a scan has begun, and holds the scan until the main thread has taken it.
DURING_THE_SCAN = """
import os, signal, threading, time, weakref, numpy as np
from jupyter_gpumem.probes import scan_thread
from jupyter_gpumem.probes.scan import scanner
def signal_in_next_scan(number, settle=scanner.settle):
    def once(ledger):
        scanner.settle = settle
        os.kill(os.getpid(), number)
        while scan_thread._local.job.work: time.sleep(0.001)
        scan_thread.stop_if_cancelled()
    scanner.settle = once
big = np.ones(2**20); alive = weakref.ref(big)
"""


def test_the_users_timeout_in_a_scan_reaches_their_except(notebook):
    notebook.ok(DURING_THE_SCAN)
    reply = notebook.ok("""
        def on_alarm(number, frame): raise TimeoutError
        signal.signal(signal.SIGALRM, on_alarm); signal_in_next_scan(signal.SIGALRM)
        try:
            more = np.ones(2**23)
            for _ in range(6000): time.sleep(0.01)
        except TimeoutError:
            del big; print(alive())
    """)
    assert reply.stdout == "None\n" and notebook.report()["problems"] == []


@pytest.mark.parametrize("rest", ["more = np.ones(2**23)\nwhile True: time.sleep(0.01)", ""], ids=["during", "after"])
def test_an_interrupt_in_a_scan_is_the_cells_error_and_pins_nothing(notebook, rest):
    notebook.ok(DURING_THE_SCAN)
    reply = notebook.run(f"%%gpumem\nsignal_in_next_scan(signal.SIGINT)\n{rest}")
    assert reply.error.startswith("KeyboardInterrupt") and "callback" not in reply.stdout + reply.stderr
    assert "scan_thread" not in reply.traceback and notebook.report()["cell"]["execution_count"] == 3
    assert notebook.ok("del big; print(alive())").stdout == "None\n"


def test_an_interrupt_just_before_the_cell_stops_it(notebook):
    notebook.ok("""
        import signal, time
        from jupyter_gpumem.probes import collector
        def once(stock_up=collector.stock_up):
            collector.stock_up = stock_up
            signal.raise_signal(signal.SIGINT)
        collector.stock_up = once
    """)
    reply = notebook.run("for _ in range(6000): time.sleep(0.01)")
    assert reply.error.startswith("KeyboardInterrupt") and notebook.report()["cell"]["status"] == "interrupted"


@pytest.mark.parametrize("body", [f"exec({GROW!r})", f"%time {GROW}", GROW], ids=["exec", "time", "plain"])
@pytest.mark.parametrize("call", ["count()", "profile.Profile().runcall(count)"])
def test_no_local_is_lost(notebook, body, call):
    reply = notebook.ok(f"import profile, time, numpy as np\ndef count():\n    total, kept = 0, []\n    {body}\n{call}")
    assert reply.stdout.startswith("12\n")


def test_no_mock_sees_our_calls(notebook):
    notebook.ok("""
        import contextlib, time, numpy as np
        from unittest import mock
        %config GpuMem.guard = True
        wait, kept = time.sleep, []
        names = ["time.sleep", "time.monotonic", "time.time", "time.thread_time", "builtins.open"]
    """)
    notebook.ok("""
        with contextlib.ExitStack() as stack:
            callers = []
            def spy(real):
                def call(*arguments, **keywords):
                    frame = __import__("sys")._getframe(1)
                    while frame and "jupyter_gpumem" not in frame.f_code.co_filename: frame = frame.f_back
                    callers.extend([frame.f_code.co_name] if frame else [])
                    return real(*arguments, **keywords)
                return call
            for name in names:
                module, attribute = name.split(".")
                stack.enter_context(mock.patch(name, spy(getattr(__import__(module), attribute))))
            for _ in range(12): kept.append(np.ones(2**20)); wait(0.02)
    """)
    assert notebook.value("callers") == []


def test_a_warning_that_was_shown_is_not_shown_again(notebook):
    cell = "import time, warnings, numpy as np\nkept = []\nfor _ in range(12):\n"
    reply = notebook.ok(cell + "    warnings.warn('old'); kept.append(np.ones(2**20)); time.sleep(0.02)")
    assert reply.stderr.count("UserWarning: old") == 1


@pytest.mark.kernel
def test_nothing_from_the_standard_library_is_imported_late():
    """A file of the same name in the notebook's folder would run, or be hidden from the notebook."""
    late = "advisor probes recording render shell.commands shell.output.show panel.feed".split()  # noqa: SIM905
    with Kernel() as kernel:
        kernel.ok(f"""
            import importlib, pkgutil, sys, jupyter_gpumem
            before = set(sys.modules)
            for module in pkgutil.walk_packages(jupyter_gpumem.__path__, "jupyter_gpumem."):
                if module.name.partition(".")[2].startswith(tuple({late})) and ".charts" not in module.name:
                    importlib.import_module(module.name)
            new = (set(sys.modules) - before) & sys.stdlib_module_names
        """)
        assert kernel.value("sorted(new)") == []


@pytest.mark.kernel
def test_in_a_terminal_a_warning_stays_out_of_a_redirected_file(tmp_path):
    (tmp_path / "work.py").write_text("""
import contextlib, time, numpy as np, psutil
get_ipython().run_line_magic("config", f"GpuMem.ram_limit = {psutil.Process().memory_info().rss + 300 * 2**20}")
from jupyter_gpumem.shell.extension import current
kept = []
with open("results.csv", "w") as file, contextlib.redirect_stdout(file):
    while not current().notices._early and len(kept) < 400:
        kept.append(np.ones(2**18)); print(len(kept)); time.sleep(0.02)
""")
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--ext=jupyter_gpumem"]
    done = subprocess.run(command, cwd=tmp_path, input="%run -i work.py\n", capture_output=True, text=True, check=True)
    assert "RAM is filling up" in done.stdout
    assert all(line.isdigit() for line in (tmp_path / "results.csv").read_text().splitlines())


@pytest.mark.kernel
def test_unloading_leaves_no_thread_handler_or_callback():
    state = """[
        sorted(it.name for it in threading.enumerate() if "gpumem" in it.name),
        [str(signal.getsignal(it)) for it in signal.valid_signals() if it != signal.SIGINT],
        {name: len(it) for name, it in get_ipython().events.callbacks.items()},
        len(get_ipython().input_transformers_cleanup), len(warnings.filters), gc.isenabled(), gc.get_threshold(),
    ]"""
    with Kernel(extension=False) as kernel:
        kernel.ok("import gc, signal, threading, time, warnings, numpy as np\ntotal, kept = 0, []")
        before = kernel.value(state)
        for cell in ("%load_ext jupyter_gpumem", f"%%gpumem\n{GROW}", "%unload_ext jupyter_gpumem"):
            kernel.ok(cell)
        assert kernel.value(state) == before


def test_a_subshell_that_trains_is_a_thread_like_any_other(notebook):
    def control(kind, **content):
        notebook.client.control_channel.send(notebook.client.session.msg(kind, content))
        return notebook.client.get_control_msg(timeout=120)["content"]

    if notebook.value("__import__('ipykernel').version_info[0]") < 7:
        pytest.skip("subshells came with ipykernel 7")
    notebook.ok("""
        import threading, torch
        inside, release, model = threading.Event(), threading.Event(), torch.nn.Linear(1024, 1024)
        loss = model(torch.ones(1024)).sum()
        loss.register_hook(lambda gradient: inside.set() or release.wait() and None);
    """)
    subshell = control("create_subshell_request")["subshell_id"]
    request = notebook.client.session.msg("execute_request", {"code": "loss.backward()", "silent": True})
    request["header"]["subshell_id"] = subshell
    notebook.client.shell_channel.send(request)
    try:
        shown = notebook.ok("inside.wait()\n%gpumem").shown
    finally:
        notebook.ok("release.set()")
        control("delete_subshell_request", subshell_id=subshell)
    assert "Another thread was training" in shown and "model" in shown
