"""Records a `with` block as if it were a cell."""

from __future__ import annotations

import sys
from dataclasses import replace
from itertools import dropwhile
from types import FrameType, TracebackType

from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.report import Finding, Report
from jupyter_gpumem.probes.frames import Stack, running_stack
from jupyter_gpumem.probes.user_code import is_ours, is_user_file
from jupyter_gpumem.recording.options import Options
from jupyter_gpumem.recording.recorder import Recorder
from jupyter_gpumem.recording.snapshots.roots import Workspace
from jupyter_gpumem.recording.sources import Sources, file_code

_WORKER_ENTRIES = ("_bootstrap", "_run_as_rank")


class Watch:
    """A context manager. After its block, `report` tells what the block did to memory."""

    def __init__(self, options: Options, notebook: Workspace | None = None) -> None:
        self._options, self._notebook = options, notebook
        self._recorder: Recorder | None = None
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise RuntimeError("There is no report yet: it is made when the `with watch()` block ends.")
        return self._report

    def __enter__(self) -> Watch:
        if self._recorder is not None:
            raise RuntimeError("This watch is already running. Call `watch()` again for a block inside it.")
        workspace, code = _workspace(sys._getframe(1), self._notebook)
        outside = {(frame.f_code.co_filename, line) for frame, line in running_stack(sys._getframe(1))}
        self._report, self._recorder = None, Recorder(workspace, self._options)
        try:
            self._recorder.start(code, thorough=True, outside=outside)
        except BaseException:  # an interrupt, for one: `__exit__` will not be called
            self._recorder.close()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is None or recorder.run is None:
            return
        cell, report = recorder.run.cell(), None
        try:
            with recorder.contained("Recording"):
                report = recorder.finish(error)
        finally:
            recorder.close()
        report = report or Report(cell, {}, problems=("Recording failed, so its results are unknown.",))
        in_notebook = cell.execution_count is not None
        self._report = replace(
            report,
            cell=replace(report.cell, execution_count=None, id=None, source=None),
            findings=report.findings if in_notebook else tuple(map(_for_a_script, report.findings)),
        )


class _BlockWorkspace(Workspace):
    """The functions around a block are still running when it ends, and their locals are holders."""

    def enclosing(self) -> Stack:
        # Without our own frames: one that held itself would keep the user's objects until the next collection.
        return self.from_users_code(
            [entry for entry in running_stack(sys._getframe(1)) if not is_ours(entry[0].f_code.co_filename)]
        )

    def from_users_code(self, stack: list[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
        # A forked worker still has its parent's frames, and maybe a launcher of ours, above its own.
        forks = [at for at, (frame, _) in enumerate(stack) if frame.f_code.co_name in _WORKER_ENTRIES]
        if forks:
            stack = stack[forks[-1] + 1 :]
        stack = list(dropwhile(lambda entry: not self._is_users(entry[0]), stack))
        if stack and stack[0][0].f_globals is not self.namespace:
            # A fixture or a callback began the block, so the code in it need not be in a file that was read.
            file = stack[0][0].f_code.co_filename
            if all(code.file != file for code in self.sources.cells):
                self.sources.add(file_code(file))
        return stack

    def _is_users(self, frame: FrameType) -> bool:
        return frame.f_globals is self.namespace or is_user_file(frame.f_code.co_filename)


def _workspace(caller: FrameType, notebook: Workspace | None) -> tuple[Workspace, Code]:
    """Where to scan, and the code to read: the notebook's cells, or else the outermost of the user's running files."""
    if notebook is not None and notebook.sources.cells:
        sources = Sources()
        *earlier, latest = notebook.sources.cells
        sources.cells.extend(earlier)
        workspace = _BlockWorkspace(
            notebook.namespace,
            hidden=notebook.hidden,
            outputs=notebook.outputs,
            errors=notebook.errors,
            sources=sources,
        )
        return workspace, latest
    frames = [frame for frame, _ in running_stack(caller)]
    top = next((frame for frame in frames if is_user_file(frame.f_code.co_filename)), caller)
    if is_ours(top.f_code.co_filename):  # a worker that we launched, before the user's function is called
        return _BlockWorkspace({}), Code("")
    return _BlockWorkspace(top.f_globals), file_code(top.f_code.co_filename)


def _for_a_script(finding: Finding) -> Finding:
    """A script is simply run again, so it has no names to release and no magic to run."""
    return replace(finding, fixes=tuple(replace(fix, run=None, release=(), rerun=()) for fix in finding.fixes))
