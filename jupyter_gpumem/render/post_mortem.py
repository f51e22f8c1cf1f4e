"""The sentences below a cell that ran out of memory: what was asked for, what filled the device, and which is why."""

from __future__ import annotations

from jupyter_gpumem.model.report import RAM, OutOfMemory, Report, Usage
from jupyter_gpumem.model.sizes import format_size, on_device
from jupyter_gpumem.render.wording import NOT_SCANNED, holder_name, scan_failed, unaccounted, where

_CAUSES = {
    "leak": "The cause is a leak: memory that piles up.",
    "waste": "The cause is memory that was held, though this code did not need it there.",
    "variables": "The cause is variables that fill the memory, and that this cell does not read.",
    "step": "The cause is one step that is too large.",
    "model": "The cause is the size of the model.",
    "sample": "The cause is the size of one sample.",
    "result": "The cause is the request itself: one result is too large.",
    "cache": "The cause is a cache that grows with every token.",
    "outputs": "The cause is an evaluation that keeps all its outputs.",
    "fragmentation": "The cause is fragmentation.",
    "other-process": "The cause is another process on the same card.",
}
_PLANNED = ("step", "model", "cache")
_SHARES = {
    "parameters": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "data": "other data",
    "temporaries": "temporary results (since freed)",
}
_UNKNOWN = "The cause is unknown: no leak was found, and no model, step or result that is too large."
_FREE = "Run `%gpumem free` before you try again: the error keeps its variables alive."


def post_mortem(report: Report) -> list[str]:
    """Short paragraphs. There are none unless memory ran out."""
    failure = report.out_of_memory
    if failure is None:
        return []
    usage = report.memory.get(failure.device or "")
    doubt = "This error mostly means that memory ran out, but it can have other causes." * (not failure.is_certain)
    held = [f"{holder_name(it)} ({format_size(it.bytes)})" for it in report.holders if it.device == failure.device][:3]
    lost = ", ".join(f"`{it}`" for it in failure.only_in_traceback)
    is_in_fix = any(
        _FREE.split("`")[1] in (fix.run or "") for it in report.findings[:1] if it.cause for fix in it.fixes[:1]
    )
    paragraphs = (
        [_request(failure), doubt],
        [_in_use(failure, usage) if usage else "", f"The largest holders now: {', '.join(held)}." * bool(held)],
        [
            _cause(report, failure),
            f"Only the error's traceback holds {lost}. `%gpumem free` keeps such a model." * bool(lost),
            _FREE * (not is_in_fix),
        ],
        [
            f"To compare the ways to make it fit, run `{failure.plan}`"
            * bool(failure.plan and failure.cause in _PLANNED)
        ],
    )
    return [text for it in paragraphs if (text := " ".join(filter(None, it)))]


def _request(failure: OutOfMemory) -> str:
    size, device = failure.requested_bytes, f" {on_device(failure.device)}" if failure.device else ""
    text = f"A request for {format_size(size)} failed{device}" if size else f"Memory ran out{device}"
    text += f", in {failure.operation}" * bool(failure.operation)
    text += f" at {where(failure.location)}" if failure.location else ""
    if failure.shape is not None:
        text += f". It was for a result of shape {list(failure.shape)} and type {failure.dtype}"
    return f"{text}." if size or device else ""


def _in_use(failure: OutOfMemory, usage: Usage) -> str:
    limit = f" of {format_size(usage.limit)}" if usage.limit else ""
    if not (total := sum(failure.shares.values())):
        return f"{format_size(usage.metered)}{limit} is now in use."
    # Crumbs go to the rest, so that the sum stays true.
    shares = [(size, _SHARES[name]) for name, size in failure.shares.items() if name in _SHARES and 100 * size >= total]
    rest = total - sum(size for size, _ in shares)
    whose = "Python, its libraries and the rest" if failure.device == RAM else "the rest"
    parts = [f"{name} {format_size(size)}" for size, name in sorted(shares, reverse=True)]
    parts += [f"{whose} {format_size(rest)}"] * bool(rest)
    return f"{format_size(total)}{limit} was in use: {' + '.join(parts)}."


def _cause(report: Report, failure: OutOfMemory) -> str:
    if scan_failed(report):
        return NOT_SCANNED
    if failure.cause in _CAUSES:
        return _CAUSES[failure.cause]
    usage = report.memory.get(failure.device or "")
    held = sum(it.bytes for it in report.holders if it.device == failure.device)
    if usage and usage.limit and (failure.requested_bytes or 0) > usage.limit:
        return "The request is larger than all of that memory, so freeing some cannot help. Work on smaller pieces."
    has_warning = any(it.severity == "warning" for it in report.findings)
    unknown = _UNKNOWN if usage and not has_warning else "The cause is unknown."
    if usage and usage.limit and 2 * held > usage.limit:
        return (
            f"{unknown} Your variables fill most of the memory, so delete those that you no longer need."
            " `%gpumem unused` helps to find them."
        )
    return " ".join(filter(None, [unknown, unaccounted(report, failure.device)]))
