import numpy as np
import pandas as pd
import pytest

from tests.support.scanning import mebibytes

pl, pa, sparse = map(pytest.importorskip, ("polars", "pyarrow", "scipy.sparse"))  # only `make test` has them

ROWS = 2**21  # 16 MiB of float64


def texts():
    return pa.repeat("x" * 252, 2**16)  # 16 MiB with the offsets


def shared_frames():
    frame = pl.select(a=pl.int_range(ROWS // 2, dtype=pl.Int64), b=pl.int_range(ROWS // 2, dtype=pl.Int64) * 2)
    return [frame, frame.select("a"), frame["b"], frame.rename({"a": "c"})]


SIXTEEN = {
    "pandas with Arrow strings": lambda: pd.DataFrame({"text": pd.array(texts(), dtype="string[pyarrow]")}),
    "an Arrow table and its slices": lambda: [table := pa.table({"x": pa.repeat(1.5, ROWS)}), table[5:], table["x"]],
    "Arrow chunks": lambda: pa.chunked_array([pa.repeat(1.5, ROWS // 8) for _ in range(8)]),
    "an Arrow dictionary": lambda: pa.DictionaryArray.from_arrays(pa.array([0, 1]), texts()),
    "Arrow over NumPy": lambda: [data := np.ones(ROWS), pa.array(data)],
    "NumPy over Arrow": lambda: [data := pa.repeat(1.5, ROWS), data.to_numpy()],
    "polars frames that share columns": shared_frames,
    "polars with nulls": lambda: pl.Series(np.ones(ROWS)).scatter([0], None),
    "polars texts": lambda: [frame := pl.DataFrame({"text": ["x" * 240] * 2**16}), frame.clone()],
    "SciPy sparse": lambda: sparse.eye(2**20, format="csr"),
}


@pytest.mark.parametrize("name", SIXTEEN)
def test_its_size(name):
    assert mebibytes(it=SIXTEEN[name]()) == pytest.approx(16, abs=0.5)


def test_jax_arrays_and_one_that_was_deleted(notebook):
    """In a kernel, since JAX's threads would stay in the process that runs the other tests."""
    report = notebook.play("""
        %%gpumem
        import jax.numpy as jnp, numpy
        weights = {"kernel": jnp.ones(2**22).block_until_ready(), "gone": jnp.ones(2**22)}
        weights["gone"].delete()
        weights["same"] = numpy.asarray(weights["kernel"])
    """).report
    assert sum(it["bytes"] for it in report["holders"]) == pytest.approx(2**24, rel=0.01) and not report["unreadable"]
