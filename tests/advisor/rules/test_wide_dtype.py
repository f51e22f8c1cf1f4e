import pytest

SETUP = """%config GpuMem.warn_above = "4MiB"
import io, numpy as np, pandas as pd, torch
pixels = np.arange(2**21, dtype="uint32").astype("uint8").reshape(-1, 64)
text = b"city,count,price,id\\n" + b"San Francisco,1,0.5,3000000000\\nNew York City,200,,1\\n" * 300_000"""


def found(notebook, cell):
    findings = notebook.play(SETUP, f"%%gpumem\n{cell}").report["findings"]
    return next((it for it in findings if it["rule"] == "wide-dtype"), None)


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ("X = pixels / 255.0", 'X = pixels.astype("float32") / 255.0'),
        ("X = (pixels.astype(float) / 255).reshape(-1)", 'X = (pixels.astype("float32") / 255).reshape(-1)'),
        ("X = np.eye(256)[pixels[:128]]", 'X = np.eye(256, dtype="float32")[pixels[:128]]'),
        ("X = np.array(list(pixels)) / 255", 'X = np.array(list(pixels)).astype("float32") / 255'),
        ("X = pixels.astype(int)", 'X = pixels.astype("uint8")'),
        ("X = pixels.astype(int) * 100", 'X = (pixels.astype(int) * 100).astype("int16")'),
        ("X = pixels.astype(float) + 1e9 - 1e9", 'X = (pixels.astype(float) + 1e9 - 1e9).astype("float32")'),
        ("X = np.zeros(pixels.shape)\nX[:] = pixels", 'X = np.zeros(pixels.shape, dtype="float32")\nX[:] = pixels'),
        ("X = pixels.astype(float)\nX /= 255", 'X = pixels.astype("float32")\nX /= 255'),
        (
            "def load(by):\n    return (pixels + by) / 255\nX = load(0)\nlarge = load(1e9).std()",
            'def load(by):\n    return (pixels + by) / 255\nX = load(0).astype("float32")\nlarge = load(1e9).std()',
        ),
        ("X = torch.from_numpy(pixels).double()", "X = torch.from_numpy(pixels).float()"),
        (
            "def load():\n    return pixels / 255\nX = load()",
            'def load():\n    return pixels.astype("float32") / 255\nX = load()',
        ),
    ],
)
def test_the_line_that_widened_an_array_gets_the_narrow_type(notebook, wide, narrow):
    finding = found(notebook, wide)
    fix = finding["fixes"][0]
    assert (finding["severity"], finding["holder"], fix["keeps_results"]) == ("note", "X", True)
    assert fix["edits"][0]["source"] == f"%%gpumem\n{narrow}"
    notebook.ok("old = X[:64].tolist()")
    assert notebook.play(fix["edits"][0]["source"]).report["findings"] == []
    assert notebook.value("bool(np.allclose(old, X[:64].tolist()))")


def test_a_frame_gets_the_saving_by_column_and_a_ready_dtype(notebook):
    finding = found(notebook, "trips = pd.read_csv(io.BytesIO(text))")
    source = finding["fixes"][0]["edits"][0]["source"]
    assert 'dtype={"city": "category", "count": "uint8", "price": "float32"})' in source
    assert "count: int64 to uint8, 4.01 MiB" in finding["why"] and "overflow" in finding["fixes"][0]["remark"]
    before = notebook.value("int(trips.memory_usage().sum())")
    notebook.ok(source)
    saved = before - notebook.value("int(trips.memory_usage().sum())")
    assert saved == pytest.approx(finding["bytes"], rel=0.05)


SALES = """%config GpuMem.warn_above = "1MiB"
import io, numpy as np, pandas as pd
rows = b"".join(b"%d,%d,%d,%d.25,%s\\n" % (k % 99, k % 113, k % 90 or 999, k, b"ZYX"[k % 3 :] * 9) for k in range(1000))
text = b"qty,price,age,weight,city\\n" + rows * 100"""
EVERY_COLUMN = {"qty", "price", "age", "weight", "city"}
# The code that follows `sales = pd.read_csv(...)`, and the columns that it must keep from being narrowed.
USES = {
    "sales.head()\nprint(sales.shape, len(sales))\nresult = sales.describe().qty.max()": "",
    "result = sales.qty.sum() * sales['price'].mean() * (sales.age / 1000).max(), sales.weight.sum()": "",
    "result = sales[(sales.qty > 300) | (sales.city < 'Y')].age.sum()": "city",
    "result = len(sales[sales.city != 'Z']), sales.city.nunique(), (sales.qty.astype('int64') * 1000).sum()": "",
    "sales['total'] = sales.qty * sales.price\nresult = sales.total.sum()": "qty price",
    "def worth(table):\n    alias = table\n    return alias['qty']\nresult = (worth(sales) * 100).sum()": "qty",
    "result = sales.loc[:, 'price'].max() * sales.price.max(), (sales.qty.values ** 2).sum()": "qty price",
    "sales.loc[sales.age == 999, 'age'] = 0\nresult = sales.age.sum()": "age",
    "sales['age'] = sales['age'].replace(999, 0)\nresult = sales.age.sum()": "age",
    "sales.qty += 100\nresult = sales.qty.sum()": "qty",
    "result = (sales.weight + 1e9 - 1e9).sum(), np.exp(sales.qty).max()": "weight qty",
    "sales.loc[0, 'city'] = 'new'\nresult = sales.city.nunique()": "city",
    "result = sales[sales.qty == 1].groupby('city')['price'].mean().tolist()": "city",
    "result = (sales.head(3).groupby('age').qty.sum() * 100).tolist()": "age qty",
    "sales.drop(sales.index[sales.age == 999], inplace=True)\nresult = sales.age.sum()": "all",
    "result = sales.eval('qty * price').sum()": "all",
    "result = [sum((sales[name] * 100).head(99)) for name in ('qty', 'price')]": "all",
    "result = pd.concat([sales, sales]).qty.pow(2).sum()": "all",
    "result = eval('(sales.qty * sales.price).sum()')": "all",
}


@pytest.mark.parametrize("code", USES, ids=range(len(USES)))
def test_only_the_columns_that_survive_the_later_cells_are_narrowed(notebook, code):
    played = notebook.play(SALES, "sales = pd.read_csv(io.BytesIO(text))", code, "%gpumem")
    fix = next(it for it in played.report["findings"] if it["holder"] == "sales")["fixes"][0]
    if USES[code] == "all":
        assert not fix["edits"] and not fix["run"] and not fix["keeps_results"] and "of cell [4]" in fix["remark"]
        return
    narrowed = {it for it in EVERY_COLUMN if f'"{it}":' in fix["edits"][0]["source"]}
    assert narrowed == EVERY_COLUMN - set(USES[code].split()) and fix["keeps_results"]
    before = notebook.value("_fingerprint(result)")[1]
    notebook.play_fixed(played, fix)
    assert notebook.value("_fingerprint(result)")[1] == pytest.approx(before, rel=1e-6)


@pytest.mark.parametrize(
    ("cell", "obstacle"),
    [
        ("X = (1.7e12 + np.arange(2**21) * 50) / 1000 - 1.7e9", "too close together"),
        ("X = np.arange(2**21).astype(float) + 2**23", "too close together"),
        ("X = pixels.astype(int)\nY = (X * X).sum()", "line 3 of cell [3] works with it, where uint8 may overflow"),
        ("X = pixels.astype(int)\nY = X[0].sum() - X[1].sum()", "line 3"),
        ("X = pixels.astype(int) * 4\nX[X > 100] = 0", "line 3 of cell [3] writes to it"),
        ("X = pixels / 255\nY = np.prod(X[1] / 9)", "line 3"),
        ("X = pixels / 255\nY = X.mean(axis=0)", "line 3"),
        ("X = pixels + 1e9\nX -= 1e9", "line 3"),
        ("X = pixels / 255\nY = torch.nn.Linear(64, 1).double()(torch.from_numpy(X[:1])).item()", "line 3"),
        ("kept = {'X': None}\nX = kept['X'] = pixels / 255\nY = np.var(kept.pop('X'))", "line 4"),
        ("X = pixels / 255\nY = np.stack([X[0], X[1]]).std()", "line 3"),
        ("X = pixels / 255\nY = X[:9]", "shares its memory"),
        ("for scale in (1e9, 1):\n    X = pixels * scale / 255", "other values"),
        ("X = pixels.astype(int) * 999\nX, _ = np.divmod(X, 999)", "other values"),
    ],
)
def test_an_array_that_may_not_survive_gets_its_saving_and_no_edit(notebook, cell, obstacle):
    finding = found(notebook, cell)
    fix = finding["fixes"][0]
    assert "would take" in finding["message"] and obstacle in fix["remark"]
    assert (fix["edits"], fix["run"], fix["keeps_results"]) == ([], None, None)


@pytest.mark.parametrize(
    "cells", [("total = (X * X).sum()", "%%gpumem\nX = pixels.astype(int)"), ("X = X * 200 // 200", "%gpumem")]
)
def test_a_cell_that_may_run_again_on_the_narrow_values_counts(notebook, cells):
    played = notebook.play(SETUP, "X = pixels.astype(int)", *cells)
    assert "line 1 of cell [4]" in played.first["fixes"][0]["remark"]


def test_one_row_out_of_range_rules_a_type_out(notebook):
    finding = found(notebook, "X = pixels.astype(int)\nX[1001, 7] = 40_000")
    assert finding["message"].endswith("as int32")
    assert found(notebook, "X = pixels / 255\nX[1001, 7] = 1.7e9") is None
    assert found(notebook, "X = pixels / 255\nX[1001, 7] = 1e-60") is None


@pytest.mark.parametrize(
    "cell",
    [
        "X = np.random.default_rng(0).normal(size=2**21)",
        "X = np.ones(2**21, dtype=np.float64)",
        "X = np.zeros(2**23)\nX[:2**21] = 1",
        "X = pixels.astype('float32')",
        "X = torch.arange(2**21) % 7",
    ],
)
def test_what_is_intended_or_not_yet_filled_is_left_alone(notebook, cell):
    assert found(notebook, cell) is None


def test_values_are_read_only_on_request(notebook):
    assert notebook.play(SETUP, "X = pixels / 255.0").report["findings"] == []
    assert notebook.play("%gpumem").first["location"]["execution_count"] == 3
    assert notebook.play("Y = np.ones(2**21, 'int8') * 3\nZ = Y.repeat(4)").first["holder"] == "X"


def test_polars_gets_its_own_types(live_notebook):
    pytest.importorskip("polars")
    live_notebook.ok("import polars as pl")
    source = found(live_notebook, "trips = pl.read_csv(text)")["fixes"][0]["edits"][0]["source"]
    assert 'schema_overrides={"city": pl.Categorical, "count": pl.UInt8, "price": pl.Float32}' in source
    sums = "trips.select(pl.col('count', 'price').sum(), pl.col('city').n_unique()).row(0)"
    before = live_notebook.value(sums)
    assert live_notebook.play(source).report["findings"] == []
    assert live_notebook.value(sums) == before
    assert not found(live_notebook, "trips = pl.read_csv(text)\ntrips.select(pl.col('count') * 2)")["fixes"][0]["edits"]
