from tests.shell.common import SETUP, row


def test_diff_shows_the_change_of_each_holder(notebook):
    notebook.play(SETUP, "a, b, c = (np.ones(2**21) for _ in 'abc')", "x = 1", "del a\nb = np.ones(2**22)\nd = c * 2")
    reply = notebook.ok("%gpumem diff 4 [5]")
    assert row(reply, "a ") == ["a", "RAM", "16.0 MiB", "-", "-16.0 MiB"]
    assert row(reply, "b ") == ["b", "RAM", "16.0 MiB", "32.0 MiB", "+16.0 MiB"]
    assert row(reply, "d ")[-1] == "+16.0 MiB" and "\nc " not in reply.shown
    assert "No large holder changed" in notebook.ok("%gpumem diff 3 4").shown
