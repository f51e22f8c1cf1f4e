"""Variables, imports and containers."""

import ast

import pytest

from jupyter_gpumem.advisor.flow.values import Stored
from jupyter_gpumem.model.paths import Step
from tests.advisor.flow.common import constants, literals, only, run, variable


def test_a_variable_is_a_store_of_the_expression_that_it_was_given():
    store = variable(run("size = 8\nsame = size"), "same")
    assert isinstance(store, Stored)
    assert (ast.unparse(store.expression), store.place.stmt.lineno, literals(store)) == ("size", 2, [8])


def test_the_history_has_each_store_with_its_cell():
    history = run("size = 8", "size = 16").notebook.history["size"]
    assert [(store.place.code.execution_count, literals(store)) for store in history] == [(1, [8]), (2, [16])]


def test_two_names_share_one_object():
    record = run("first = []\nsecond = first\nthird = []")
    assert only(record, "first") is only(record, "second")
    assert only(record, "first") is not only(record, "third")


def test_a_swap_reads_both_before_it_sets_either():
    record = run("a, b = 1, 2\na, b = b, a")
    assert (constants(record, "a"), constants(record, "b")) == ([2], [1])


def test_a_deletion_is_recorded_with_the_old_value():
    record = run("size = 8", "del size")
    ((name, place, old),) = record.deletions
    assert (name, place.code.execution_count, literals(old)) == ("size", 2, [8])
    assert "size" not in record.notebook.variables


def test_a_cells_reads_are_the_variables_as_it_first_found_them():
    *_, reads = run("size = 8", "old = size\nsize = 16\nnew = size").reads.values()
    assert {name: literals(value) for name, value in reads.items()} == {"size": [8]}


@pytest.mark.parametrize(
    ("cell", "dotted"),
    [
        ("import numpy as name", "numpy"),
        ("from torch.nn import functional as name", "torch.nn.functional"),
        ("name = torch.optim.SGD", "torch.optim.SGD"),
        ("name = len", "builtins.len"),
    ],
)
def test_an_import_has_its_dotted_name(cell, dotted):
    assert only(run(cell), "name").dotted == dotted


def test_a_file_of_the_users_is_read():
    record = run("from config import SIZE\nimport config\nrate = config.RATE", files={"config": "SIZE, RATE = 8, 0.1"})
    assert (constants(record, "SIZE"), constants(record, "rate")) == ([8], [0.1])


def test_lines_below_an_error_bind_nothing_but_their_calls_are_known():
    record = run("size = 8\nloss = net(x)\nsize = 16\nloss.backward()", stopped_at=2)
    assert constants(record, "size") == [8]
    assert [backward.place.has_run for backward in record.backwards] == [False]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("item = [1, 2, 3][1]", [2]),
        ("item = (1, 2, 3)[-1]", [3]),
        ("item = {'a': 1, 'b': 2}['b']", [2]),
        ("table = {'a': 1}\ntable['a'] = 2\nitem = table['a']", [2]),
        ("item = {'a': 1}.get('a', 5)", [1, 5]),
        ("item = dict(size=8)['size']", [8]),
        ("from types import SimpleNamespace\nitem = SimpleNamespace(size=8).size", [8]),
        ("item = [1, 2, 3][index]", [1, 2, 3]),
    ],
)
def test_an_item_is_found_by_its_key(cell, expected):
    assert constants(run(cell), "item") == expected


@pytest.mark.parametrize("cell", ["out.append(7)", "out.extend([7])", "out += [7]", "add = out.append\nadd(7)"])
def test_each_way_to_add_an_item_is_a_write_to_the_list(cell):
    record = run("out = []", cell)
    assert [literals(item) for item in only(record, "out").items] == [[7]]
    assert [(effect.kind, effect.targets) for effect in record.effects[-1:]] == [("write", (only(record, "out"),))]


def test_clear_moves_the_items_aside():
    out = only(run("out = []\nout.append(7)\nout.clear()"), "out")
    assert (out.items, [literals(item) for item in out.cleared]) == ([], [[7]])


def test_clear_under_a_condition_may_leave_the_items():
    out = only(run("out = []\nout.append(7)\nif unknown:\n    out.clear()"), "out")
    assert [literals(item) for item in out.items] == [[7]]


def test_a_defaultdict_makes_the_item_for_a_new_key():
    log = only(run("from collections import defaultdict\nlog = defaultdict(list)\nlog['loss'].append(7)"), "log")
    assert log.factory.dotted == "builtins.list"
    assert [literals(item) for item in log.slots[Step(is_attribute=False, key="loss")].items] == [[7]]
