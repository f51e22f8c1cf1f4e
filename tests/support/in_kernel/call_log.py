"""Logs all that the extension's `Diagnosis` is given. `_take_calls()` gives the calls so far, as JSON values."""

import builtins
import dataclasses

from jupyter_gpumem.recording.diagnosis import Diagnosis
from jupyter_gpumem.recording.sources import Sources

calls = []


def log(owner, name):
    method = getattr(owner, name)

    def logged(self, *arguments):
        options = dataclasses.replace(self.options) if owner is Diagnosis else None
        calls.append((name, options, arguments))
        return method(self, *arguments)

    setattr(owner, name, logged)


def plain(value):
    """Each record has its class under "", and only the fields that differ from their defaults."""
    if dataclasses.is_dataclass(value):
        fields = (it.name for it in dataclasses.fields(value) if getattr(value, it.name) != it.default)
        return {"": type(value).__name__, **{name: plain(getattr(value, name)) for name in fields}}
    if hasattr(value, "_fields"):
        return {"": type(value).__name__, **value._asdict()}
    if isinstance(value, dict):
        return {"": "dict", "items": plain(list(value.items()))}
    if isinstance(value, (set, frozenset)):
        return {"": "frozenset", "items": sorted(value)}
    return [plain(it) for it in value] if isinstance(value, (list, tuple)) else value


def take_calls():
    taken, calls[:] = plain(calls), []
    return taken


log(Sources, "add")
log(Sources, "stop")
for name in ("begin_cell", "during_cell", "after_cell", "after_failed_scan", "of_workers"):
    log(Diagnosis, name)
builtins._take_calls = take_calls
