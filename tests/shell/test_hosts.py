"""What Colab and VS Code do differently. Only their own parts are fakes."""

from tests.shell.common import SETUP, VIEWS

COLABS_CACHE = """
import sys, types, weakref
module = sys.modules["google.colab._interactive_table_hint_button"] = types.ModuleType("button")
module._last_noninteractive_df = {"df-1": np.ones(2**22)}
alive = weakref.ref(module._last_noninteractive_df["df-1"])
"""


def test_the_table_that_colab_keeps_is_named_and_freed(notebook):
    notebook.play(SETUP, COLABS_CACHE)
    try:
        assert "(the last table shown)" in notebook.ok("%gpumem top").shown
        notebook.ok("%gpumem free")
        assert notebook.value("alive() is None")
    finally:
        notebook.ok("del sys.modules['google.colab._interactive_table_hint_button']")


def test_colabs_cell_id_is_read(notebook):
    content = {"code": "x = 1", "silent": False, "store_history": True}
    request = notebook.client.session.msg("execute_request", content, metadata={"colab": {"cell_id": "aB3"}})
    notebook.client.shell_channel.send(request)
    assert notebook.report()["cell"]["id"] == "aB3"


def test_on_colab_the_fix_is_shown_to_copy(notebook):
    notebook.play(SETUP, "__import__('jupyter_gpumem').shell.extension.current().panels.on_colab = True", VIEWS)
    reply = notebook.ok("%gpumem fix")
    assert reply.payload == [] and VIEWS.replace("[:4]", "[:4].copy()") in reply.shown and "new cell" not in reply.shown
