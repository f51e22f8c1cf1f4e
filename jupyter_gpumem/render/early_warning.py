"""The words of the warning that a running cell is filling its memory."""

from __future__ import annotations

from dataclasses import replace

from jupyter_gpumem.model.masking import masked_line, short_path
from jupyter_gpumem.model.report import RAM, EarlyWarning, Location
from jupyter_gpumem.model.sizes import device_label, format_size
from jupyter_gpumem.render.wording.phrases import where

_INTERRUPT = (
    "Unless it ends before then, interrupt the cell: when RAM runs out, the kernel can die with all your variables."
)


def early_warning_sentence(warning: EarlyWarning) -> str:
    """The caller has to mask the holder's path in it."""
    limit = format_size(warning.limit)
    if warning.seconds_left:
        outlook = f"At this rate the limit of {limit} is reached in about {_duration(warning.seconds_left)}."
    else:
        outlook = f"It has reached the limit of {limit}."
    return f"{device_label(warning.device)} is filling up: {_what_grows(warning)}. {outlook}"


def advice(warning: EarlyWarning) -> str:
    """None is needed for a GPU, which only raises an error when it runs out."""
    return _INTERRUPT if warning.device == RAM else ""


def code_line(warning: EarlyWarning) -> str:
    """Masked. Empty if the warning names no line."""
    location = warning.line.location if warning.line else warning.running
    return masked_line(location.text) if location and location.text else ""


def _what_grows(warning: EarlyWarning) -> str:
    rate = f"about {format_size(warning.bytes_per_second)} a second"
    if warning.holder:
        return f"`{warning.holder}` grows by {rate}"
    if line := warning.line:
        return f"{_place(line.location)} takes {rate}" + (f", inside `{line.call}`" if line.call else "")
    subject = "child processes, such as a DataLoader's workers, take" if warning.is_in_children else "this cell takes"
    return f"{subject} {rate}" + (f", while {_place(warning.running)} runs" if warning.running else "")


def _place(location: Location) -> str:
    return where(replace(location, file=location.file and short_path(location.file)))


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
