"""The user's functions and classes."""

import ast

import pytest

from jupyter_gpumem.advisor.flow.values import Box, Data, Forward, Instance
from tests.advisor.flow.common import constants, effects, literals, only, run


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("second(1, 2)", 2),
        ("second(1)", 5),
        ("second(b=2, a=1)", 2),
        ("second(*[1, 2])", 2),
        ("second(**{'a': 1, 'b': 2})", 2),
        ("functools.partial(second, 1)(2)", 2),
        ("(lambda value: second(1, value))(2)", 2),
    ],
)
def test_an_argument_reaches_its_parameter(call, expected):
    record = run("import functools\ndef second(a, b=5): return b", f"result = {call}")
    assert constants(record, "result") == [expected]


def test_a_spread_of_unknown_length_may_replace_a_default():
    assert isinstance(only(run("def second(a, b=5): return b\nresult = second(*unknown)"), "result"), Data)


def test_a_function_without_return_gives_none():
    assert constants(run("def nothing(): pass\nresult = nothing()"), "result") == [None]


def test_a_local_leaves_the_notebooks_variable_alone():
    record = run("size = 8\ndef grow():\n    size = 16\ngrow()")
    assert (constants(record, "size"), effects(record)) == ([8], [])


def test_setting_a_global_is_an_effect():
    record = run("size = 8\ndef grow():\n    global size\n    size = 16\ngrow()")
    assert (constants(record, "size"), effects(record)) == ([16], [("bind", "size = 16")])


def test_each_closure_has_its_own_variables():
    record = run("def keep(value): return lambda: value\nfirst, second = keep(1), keep(2)\na, b = first(), second()")
    assert (constants(record, "a"), constants(record, "b")) == ([1], [2])


def test_a_decorator_of_the_users_is_run():
    record = run("def replaced(function): return lambda: 2\n@replaced\ndef one(): return 1\nresult = one()")
    assert constants(record, "result") == [2]


def test_a_generator_gives_what_it_yields():
    result = only(run("def numbers():\n    yield 1\n    yield 2\nresult = numbers()"), "result")
    assert result.is_yielded
    assert [literals(item) for item in result.items] == [[1], [2]]


def test_recursion_is_followed_twice():
    record = run("def forever(): forever()\nforever()")
    assert (len(record.scopes["forever"]), effects(record)) == (2, [("callback", "forever()")])


def test_a_function_that_no_cell_calls_is_taken_for_a_librarys_callback():
    record = run("def training_step(batch): return net(batch)")
    assert [scope.supposed for scope in record.scopes["training_step"]] == [True, True]
    assert [backward.supposed for backward in record.backwards] == [True, True]


CLASSES = """
    class Base:
        rate = 0.1
        def __init__(self, size): self.size = size
        def name(self): return "base"
        @property
        def length(self): return self.size
        @staticmethod
        def first(value): return value
    class Child(Base):
        def name(self): return "child"
        def old_name(self): return super().name()
"""


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("Base(8).size", 8),
        ("Base(8).rate", 0.1),
        ("Base(8).length", 8),
        ("Base(8).first(3)", 3),
        ("Child(4).size", 4),
        ("Child(4).name()", "child"),
        ("Child(4).old_name()", "base"),
    ],
)
def test_attributes_and_methods(expression, expected):
    assert constants(run(CLASSES, f"result = {expression}"), "result") == [expected]


def test_a_dataclass_is_a_record_of_its_arguments():
    record = run("from dataclasses import dataclass\n@dataclass\nclass Row:\n    a: int\n    b: int\nrow = Row(1, b=2)")
    row = only(record, "row")
    assert isinstance(row, Box)
    assert {str(step): literals(value) for step, value in row.slots.items()} == {".a": [1], ".b": [2]}


def test_a_call_of_the_users_model_runs_its_forward():
    record = run("""
        class Net(nn.Module):
            def __init__(self): self.layer = nn.Linear(4, 1)
            def forward(self, rows): return self.layer(rows)
        model = Net()
        y = model(x)
    """)
    model, y = only(record, "model"), only(record, "y")
    assert (type(model), model.cls.node.name, model.is_model) == (Instance, "Net", True)
    assert (type(y), ast.unparse(y.node), y.place.scope.in_model) == (Forward, "self.layer(rows)", True)


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        ("class manager:\n    def __enter__(self): return 1\n    def __exit__(self, *error): pass", 1),
        ("from contextlib import contextmanager\n@contextmanager\ndef manager(): yield 2", 2),
        ("def manager(): return 'generator'", "generator"),
    ],
)
def test_what_a_with_binds(definition, expected):
    assert constants(run(definition, "with manager() as entered: pass"), "entered") == [expected]
