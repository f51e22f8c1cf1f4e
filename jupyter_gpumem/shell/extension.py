"""Connects the recorder to one IPython shell."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import Any

import IPython
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand
from traitlets import TraitError
from traitlets.config import Config

from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.panel.panels import Panels
from jupyter_gpumem.probes.failures import status_of
from jupyter_gpumem.probes.frames import locals_of
from jupyter_gpumem.probes.frameworks.torch.access import loaded_torch
from jupyter_gpumem.recording.recorder import Recorder
from jupyter_gpumem.recording.snapshots.roots import Workspace
from jupyter_gpumem.shell import cell_magic, pins
from jupyter_gpumem.shell.completion import add_completion
from jupyter_gpumem.shell.crash_record import CrashRecord
from jupyter_gpumem.shell.notices import Notices
from jupyter_gpumem.shell.settings import GpuMem

_COUNTER_LEAD = int(IPython.version_info >= (9, 8))  # from then on, the counter moves before the cell runs

_current: Extension | None = None


def current() -> Extension | None:
    return _current


def load(shell: Any) -> None:
    global _current
    if _current is None:
        _current = Extension(shell)
        _current.load()


def unload() -> None:
    global _current
    extension, _current = _current, None
    if extension is not None:
        extension.unload()


class Extension:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.settings = _settings(shell)
        workspace = Workspace(
            shell.user_ns, shell.user_ns_hidden, partial(pins.outputs, shell), partial(pins.errors, shell)
        )
        self.recorder = Recorder(workspace, self.settings.options)
        self.panels = Panels(shell, self.recorder)
        self._cleanup = ExitStack()
        self._thread: int | None = None  # of the running cell; a subshell's cells run beside it on another
        self._arguments: str | None = None  # of the running cell's `%%gpumem`, if it has one
        self.notices = Notices()

    def load(self) -> None:
        shell = self.shell
        self.on_unload(self.recorder.close)
        for event, callback in (("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)):
            shell.events.register(event, callback)
            self.on_unload(partial(shell.events.unregister, event, callback))
        for collection, item in (
            (shell.input_transformers_cleanup, cell_magic.strip_magic),
            (shell.configurables, self.settings),
        ):
            collection.append(item)
            self.on_unload(partial(collection.remove, item))
        self._register_magic()
        add_completion(self)
        self.on_unload(CrashRecord(shell, self.recorder, self.settings).close)
        self.recorder.subscribe(self._on_event)
        with self.recorder.contained("Reading the earlier cells"):
            self._catch_up()
        self.on_unload(self.panels.close)
        with self.recorder.contained("Connecting to the sidebar"):
            self.panels.sidebars.connect()

    def unload(self) -> None:
        self._cleanup.close()

    def on_unload(self, callback: Callable[[], object]) -> None:
        def attempt() -> None:
            with suppress(ValueError, KeyError):  # the user has already removed it
                callback()

        self._cleanup.callback(attempt)

    def _register_magic(self) -> None:
        def gpumem(line: str, cell: str | None = None) -> None:
            """Show what holds GPU memory and RAM, and how to get it back.

            %%gpumem       as a cell's first line: that cell's report
            %gpumem        memory now, its largest holders and the open findings
            %gpumem help   all commands
            """
            if cell is None:
                from jupyter_gpumem.shell.commands import run_command

                run_command(self, line)
            else:  # only `run_cell_magic` gets here, since the line is stripped from a typed cell
                self.shell.run_cell(f"%%gpumem {line}\n{cell}")

        # Braces and dollar signs in a file name are not for IPython to expand.
        self.shell.register_magic_function(no_var_expand(gpumem), "line_cell")
        for table in self.shell.magics_manager.magics.values():
            self.on_unload(partial(table.pop, "gpumem"))

    def _catch_up(self) -> None:
        """Learn the cells that ran before we were loaded, and tell of any damage that they did."""
        history = self.shell.history_manager.input_hist_raw if self.shell.history_manager else []
        frame = _running_cell_frame()
        info = getattr(locals_of(frame).get("result"), "info", None) if frame else None
        is_recorded = info is not None and info.store_history and not info.silent
        for count, source in enumerate(history[:-1] if is_recorded else history):
            if count and source:
                self.recorder.workspace.sources.add(Code(source, count))
        if is_recorded:  # the cell that loads us may go on to do more
            self._start(info)
        torch, errors = loaded_torch(), pins.errors(self.shell)
        ran_out = bool(errors) and status_of(errors[0]) == "oom"
        if ran_out or (torch and torch.graph_clock() != 0):
            self.notices.after_cell(self.recorder.inspect(), now=True)

    def _before_cell(self, info: Any) -> None:
        with self.recorder.contained("Recording"):
            arguments, run = cell_magic.arguments(info.raw_cell), self.recorder.run
            if run is not None and (self._thread != threading.get_ident() or _running_cell_frame()):
                if arguments is not None:  # a cell that another one runs is part of that one
                    run.thorough, self._arguments = True, arguments
            elif info.store_history or arguments is not None:
                self._start(info)

    def _start(self, info: Any) -> None:
        self._thread, self._arguments = threading.get_ident(), cell_magic.arguments(info.raw_cell)
        count = self.shell.execution_count - _COUNTER_LEAD if info.store_history else None
        self.recorder.start(Code(info.raw_cell, count, getattr(info, "cell_id", None)), self._arguments is not None)

    def _after_cell(self, result: Any) -> None:
        with self.recorder.contained("Recording"):
            if self._thread != threading.get_ident() or _running_cell_frame():
                return
            errors = [getattr(result, name, None) for name in ("error_in_exec", "error_before_exec")]
            report = self.recorder.finish(next((it for it in errors if it is not None), None))
            if report is None:  # a blank cell ends without having started
                return
            if self._arguments:
                print(
                    f"%%gpumem takes no options, so it ran the cell and ignored {self._arguments!r}.", file=sys.stderr
                )
            self.notices.after_cell(report, asked=self._arguments is not None)

    def _on_event(self, event: str) -> None:
        if event == "scan" and self.recorder.run and self.recorder.run.early_warning:
            self.notices.warn_early(self.recorder.run.early_warning)


def _running_cell_frame() -> FrameType | None:
    """The frame in which IPython is running a cell's code, if this call comes from inside one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not InteractiveShell.run_code.__code__:
        frame = frame.f_back
    return frame


def _settings(shell: Any) -> GpuMem:
    """A bad value in a config file costs one line and that one setting."""
    settings = GpuMem()
    for name, value in shell.config.GpuMem.items() if "GpuMem" in shell.config else ():
        try:
            settings.update_config(Config({"GpuMem": {name: value}}))
        except TraitError as error:
            print(error, file=sys.stderr)
    return settings
