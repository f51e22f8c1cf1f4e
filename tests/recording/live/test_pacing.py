"""How often the counters are read, on a clock that the test moves."""

import pytest

from jupyter_gpumem.probes.counters.reading import Reading
from jupyter_gpumem.recording import span as span_module
from jupyter_gpumem.recording.live.pacing import Pacer
from jupyter_gpumem.recording.span import Span
from tests.support.kernel import MIB


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def waits(monkeypatch):
    """The moment and the wait of each sample, over ten seconds of a cell that uses `level_at(seconds)` MiB."""
    monkeypatch.setattr(span_module, "clock", clock := Clock())

    def play(level_at, thorough=False):
        span = Span({"ram": Reading(0)})
        pacer, found = Pacer(span, 32 * MIB, thorough=thorough), []
        while clock.now < 10:
            span.add({"ram": Reading(round(level_at(clock.now) * MIB))})
            found.append((clock.now, pacer.wait_s))
            clock.now += pacer.wait_s
        return found

    return play


@pytest.mark.parametrize("level_at", [lambda s: 0, lambda s: 100 * min(0.5, s * 7.3 % 1)], ids=["flat", "steps"])
def test_a_cell_that_reaches_no_new_high_is_read_four_times_a_second(waits, level_at):
    assert {wait for at, wait in waits(level_at) if at > 2} == {0.25}


def test_growth_after_a_calm_spell_is_followed_closely_again(waits):
    assert max(wait for at, wait in waits(lambda s: 200 * max(0, s - 5)) if at > 5.25) == 0.01


def test_a_cell_whose_report_was_asked_for_is_never_left_alone_for_long(waits):
    assert max(wait for _, wait in waits(lambda s: 0, thorough=True)) == 0.06
