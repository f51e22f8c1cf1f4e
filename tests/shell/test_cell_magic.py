import re

import pytest

from tests.support.models import SETUP


def test_the_report_has_text_and_html_with_the_headline_first(notebook):
    notebook.play(SETUP)
    reply = notebook.ok("%%gpumem\nouts = [net(x) for x, _ in batches]")
    (display,) = reply.displays
    assert re.match(rf"Cell \[{reply.execution_count}\]: RAM \+\d", display["text/plain"])
    for form in ("text/plain", "text/html"):
        assert all(fact in display[form] for fact in ("missing-no-grad", "outs", "line 2", "with torch.no_grad():"))


def test_the_users_text_stays_text(notebook):
    notebook.play(SETUP)
    reply = notebook.ok("%%gpumem\nlog, img = [], 0\nfor x, _ in batches:\n    log.append(net(x)); 0 <img> 0")
    assert "<img" not in reply.displays[0]["text/html"] and "&lt;img" in reply.displays[0]["text/html"]


@pytest.mark.parametrize(
    "cell",
    [
        "%%gpumem\nvalue = 6 * 7\nvalue",
        "\n\n%%gpumem\n\n    value = 6 * 7\n    value",
        "%%gpumem  # a comment\nimport asyncio\nvalue = await asyncio.sleep(0, 42)\nvalue",
        "%%gpumem\n%%time\nvalue = 42\nvalue",
        "%%time\n%%gpumem\nvalue = 42\nvalue",
    ],
)
def test_the_cell_runs_as_it_would_without(notebook, cell):
    reply = notebook.run(cell)
    assert (reply.status, reply.result, len(reply.displays), reply.stderr) == ("ok", "42", 1, "")


def test_an_error_keeps_its_status_and_its_line(notebook):
    reply = notebook.run("%%gpumem\nx = 1\nx / 0")
    assert reply.error.startswith("ZeroDivisionError") and "ended with an error" in reply.shown
    assert re.search(r"-> *3", re.sub(r"\x1b\[[0-9;]*m", "", reply.traceback))


def test_a_direct_call_of_the_magic_reports_too(notebook):
    assert "RAM" in notebook.ok("get_ipython().run_cell_magic('gpumem', '', 'value = 42')").shown
    assert notebook.value("value") == 42


def test_a_bad_option_gets_one_line_and_the_cell_still_runs(notebook):
    reply = notebook.ok("%%gpumem --verbose\nvalue = 42")
    assert reply.stderr.count("\n") == 1 and "--verbose" in reply.stderr
    assert notebook.value("value") == 42 and reply.displays


def test_a_bad_command_gets_one_line_with_the_nearest(notebook):
    reply = notebook.run("%gpumem fre")
    assert reply.stderr.count("\n") == 1 and "'free'" in reply.stderr


def test_ram_limit_is_taken_and_a_bad_one_changes_nothing(notebook):
    notebook.ok("%config GpuMem.ram_limit = '3GiB'")
    notebook.run("%config GpuMem.ram_limit = 'lots'")
    ram = notebook.report()["memory"]["ram"]
    assert (ram["limit"], ram["limit_source"]) == (3 * 2**30, "ram_limit")
