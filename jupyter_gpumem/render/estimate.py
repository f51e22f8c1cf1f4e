"""A prediction as text and as HTML. Both carry the same facts."""

from __future__ import annotations

import re
from html import escape

from jupyter_gpumem.model.estimate import Prediction
from jupyter_gpumem.model.sizes import format_size, on_device

_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "optimizer": "the optimizer's step"}
_VERDICTS = {True: "fits", False: "does not fit", None: ""}
_COLOURS = {"fits": "var(--jp-success-color1,#388e3c)", "does not fit": "var(--jp-error-color1,#d32f2f)"}
_CELL = "padding:2px 12px 2px 0;vertical-align:top;background:none;text-align:"


def headline(prediction: Prediction) -> str:
    sizes = ", ".join(f"{name}={value}" for name, value in prediction.sizes.items())
    where = "on a GPU" if prediction.device == "cuda" else on_device(prediction.device)
    line = f"One step{f' at {sizes}' if sizes else ''} peaks at about {format_size(prediction.peak_bytes)} {where}."
    if prediction.budget:
        line += (
            f" It {_VERDICTS[prediction.fits] or 'may or may not fit'} in {format_size(prediction.budget.limit_bytes)}."
        )
    if prediction.largest_batch is not None:
        largest = prediction.largest_batch
        line += f" The largest batch that fits is {largest}." if largest else " Not even a batch of 1 fits."
    return line


def _parts(prediction: Prediction) -> list[list[str]]:
    parts, peak = prediction.breakdown, max(1, prediction.peak_bytes)
    largest = [
        (f"\u2003from {item.operation} {list(item.shape) or ''}".rstrip(), item.bytes)
        for item in prediction.activations[:3]
        if item.bytes > peak / 50
    ]
    rows = [
        ("Parameters", parts.parameters),
        ("Gradients", parts.gradients),
        ("Optimizer", parts.optimizer),
        ("Activations", parts.activations),
        *largest,
        ("Scratch and buffers", parts.other),
    ]
    head = [f"At the peak, in {_PHASES[prediction.phase]}", "Size", "Share"]
    return [head, *([name, format_size(size), f"{size / peak:.0%}"] for name, size in rows if size)]


def _ways(prediction: Prediction) -> list[list[str]]:
    rows = [["Way out", "Peak", "", "How"]]
    for way in prediction.ways:
        helps = way.peak_bytes is None or way.peak_bytes < 0.99 * prediction.peak_bytes
        how = way.how if helps else "It does not lower this peak."
        rows.append([way.title, format_size(way.peak_bytes), _VERDICTS[way.fits], how])
    return rows if prediction.ways else []


def _notes(prediction: Prediction) -> list[str]:
    notes = list(prediction.notes)
    if budget := prediction.budget:
        notes.append(f"The step can have {format_size(budget.usable_bytes)} ({budget.source}).")
        if prediction.fits is False and prediction.peak_bytes <= budget.usable_bytes:
            notes.append("The peak is below that, but leaves too little for the gaps between tensors.")
    if prediction.measured:
        notes.append("Extrapolated from small real runs.")
    return notes


def as_text(prediction: Prediction) -> str:
    lines = [headline(prediction)]
    for rows in filter(None, (_parts(prediction), _ways(prediction))):
        width = max(len(row[0]) for row in rows)
        lines.append("")
        for number, (name, size, remark, *how) in enumerate(rows):
            lines.append(f"{name:{width}}  {size:>9}  {remark:>5}".rstrip())
            lines += [f"    {text}" for text in how if number]
    return "\n".join([*lines, "", *_notes(prediction)]).rstrip()


def _marked_up(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _table(rows: list[list[str]]) -> str:
    body = ""
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        body += "<tr style='background:none'>"
        for column, text in enumerate(row):
            style = _CELL + ("right" if column in (1, 2) else "left") + (";white-space:nowrap" if column < 3 else "")
            colour = f";color:{_COLOURS[text]}" if text in _COLOURS else ""
            body += f"<{tag} style='{style};max-width:none{colour}'>{_marked_up(text)}</{tag}>"
        body += "</tr>"
    return f"<table style='margin:8px 0;border-collapse:collapse;table-layout:auto'>{body}</table>" if rows else ""


def as_html(prediction: Prediction) -> str:
    return (
        f"<div class='gpumem-estimate'><div><b>{escape(headline(prediction))}</b></div>"
        f"{_table(_parts(prediction))}{_table(_ways(prediction))}"
        f"<div style='opacity:.75'>{_marked_up(' '.join(_notes(prediction)))}</div></div>"
    )
