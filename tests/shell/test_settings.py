import pytest

from tests.shell.common import SETUP, VIEWS


@pytest.mark.parametrize(
    ("typed", "size"),
    [("'8GiB'", 8 * 2**30), ("'8 GB'", 8 * 10**9), ("'8g'", 8 * 2**30), ("'1.5gb'", 15 * 10**8), ("4e9", 4 * 10**9)],
)
def test_sizes_are_read_as_people_type_them(notebook, typed, size):
    notebook.ok(f"%config GpuMem.ram_limit = {typed}")
    options = "__import__('jupyter_gpumem.shell.extension').shell.extension.current().recorder.options"
    assert notebook.value(f"{options}.ram_limit") == size


@pytest.mark.parametrize("value", ["['view-pins-storage']", "'hook-leak, view-pins-storage'"])
def test_an_ignored_rule_is_dropped_and_no_other_takes_its_place(notebook, value):
    played = notebook.play(SETUP, f"%config GpuMem.ignore = {value}", VIEWS, "%gpumem")
    assert played.report["findings"] == [] and "view-pins-storage" not in played.shown
    assert notebook.play("%config GpuMem.ignore = []", "%gpumem").first["rule"] == "view-pins-storage"


def test_a_comment_drops_the_finding_of_its_line_alone(notebook):
    played = notebook.play(SETUP, VIEWS + "  # gpumem: ignore", VIEWS.replace("rows", "others"))
    assert [it["holder"] for it in played.report["findings"]] == ["others"]
