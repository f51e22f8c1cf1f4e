"""The arithmetic of shapes, against NumPy's own."""

import ast

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyter_gpumem.advisor.shapes.evaluation import ShapeEvaluation
from jupyter_gpumem.model.evidence import Code
from jupyter_gpumem.model.facts.values import Array
from jupyter_gpumem.model.sizes import GIB, MIB
from jupyter_gpumem.sizing.shapes import is_request

UNARY = [
    *("{}[None]", "{}[:, None]", "{}[0]", "{}[1:]", "{}[:, :2]", "{}[picked]", "{}.T", "{}.sum(-1)", "{}.max()"),
    *("np.mean({}, axis=0)", "np.expand_dims({}, -2)", "np.abs({})", "({} ** 2)", "({} > 0)", "{}.astype(np.float32)"),
    *("{}[..., None]", "{}[::-2]", "{}.reshape(-1, 1)", "{}.argmin(-1)", "{}.sum(0, keepdims=True)", "np.argsort({})"),
]
BINARY = ["({} - {})", "({} @ {})", "np.subtract({}, {})", "np.maximum({}, {})", "np.subtract.outer({}, {})"]
EXPRESSIONS = st.recursive(
    st.sampled_from("ab"),
    lambda inner: (
        st.builds(str.format, st.sampled_from(UNARY), inner)
        | st.builds(str.format, st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=4,
)
SHAPES = st.lists(st.sampled_from([1, 2, 3]), min_size=1, max_size=3).map(tuple)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(EXPRESSIONS, SHAPES, SHAPES)
def test_an_expression_that_numpy_takes_has_numpys_shape(text, one, other):
    arrays = {"a": np.ones(one), "b": np.ones(other), "picked": np.zeros(5, int)}
    variables = {name: Array(it.shape, it.dtype.name, it.itemsize) for name, it in arrays.items()}
    found = ShapeEvaluation(code=Code(text), variables=variables).value(
        ast.parse(text, mode="eval").body
    )  # it never raises
    try:
        true = eval(text, {"np": np, **arrays})
    except (ValueError, IndexError, TypeError):
        return
    assert found is None or found.shape == np.shape(true), text
    assert found is not None or text.count("(") > 1 or np.ndim(true) == 0, text


@pytest.mark.parametrize(
    "text", ["a - mystery(a)", "mystery * a", "mystery(a).to(a)", "a.sum(mystery)", "a[::mystery]"]
)
def test_what_is_not_followed_leaves_the_result_unknown(text):
    evaluation = ShapeEvaluation(code=Code(text), variables={"a": Array((5,), "float32", 4)})
    assert evaluation.value(ast.parse(text, mode="eval").body) is None


@pytest.mark.parametrize(
    ("size", "requested", "device", "matches"),
    [
        (40_000_000_000, round(37.25 * GIB), "cuda:0", True),
        (40_000_000_000, round(37.35 * GIB), "cuda:0", False),
        (37 * MIB + 5, 38 * MIB, "cuda:0", True),
        (20 * MIB, 20 * MIB, "cuda:0", False),  # which torch asks for whatever the tensor, from 1 to 10 MiB
        (37 * MIB, 38 * MIB, "ram", False),
    ],
)
def test_a_request_matches_only_within_the_allocators_rounding(size, requested, device, matches):
    assert is_request(size, requested, device) == matches
