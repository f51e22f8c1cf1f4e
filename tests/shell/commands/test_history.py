import json

import pytest


def test_history_has_a_chart_a_drawing_and_a_table(notebook):
    notebook.ok("rows = b'x' * 80_000_000")
    chart, table = notebook.ok("%gpumem history").displays
    assert max(chart["application/vnd.plotly.v1+json"]["data"][0]["y"]) == pytest.approx(76, abs=3)
    assert chart["text/html"].startswith("<img") and len(json.dumps(chart)) < 30_000
    assert "rows = b'…'" in table["text/plain"]
    notebook.ok("del rows")
