"""Chains of operations are drawn at random. What the check lets through must give the same result when it is narrow."""

import random
import warnings

import numpy as np
import pandas as pd
import pytest

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.interpreter import analyse
from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.proof.data.narrowing import obstacles
from jupyter_gpumem.model.evidence import Code, Snapshot
from jupyter_gpumem.model.facts.contents import Contents, Narrowing

CHAINS = 150
ROWS = np.arange(60)
FRAME = pd.DataFrame(
    {"a": ROWS * 2 - 9, "b": 250 - ROWS, "c": ROWS % 3 * 15_000, "f": 1000 + ROWS / 7, "t": ["z", "y", "x"] * 20}
)
NARROWER = {"a": "int8", "b": "uint8", "c": "int16", "f": "float32", "t": "category"}
METHODS = """
    all any argmax argmin copy count cumsum describe diff dropna flatten head idxmax isna item max mean median min
    nunique prod ravel reset_index sort_values squeeze std sum tail to_numpy tolist transpose unique value_counts var
"""
STEPS = [
    *(f"{{}}.{it}()" for it in METHODS.split()),
    *(f"{{}}.{it}" for it in ("T", "values", "index", "size", "a", "b", "c", "f", "t", "iloc[1]", "iloc[:2]")),
    *(f"{{}}[{it}]" for it in ("'a'", "'f'", "'t'", "['a', 'b']", "['c', 'f']", ":2", "1", "x.a > 0", "x.t == 'y'")),
    *(f"({{}} {it})" for it in ("* 100", "- 255", "/ 300", "* 0.5", "+ 0.5", "- 1000", "** 2", "> 300", "> 0", "== 3")),
    *(f"{{}}.astype({it})" for it in ("int", "float", "'float32'", "str")),
    *("{}.sum(axis=0)", "{}.loc[:, 'b']", "{}.isin([3, 259])", "{}.between(-200, 3)", "{}.drop(columns='t')"),
    *("{}.groupby('c')", "{}.groupby('t')", "{}.groupby('c')['a']", "(1 / {})", "(0 - {})", "np.sqrt({})", "len({})"),
]


def chain(rng, data):
    """Only steps that work on the wide data."""
    code = "x"
    for _ in range(rng.randint(1, 4)):
        for step in rng.sample(STEPS, 12):
            try:
                eval(step.format(code), {"x": data, "np": np})
            except Exception:
                continue
            code = step.format(code)
            break
    return code


def survivors(code, library, narrowings):
    cells = [Code("import numpy as np\nx = np.load('x')", execution_count=1), Code(code, execution_count=2)]
    program = Program(analyse(cells, lambda _: None, frozenset()))
    evidence = Evidence(Snapshot(), 0, lambda _: program, cell=None)
    ruled_out = obstacles(evidence, program.record.notebook.history["x"], Contents("x", library, tuple(narrowings)))
    return [it for it in narrowings if it not in ruled_out]


def entries(result):
    if hasattr(result, "ngroups"):
        return entries(result.size())
    if callable(result):
        return []
    labels = result.index.tolist() if isinstance(result, (pd.Series, pd.DataFrame)) else []
    return [*labels, *np.asarray(result, dtype=object).ravel().tolist()]


def are_same(old, new):
    def is_close(one, other):
        if isinstance(one, (float, np.floating)):
            return other == pytest.approx(one, rel=1e-5, nan_ok=True)
        return np.array_equal(one, other)

    return len(old) == len(new) and all(map(is_close, old, new))


@pytest.mark.parametrize("column", [None, "a", "b", "c", "f"], ids=["frame", "int8", "uint8", "int16", "float32"])
def test_what_is_said_to_survive_does(column):
    rng, narrowed = random.Random(0), 0
    if column is None:
        wide, narrowings = FRAME, [Narrowing("", it, 1, column=name) for name, it in NARROWER.items()]
    else:
        wide, narrowings = FRAME[column].to_numpy().reshape(-1, 2), [Narrowing("", NARROWER[column], 1)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(CHAINS):
            code = chain(rng, wide)
            if not (safe := survivors(code, "numpy" if column else "pandas", narrowings)):
                continue
            narrow = wide.astype(NARROWER[column] if column else {it.column: it.narrower for it in safe})
            old, new = (entries(eval(code, {"x": it, "np": np})) for it in (wide, narrow))
            assert are_same(old, new), code
            narrowed += 1
    assert narrowed >= 20
