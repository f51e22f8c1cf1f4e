import json

import pytest


def test_history_has_a_chart_a_drawing_and_a_table(notebook):
    notebook.ok("rows = b'x' * 80_000_000")
    chart, table = notebook.ok("%gpumem history").displays
    assert max(chart["application/vnd.plotly.v1+json"]["data"][0]["y"]) == pytest.approx(76, abs=3)
    assert chart["text/html"].startswith("<img") and len(json.dumps(chart)) < 30_000
    assert "rows = b'…'" in table["text/plain"]
    notebook.ok("del rows")


def test_history_leaves_out_our_own_commands_which_the_reports_still_cover(notebook):
    notebook.play("x = 1", "%gpumem top", "%%gpumem\ny = 2", "%gpumem")
    table = notebook.ok("%gpumem history").displays[1]["text/plain"]
    assert [line.split()[0] for line in table.splitlines()[1:]] == ["[2]", "[4]"]
    assert notebook.value("[it.cell.execution_count for it in __import__('jupyter_gpumem').history()]") == [
        *range(1, 7)
    ]
