"""Reads the `map` and `filter` of Hugging Face's `datasets`."""

from __future__ import annotations

from dataclasses import replace
from types import FunctionType

from jupyter_gpumem.model.facts.jobs import Facts
from jupyter_gpumem.model.facts.tasks import DatasetMap
from jupyter_gpumem.probes.frames import Stack, locals_in, locals_of
from jupyter_gpumem.probes.scan.reader import Describer, Reader

_PACKAGE = "datasets"
_MODULE = f"{_PACKAGE}.arrow_dataset"  # many projects have a `datasets` of their own
_DEFAULT_WRITER_BATCH = 1000


class DatasetsReader(Reader):
    def read_failure(self, facts: Facts, stack: Stack, describer: Describer) -> Facts:
        """With `num_proc` the error comes from a worker, and only the outer call has a frame."""
        frames = (frame for frame, _ in stack if frame.f_globals.get("__name__") == _MODULE)
        frame = next((frame for frame in frames if frame.f_code.co_name in ("map", "filter")), None)
        if frame is None:
            return facts
        call, loop = locals_of(frame), locals_in(stack, _PACKAGE, "_map_single")
        function, writer_batch = call.get("function"), call.get("writer_batch_size")
        writer_batch = writer_batch if type(writer_batch) is int and writer_batch > 0 else _DEFAULT_WRITER_BATCH
        # The writer is emptied as the error comes up. In batches, `i` is a list, and each batch is written at once.
        last_row = loop.get("i")
        task = DatasetMap(
            method=frame.f_code.co_name,
            function=function.__name__ if type(function) is FunctionType else "",
            batch=_batch(call, describer) if call.get("batched") is True else None,
            waiting=last_row % writer_batch + 1 if type(last_row) is int else 0,
            writer_batch=writer_batch,
        )
        return replace(facts, tasks=(*facts.tasks, task))


def _batch(call: dict[str, object], describer: Describer) -> int | None:
    """A size of None or less than 1 stands for all rows."""
    size, rows = call.get("batch_size"), describer.length(call.get("self"))
    if type(size) is not int or size < 1:
        return rows
    return min(size, rows or size)


READER = DatasetsReader
