def test_it_ends_with_one_del_line_that_gives_back_what_it_says(notebook):
    assert "No large variable" in notebook.ok("%gpumem unused").shown
    notebook.play("import numpy as np", "X = np.ones(2**23)\nflat = X[1:]\nY = X + 1", *["x = 1"] * 4)
    *_, lead, line = notebook.ok("%gpumem unused").shown.splitlines()
    assert "gives back 128 MiB" in lead and sorted(line.removeprefix("del ").split(", ")) == ["X", "Y", "flat"]
    assert (
        round(notebook.play(line).report["memory"]["ram"]["after"] - notebook.report()["memory"]["ram"]["before"], -6)
        == -134e6
    )
