"""An edit's "yes" is checked again when the edit is used, since a small cell gets no scan."""

import pytest

from tests.shell.common import SETUP

FRAME = "import pandas as pd\ntrips = pd.DataFrame({'riders': np.arange(2**21) % 100})\nfirst = trips.head(99)"
PRESS = """
def press(action):
    from jupyter_gpumem.panel.findings import findings_for_view
    from jupyter_gpumem.shell.extension import current
    finding = findings_for_view(current().recorder.live())[0][0]
    return current()._answer(dict(id="", action=action, target=finding["id"], fix=finding["fixes"][0]["id"]))
"""
OVERFLOWS = "fares = first.riders * 100"


@pytest.fixture
def offered(notebook):
    fix = notebook.play(SETUP, PRESS, FRAME, "%gpumem").first["fixes"][0]
    assert fix["keeps_results"] and "int8" in fix["edits"][0]["source"]
    return notebook


@pytest.mark.parametrize("later", [(OVERFLOWS,), (OVERFLOWS, "%gpumem unused")])
def test_fix_gives_no_edit_that_a_later_cell_has_ruled_out(offered, later):
    offered.play(*later)
    reply = offered.ok("%gpumem fix")
    assert reply.payload == [] and "keeps results: yes" not in reply.shown


def test_the_panel_applies_an_edit_only_while_its_yes_holds(offered):
    offered.ok("count = len(first)")
    assert "int8" in offered.value("press('check')")["fix"]["edits"][0]["source"]
    assert not offered.play(OVERFLOWS).report["is_scanned"]
    answer = offered.value("press('check')")
    assert answer["fix"] is None and answer["lines"][0].startswith("Nothing was changed")


def test_memory_is_called_free_only_once_it_is(notebook):
    notebook.play(
        SETUP, "rows = []\nfor k in range(3):\n    rows.append(np.ones(2**20)[:4])", "rows = [it.base for it in rows]"
    )
    assert "free now" not in notebook.ok("%gpumem fix").shown
    notebook.play("rows = []\nfor k in range(3):\n    rows.append(np.ones(2**20)[:4])", "del rows")
    assert "That memory is free now" in notebook.ok("%gpumem fix").shown
