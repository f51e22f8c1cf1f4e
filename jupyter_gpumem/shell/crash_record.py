"""Keeps this kernel's journal while the `journal` setting is on, and tells once how the last kernel died."""

from __future__ import annotations

import atexit
import os
from typing import Any

from jupyter_gpumem.model.crash import Crash
from jupyter_gpumem.model.masking import short_path
from jupyter_gpumem.model.report import Report
from jupyter_gpumem.recording.journal.folder import FOLDER_VARIABLE, Folder, default_path, notebook_key
from jupyter_gpumem.recording.journal.writer import Writer
from jupyter_gpumem.recording.recorder import Event, Recorder
from jupyter_gpumem.shell.ipython_compat import notebook_name, starting_folder
from jupyter_gpumem.shell.settings import GpuMem


class CrashRecord:
    def __init__(self, shell: Any, recorder: Recorder, settings: GpuMem) -> None:
        self._shell, self._recorder, self._settings = shell, recorder, settings
        self._writer: Writer | None = None
        self._has_tried = self._has_asked = False
        self._news: Crash | None = None
        self._pid = os.getpid()
        recorder.subscribe(self._on_event)
        recorder.on_sample(self._on_sample)
        settings.observe(self._on_switch, "journal")

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._writer is not None:
            self._writer.close()
        self._writer = None

    def news(self) -> Crash | None:
        """The last kernel's crash, for a panel. If a panel asks before any cell has run, the cell does not tell it."""
        if not (self._has_tried or self._has_asked) and self._settings.journal:
            self._has_asked = True
            self._news = _folder_of(self._shell).take_news(leaves_damaged=True)[0]
        return self._news

    def forget_news(self) -> None:
        self._news = None

    def _on_switch(self, change: Any) -> None:
        self.close()
        self._has_tried = False

    def _on_sample(self) -> None:
        if (writer := self._writer) is not None:
            writer.on_sample()

    def _on_event(self, event: Event) -> None:
        # It waits for a cell, since an extension that a config file loads has nowhere to show anything.
        if event == "start" and self._settings.journal and not self._has_tried and os.getpid() == self._pid:
            self._has_tried = True
            self._open()
        if (writer := self._writer) is not None:
            writer.on_event(event)
            if event == "finish" and writer.failure:
                self.close()
                _tell_of(writer.failure)

    def _open(self) -> None:
        folder = _folder_of(self._shell)
        try:
            self._writer = Writer(self._recorder, folder.create())
            atexit.register(self.close)
        except OSError as error:
            _tell_of(error)
        folder.prune()
        crash, problem = folder.take_news()
        if crash is not None:
            self._news = crash
            from jupyter_gpumem.render.crash import crash_html, crash_text
            from jupyter_gpumem.shell.output.show import show

            lead = "The last kernel" if notebook_name(self._shell) else "The last kernel in this folder"
            show(crash_text(crash, lead), crash_html(crash, lead))
        elif problem is not None:
            _say(f"jupyter-gpumem: {problem}")


def last_crash(shell: Any) -> Report | None:
    crash = _folder_of(shell).last_crash()
    return crash.report if crash else None


def _folder_of(shell: Any) -> Folder:
    return Folder(default_path(), notebook_key(starting_folder(shell), notebook_name(shell)))


def _tell_of(error: OSError) -> None:
    cause = f"the folder `{short_path(default_path())}` cannot be written ({error.strerror or error})"
    _say(f"jupyter-gpumem keeps no crash record, because {cause}. Set `{FOLDER_VARIABLE}` to another folder.")


def _say(line: str) -> None:
    from jupyter_gpumem.shell.output.show import show_lines

    show_lines(line)
