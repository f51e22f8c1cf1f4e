"""Branches and loops."""

import ast

import pytest

from jupyter_gpumem.advisor.flow.fills import repeated_stores
from jupyter_gpumem.advisor.flow.values import Forward, upstream
from tests.advisor.flow.common import constants, effects, only, run, variable


@pytest.mark.parametrize(
    ("before", "test", "expected"),
    [
        ("", "unknown", ["then", "else"]),
        ("train = True", "train", ["then"]),
        ("train = True", "not train", ["else"]),
        ("train = False", "train and unknown", ["else"]),
        ("phase = 'test'", "phase == 'train'", ["else"]),
        ("cache = None", "cache is None", ["then"]),
        ("def hook(): pass", "hook is None", ["else"]),
        ("cache = {}", "cache is None", ["then", "else"]),
        ("args = load()\nif args.log is not None:\n    args.log.append(1)", "args.log is None", ["then", "else"]),
        ("done = {'a': True}", "done.get(unknown) is None", ["then", "else"]),
        ("done = {'a': True}", "done.get('b')", ["then", "else"]),
        ("step = 0", "step == 0", ["then", "else"]),
        ("train = True\nunseen()", "train", ["then", "else"]),
    ],
)
def test_only_a_flag_settles_a_branch(before, test, expected):
    record = run(before, f"if {test}:\n    arm = 'then'\nelse:\n    arm = 'else'")
    assert constants(record, "arm") == expected


def test_a_variable_that_one_arm_sets_may_keep_its_old_value():
    assert constants(run("size = 8\nif unknown:\n    size = 16"), "size") == [16, 8]


def test_one_arm_does_not_see_what_the_other_sets():
    assert constants(run("size = 8\nif unknown:\n    size = 16\nelse:\n    seen = size"), "seen") == [8]


def test_a_call_in_an_arm_that_is_ruled_out_has_no_effect():
    record = run("train = False\ny = unseen() if train else 1")
    assert (constants(record, "y"), effects(record)) == ([1], [])


def test_a_handler_may_or_may_not_run():
    assert constants(run("try:\n    size = 16\nexcept MemoryError:\n    size = 8"), "size") == [16, 8]


def test_any_case_of_a_match_may_run_or_none():
    record = run("size = 0\nmatch unknown:\n    case 'a': size = 1\n    case 'b': size = 2")
    assert constants(record, "size") == [0, 1, 2]


@pytest.mark.parametrize("head", ["for row in x", "while unknown"])
def test_a_loop_is_gone_through_twice(head):
    out = only(run(f"out = []\n{head}:\n    out.append(net(x))"), "out")
    assert [[turn.number for turn in item.place.turns] for item in out.items] == [[0], [1]]


def test_a_loop_over_two_phases_takes_one_in_each_turn():
    record = run("""
        out = []
        for phase in ["train", "test"]:
            with torch.set_grad_enabled(phase == "train"):
                out.append(net(x))
    """)
    assert [item.graph for item in only(record, "out").items] == [True, False]


def test_a_running_total_keeps_the_pass_of_each_turn():
    total = variable(run("total = 0\nfor row in x:\n    total = total + net(row)"), "total")
    passes = [value for value in upstream([total]) if isinstance(value, Forward)]
    assert [forward.place.turns[0].number for forward in passes] == [1, 0]


def test_a_store_belongs_to_the_innermost_loop_that_repeats_it():
    out = only(run("out = []\nfor epoch in range(3):\n    for row in x:\n        out.append(net(row))"), "out")
    (keep,) = set(repeated_stores(out.items).values())
    assert (len(keep.stores), keep.turn.loop.lineno, ast.unparse(keep.expression)) == (4, 3, "net(row)")


def test_a_comprehension_is_a_loop_with_its_own_variable():
    record = run("row = 8\nout = [net(row) for row in x]")
    assert [item.graph for item in only(record, "out").items] == [True, True]
    assert constants(record, "row") == [8]


def test_nothing_below_a_return_is_run():
    record = run("def first():\n    return 1\n    unseen()\nresult = first()")
    assert (constants(record, "result"), effects(record)) == ([1], [])
