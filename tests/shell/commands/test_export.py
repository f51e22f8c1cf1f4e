def test_export_takes_a_quoted_name(notebook, tmp_path):
    notebook.ok("password = 'hunter2'")
    path = tmp_path / "my résumé.html"
    assert str(path) in notebook.ok(f'%gpumem export "{path}"').stdout
    assert "hunter2" in path.read_text()
    notebook.ok(f'%gpumem export --no-source "{path}"')
    assert "hunter2" not in path.read_text()
