"""One kernel that runs a notebook's cells with the extension loaded."""

from __future__ import annotations

import json
import logging
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager, NoSuchKernel
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbclient.util import run_sync
from nbformat.v4 import new_code_cell, new_notebook

from jupyter_gpumem.cli.errors import CannotRun
from jupyter_gpumem.cli.reading import NotebookFile
from jupyter_gpumem.model.crash import Crash
from jupyter_gpumem.model.report import Cell, Report
from jupyter_gpumem.recording.journal.folder import FOLDER_VARIABLE, Folder

# As expressions beside a silent request, these take no execution count and leave no name behind.
_LOAD = "__import__('IPython').get_ipython().extension_manager.load_extension('jupyter_gpumem')"
# The report goes through a file, since a notebook may change how IPython prints an expression's value.
_REPORT = "__import__('json').dumps(__import__('jupyter_gpumem').last_report().to_dict())"
_SAVE = "__import__('pathlib').Path({path!a}).write_text({text})"
# What `python script.py` sets. The kernel's own `sys.argv` has options that the script's parser would refuse.
_AS_SCRIPT = "__import__('IPython').get_ipython().push({{'__file__': {path!a}}}, interactive=False)"
_ARGUMENTS = "setattr(__import__('sys'), 'argv', [{path!a}])"
# The kernel then ends as any Python program does. A request to shut down would interrupt and kill its children.
_EXIT = "__import__('IPython').get_ipython().ask_exit()"
_QUIET_WAIT_S, _POLL_S = 5, 0.02
_JOURNALS = "journals"
_MOST_STARTS = 4
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True, kw_only=True)
class CellResult:
    """How the run of one cell ended."""

    report: Report | None = None  # None if the cell unloaded the extension
    error: str | None = None  # in one line, unless the cell is tagged as one that raises
    traceback: str = ""
    death: str | None = None  # how the kernel ended, if it did
    crash: Crash | None = None
    has_exited: bool = False  # with `sys.exit(0)`
    has_raised: bool = False  # also if it is tagged as one that raises


class Session:
    def __init__(self, client: NotebookClient, scratch: Path) -> None:
        self._client, self._journals, self._report_file = client, scratch / _JOURNALS, scratch / "report.json"
        self._process = getattr(getattr(client.km, "provisioner", None), "process", None)

    def run(self, index: int) -> CellResult:
        cell = self._client.nb.cells[index]
        error, traceback = None, ""
        try:
            self.load()  # again for each cell, since one may have unloaded it
            try:
                self._client.execute_cell(cell, index)
            except CellExecutionError as failure:
                error = f"{failure.ename}: {failure.evalue}".strip(": \n").splitlines()[0]
                shown = (line for output in cell.outputs if output.output_type == "error" for line in output.traceback)
                traceback = _COLOURS.sub("", "\n".join(shown))
                if failure.ename == "SystemExit" and failure.evalue in ("0", "", "None", "False"):
                    return CellResult(report=self._report(cell.execution_count), has_exited=True)
            has_raised = error is not None or any(output.output_type == "error" for output in cell.outputs)
            return CellResult(
                report=self._report(cell.execution_count), error=error, traceback=traceback, has_raised=has_raised
            )
        except DeadKernelError:
            crash = Folder(self._journals).last_crash()
            report = crash.report if crash else Report(Cell(index + 1, status="killed"), {})
            report = replace(report, cell=replace(report.cell, source=cell.source))
            return CellResult(report=report, death=self._ending(), crash=crash)

    def load(self) -> None:
        if (answer := self._evaluate(_LOAD))["status"] != "ok":
            raise CannotRun(
                f"the kernel cannot load jupyter_gpumem ({answer.get('ename')}: {answer.get('evalue')}). "
                "Install jupyter-gpumem in the kernel's environment, or choose another with --kernel."
            )

    def set_up_as(self, path: Path) -> None:
        self._evaluate(_ARGUMENTS.format(path=str(path)))
        if path.suffix.lower() == ".py":
            self._evaluate(_AS_SCRIPT.format(path=str(path)))

    def finish(self, say: Callable[[str], None], max_wait_s: float) -> None:
        """Waits for all that Python waits for: threads, executors, multiprocessing's children and `atexit` handlers."""
        with suppress(DeadKernelError):
            if not self._is_alive() or self._evaluate(_EXIT)["status"] != "ok":
                return
        if self._ends_within(min(_QUIET_WAIT_S, max_wait_s)):
            return
        if max_wait_s > _QUIET_WAIT_S:
            say(
                "The cells are done. Waiting, as Python does, for the notebook's threads, child processes and exit "
                "handlers. --max-wait SECONDS limits this."
            )
        if not self._ends_within(max_wait_s - _QUIET_WAIT_S):
            say(f"The notebook was still at work after --max-wait {max_wait_s:g}, and is ended now.")

    def has_ended_cleanly(self) -> bool:
        return self._process is not None and self._process.poll() == 0

    def _ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._is_alive():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_S)
        return True

    def _is_alive(self) -> bool:
        manager: Any = self._client.km
        return bool(run_sync(manager.is_alive)())

    def _report(self, count: int | None) -> Report | None:
        file = self._report_file
        if self._evaluate(_SAVE.format(path=str(file), text=_REPORT))["status"] != "ok":
            return None
        try:
            report = Report.from_dict(json.loads(file.read_bytes()))
        except (ValueError, OSError) as error:
            raise CannotRun(f"the kernel's report of cell [{count}] cannot be read: {error}") from None
        return report if report.cell.execution_count == count else None

    def _evaluate(self, expression: str) -> dict[str, Any]:
        assert self._client.kc is not None
        while True:
            request = self._client.kc.execute("", silent=True, user_expressions={"value": expression})
            reply = self._client.wait_for_reply(request)
            # For a moment after an error, the kernel turns requests away.
            if reply and reply["content"]["status"] != "aborted":
                return dict(reply["content"].get("user_expressions", {}).get("value", {"status": "error"}))

    def _ending(self) -> str:
        code = self._process.poll() if self._process else None
        if code is not None and code < 0:
            with suppress(ValueError):
                return f"was killed by {signal.Signals(-code).name}"
        return "died" if code is None else f"exited with status {code}"


@contextmanager
def start(
    notebook: NotebookFile, kernel: str | None, say: Callable[[str], None], max_wait_s: float
) -> Iterator[Session]:
    """In the notebook's folder, as Jupyter does, and with a journal folder that no other kernel sees."""
    quiet = logging.Logger("jupyter gpumem")  # every failure is told in our own line
    quiet.addHandler(logging.NullHandler())
    new_manager = _manager(kernel, notebook.kernel, say, quiet)
    with ExitStack() as stack:
        # Jupyter picks the kernel's ports before the kernel binds them, and another program can take one in between.
        for tries_left in reversed(range(_MOST_STARTS)):
            try:
                session = stack.enter_context(_started(notebook, new_manager(), quiet))
                break
            except CannotRun as failure:
                if not tries_left or "ZMQError" not in str(failure):
                    raise
        yield session
        session.finish(say, max_wait_s)


@contextmanager
def _started(notebook: NotebookFile, manager: Any, quiet: logging.Logger) -> Iterator[Session]:
    cells = [
        new_code_cell(cell.source, metadata={"tags": sorted(set(cell.tags) & {"raises-exception"})})
        for cell in notebook.cells
    ]
    client = NotebookClient(
        new_notebook(cells=cells), manager, log=quiet, shell_timeout_interval=1, startup_timeout=180
    )
    with tempfile.TemporaryDirectory(prefix="jupyter-gpumem-") as scratch, tempfile.TemporaryFile() as log:
        path = notebook.path.absolute()
        environment = {**os.environ, FOLDER_VARIABLE: os.path.join(scratch, _JOURNALS), "JPY_SESSION_NAME": str(path)}
        session = None
        try:
            try:
                client.start_new_kernel(cwd=str(path.parent), env=environment, stdout=log, stderr=log)
                client.start_new_kernel_client()
                session = Session(client, Path(scratch))
                session.load()
                session.set_up_as(path)
            except (OSError, RuntimeError) as error:
                log.seek(0)
                lines = log.read(2**16).decode(errors="replace").strip().splitlines()
                raise CannotRun(f"the kernel did not start: {lines[-1] if lines else error}") from None
            yield session
        except KeyboardInterrupt:
            logging.getLogger("asyncio").disabled = True  # it would list nbclient's abandoned tasks
            raise
        finally:
            if client.kc is not None:
                client.kc.stop_channels()
            if session is not None and session.has_ended_cleanly():  # what it started with `Popen` goes on
                run_sync(manager.cleanup_resources)()
            elif manager.has_kernel:
                run_sync(manager.shutdown_kernel)(now=True)


def _manager(
    chosen: str | None, named: str | None, say: Callable[[str], None], log: logging.Logger
) -> Callable[[], Any]:
    specs = KernelSpecManager(log=log)
    if name := chosen or named:
        try:
            specs.get_kernel_spec(name)
            return partial(AsyncKernelManager, kernel_name=name, kernel_spec_manager=specs, log=log)
        except NoSuchKernel:
            if chosen:
                installed = ", ".join(sorted(specs.find_kernel_specs())) or "none"
                raise CannotRun(f"there is no kernel {name!r}. Installed: {installed}.") from None
            say(f"The notebook's kernel {name!r} is not installed here, so it runs on {sys.executable}.")
        except (OSError, ValueError) as error:
            raise CannotRun(f"the kernel {name!r} has a broken kernel.json: {error}") from None
    return partial(AsyncKernelManager, kernel_spec_manager=_ThisPython(log=log), log=log)


class _ThisPython(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        return KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"], language="python"
        )
