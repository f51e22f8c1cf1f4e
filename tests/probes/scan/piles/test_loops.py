"""Each version of Python compiles a loop in its own way."""

import contextlib

import pytest

from jupyter_gpumem.probes.scan.piles.loops import failed_offsets, is_making_a_list, loop_variables


def step(value):
    if value == 2:
        raise MemoryError
    return value


def steps():
    for value in range(4):
        yield step(value)


def frames_of(function):
    with pytest.raises(MemoryError) as caught:
        function()
    return list(failed_offsets(caught.value).items())[1:]


def in_a_for_loop():
    results, joined = [], ()
    with contextlib.nullcontext():
        for value in range(4):
            batch = [value]
            results.append(step(batch[0]))
            joined += (value,)


def in_a_while_loop():
    results, joined = [], ()
    while len(results) < 4:
        batch = [len(results)]
        results.append(step(batch[0]))
        joined = (*joined, 0)


@pytest.mark.parametrize("function", [in_a_for_loop, in_a_while_loop])
def test_a_loop_carries_its_results_and_renews_its_batch(function):
    found = loop_variables(*frames_of(function)[0])
    assert {"results", "joined"} <= found.carried - found.renewed and "batch" in found.renewed - found.carried


def test_the_code_after_a_with_block_is_no_loop():
    def once():
        with contextlib.nullcontext():
            batch = [2]
        step(batch[0])

    assert loop_variables(*frames_of(once)[0]) == (frozenset(), frozenset())


@pytest.mark.parametrize(
    ("function", "collects"),
    [
        (lambda: [step(value) for value in range(4)], True),
        (lambda: {value: step(value) for value in range(4)}, True),
        (lambda: list(steps()), True),
        (lambda: [*steps()], True),
        (lambda: sum(steps()), False),
        (lambda: [step(2)], False),
        (in_a_for_loop, False),
    ],
)
def test_a_list_without_a_name_is_seen_from_the_running_instruction(function, collects):
    frames, offsets = zip(*frames_of(function), strict=True)
    assert any(map(is_making_a_list, frames, offsets, [*frames[1:], None])) == collects
