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
    assert (finding["severity"], finding["holder"], fix["keeps_results"]) == ("note", "X", None)
    assert fix["edits"][0]["source"] == f"%%gpumem\n{narrow}"
    notebook.ok("old = X[:64].tolist()")
    assert notebook.play(fix["edits"][0]["source"]).report["findings"] == []
    assert notebook.value("bool(np.allclose(old, X[:64].tolist()))")


def test_a_frame_gets_the_saving_by_column_and_a_ready_dtype(notebook):
    finding = found(notebook, "trips = pd.read_csv(io.BytesIO(text))")
    source = finding["fixes"][0]["edits"][0]["source"]
    assert 'dtype={"city": "category", "count": "uint8", "price": "float32"})' in source
    assert "count: int64 to uint8, 4.01 MiB" in finding["why"] and "overflow" in finding["fixes"][0]["reason"]
    before = notebook.value("int(trips.memory_usage().sum())")
    notebook.ok(source)
    saved = before - notebook.value("int(trips.memory_usage().sum())")
    assert saved == pytest.approx(finding["bytes"], rel=0.05)


def test_one_row_out_of_range_rules_a_type_out(notebook):
    finding = found(notebook, "X = pixels.astype(int)\nX[1001, 7] = 40_000")
    assert finding["message"].endswith("as int32")
    assert found(notebook, "X = pixels / 255\nX[1001, 7] = 1.7e9") is None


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
    assert live_notebook.play(source).report["findings"] == []
