def test_explain_shows_the_rule_s_page(notebook):
    (page,) = notebook.ok("%gpumem explain hook-leak").displays
    assert page["text/markdown"].startswith("# hook-leak\n") and "## False alarms" in page["text/plain"]
