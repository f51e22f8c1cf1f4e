from tests.shell.common import SETUP


def test_export_takes_a_quoted_name(notebook, tmp_path):
    notebook.ok("password = 'hunter2'")
    path = tmp_path / "my résumé.html"
    assert str(path) in notebook.ok(f'%gpumem export --source "{path}"').stdout
    assert "hunter2" in path.read_text()
    notebook.ok(f'%gpumem export "{path}"')
    assert "hunter2" not in path.read_text()


def test_export_replaces_an_earlier_report_and_no_other_file(notebook):
    (paper := notebook.folder / "paper.html").write_text("<h1>My paper</h1>")
    assert "--force" in notebook.run("%gpumem export paper.html").stderr and "My paper" in paper.read_text()
    notebook.ok("%gpumem export paper.html --force")
    assert "Wrote 0 cells" in notebook.ok("%gpumem export paper.html").stdout


def test_export_has_no_row_for_a_command_unless_a_finding_arose_in_it(notebook):
    notebook.play(SETUP, "%gpumem top", "%gpumem help", "small = np.ones(9)")
    assert "Wrote 2 cells" in notebook.ok("%gpumem export first.html").stdout
    notebook.play("import pandas as pd\ntrips = pd.DataFrame({'riders': np.arange(2**21) % 100})", "%gpumem")
    assert "Wrote 4 cells" in notebook.ok("%gpumem export second.html").stdout
    assert "wide-dtype" in (notebook.folder / "second.html").read_text()
