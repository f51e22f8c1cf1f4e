"""One odd cell costs only itself."""

import pytest

from jupyter_gpumem.advisor.source.parsing import parse
from tests.support.models import SETUP

LEAK = "outs = []\nfor x, _ in batches:\n    outs.append(net(x))  # <-"
ODD = {
    "a long formula": "y = " + " + ".join(f"{at} * 0.5" for at in range(400)),
    "a long chain of calls": "text = 'a'" + ".strip()" * 300,
    "pasted data": "table = [\n" + "".join(f"    ({at}, 'a]', -1.5e3, None),\n" for at in range(3000)) + "]",
}


@pytest.mark.parametrize("name", ODD)
def test_the_leak_after_it_is_found_with_its_line(notebook, name):
    played = notebook.play(SETUP, ODD[name], LEAK)
    assert (played.first["rule"], played.first["holder"]) == ("missing-no-grad", "outs")
    assert (played.first["location"]["execution_count"], played.first["location"]["line"]) in played.marked


@pytest.mark.parametrize("brackets", ["[]", "()", "{}"])
def test_pasted_data_is_not_parsed_and_the_code_around_it_keeps_its_place(brackets):
    data = brackets[0] + "('é]', 1.5),\n" * 1000 + "'é'" + brackets[1]
    parsed = parse(f"rows = load({data}, kept)")
    call = parsed.tree.body[0].value
    name = call.args[1]
    assert (name.id, name.lineno, parsed.column(name.lineno, name.col_offset)) == ("kept", 1001, 6)
    assert len(getattr(call.args[0], "elts", ())) <= 1


@pytest.mark.parametrize(
    "cell",
    [
        "misspelt\nouts = []\nfor x, _ in batches:\n    outs.append(net(x) * 2)",
        "misspelt\nfor x, _ in batches:\n    outs.append(net(x) * 2)",
        "if True:\n    misspelt\n    for x, _ in batches:\n        outs.append(net(x) * 2)",
    ],
    ids=["bound again", "filled further", "in a block"],
)
def test_a_line_that_never_ran_is_not_blamed(notebook, cell):
    played = notebook.play(SETUP, LEAK)
    notebook.run(cell)
    location = notebook.play("%gpumem").first["location"]
    assert (location["execution_count"], location["line"]) in played.marked
