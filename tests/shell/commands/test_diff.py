from tests.shell.common import SETUP, row


def test_diff_shows_the_change_of_each_holder(notebook):
    notebook.play(SETUP, "a, b, c = (np.ones(2**21) for _ in 'abc')", "x = 1", "del a\nb = np.ones(2**22)\nd = c * 2")
    reply = notebook.ok("%gpumem diff 4 [5]")
    assert row(reply, "a ") == ["a", "RAM", "16.0 MiB", "-", "-16.0 MiB"]
    assert row(reply, "b ") == ["b", "RAM", "16.0 MiB", "32.0 MiB", "+16.0 MiB"]
    assert row(reply, "d ")[-1] == "+16.0 MiB" and "\nc " not in reply.shown
    assert "No large holder changed" in notebook.ok("%gpumem diff 3 4").shown


def test_growth_goes_to_its_cell_though_that_was_not_scanned(notebook):
    notebook.play("import numpy as np", "old = np.ones(2**21)", "x = 1", "a = np.ones(2**17)", "b = np.ones(2**17)")
    assert not notebook.report()["is_scanned"]
    notebook.play("total = a.sum()")
    for count, name, other in ((5, "a ", "\nb "), (6, "b ", "\na ")):
        reply = notebook.ok(f"%gpumem diff {count - 1} {count}")
        assert row(reply, name)[-1] == "+1.00 MiB" and other not in reply.shown and "\nold " not in reply.shown
    assert "No large holder changed" in notebook.ok("%gpumem diff 6 7").shown


def test_a_variable_from_before_the_first_scan_is_not_new(notebook):
    notebook.restart(extension=False)
    notebook.ok(SETUP + "\nold = np.ones(2**21)")
    notebook.play("%load_ext jupyter_gpumem", "x = 1", "new = np.ones(2**21)")
    reply = notebook.ok("%gpumem diff 4 5")
    assert row(reply, "new ")[-1] == "+16.0 MiB" and "\nold " not in reply.shown and "`old`" not in reply.shown
