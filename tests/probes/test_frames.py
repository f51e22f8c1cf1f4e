"""A frame that a scan has read frees its variables at the same moment as one that it has not."""

import sys
import weakref
from contextlib import suppress

import pytest

from jupyter_gpumem.probes.frames import locals_of
from tests.support.scanning import mebibytes


class Chunk:
    def __init__(self, references):
        self.data = b"x" * 2**22
        references.append(weakref.ref(self))


class Pause:
    def __await__(self):
        yield


def generator(references, on_the_way):
    chunk = Chunk(references)
    on_the_way(sys._getframe())
    yield
    del chunk
    yield


def outer_generator(references, on_the_way):
    yield from generator(references, on_the_way)


def generator_with_a_closure(references, on_the_way):
    chunk = Chunk(references)
    on_the_way(sys._getframe())
    yield (lambda: len(chunk.data))()
    chunk = None
    yield


def generator_with_a_kept_error(references, on_the_way):
    chunk = Chunk(references)
    on_the_way(sys._getframe())
    try:
        raise ValueError
    except ValueError as error:
        references.append(error)
    yield
    del chunk
    yield


async def coroutine(references, on_the_way):
    chunk = Chunk(references)
    on_the_way(sys._getframe())
    await Pause()
    del chunk
    await Pause()


async def async_generator(references, on_the_way):
    chunk = Chunk(references)
    on_the_way(sys._getframe())
    yield
    del chunk
    yield


def advance(waiting):
    with suppress(StopIteration):
        (waiting.asend(None) if hasattr(waiting, "asend") else waiting).send(None)


def read_under_a_debugger(frame):
    locals_of(frame)
    frame.f_trace = lambda *event: None


WAITING = [
    generator,
    outer_generator,
    generator_with_a_closure,
    generator_with_a_kept_error,
    coroutine,
    async_generator,
]


@pytest.mark.parametrize("on_the_way", [id, locals_of, read_under_a_debugger])
@pytest.mark.parametrize("start", WAITING)
def test_a_frame_that_waits_is_sized_and_pins_nothing(start, on_the_way):
    references = []
    waiting = start(references, on_the_way)
    advance(waiting)
    assert mebibytes(waiting=waiting, references=references) == pytest.approx(4, abs=0.1)
    advance(waiting)
    assert references[0]() is None


def test_the_names_of_a_waiting_frame_can_be_read_after_a_debugger_has_been_in_it():
    references = []
    waiting = generator(references, read_under_a_debugger)
    advance(waiting)
    assert "chunk" in locals_of(waiting.gi_frame)
    advance(waiting)
    assert references[0]() is None


def test_a_failed_frame_is_sized_and_can_still_be_cleared():
    def fail(references):
        chunk = Chunk(references)
        locals_of(sys._getframe())
        raise ValueError(len(chunk.data))

    references = []
    with pytest.raises(ValueError, match="4194304") as caught:
        fail(references)
    traceback = caught.tb.tb_next
    assert mebibytes(traceback=traceback) == pytest.approx(4, abs=0.1)
    traceback.tb_frame.clear()
    assert references[0]() is None
