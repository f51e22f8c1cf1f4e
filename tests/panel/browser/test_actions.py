"""The panel's buttons, in JupyterLab and in Notebook 7."""

import re

import nbformat
import pytest

from tests.panel.browser.jupyter import BUSY, LOAD, button, opened, resident_mib
from tests.support.kernel import wait_until
from tests.support.leaks import LEAK, MODEL

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.browser, pytest.mark.parametrize("host", ["lab", "notebook"])]

VIEWS = "rows = []\nfor k in range(count):\n    rows.append(np.ones(2**21)[:4])"
NUMPY = "import os, numpy as np\ncount = 6"
DIES = """import os, time
{name} = [b"x" * 2**20 for _ in range({size})]
while not os.path.exists("enough"):
    time.sleep(0.02)
os.remove("enough")
os.kill(os.getpid(), 9)"""


def test_one_click_goes_from_the_first_warning_to_a_meter_that_has_fallen(page, server, host):
    page.set_viewport_size({"width": 1100, "height": 560})
    notebook = server.open(page, [LOAD, MODEL, LEAK], host)
    sidebar, mark = notebook.sidebar, page.locator(".gpumem-marked")
    notebook.run(0, 1)
    expect(mark).to_have_count(0)
    notebook.run(2)
    expect(mark).to_be_visible()  # while the sidebar is closed
    mark.click()
    expect(button(sidebar, "Apply and run")).to_be_in_viewport(ratio=1)
    before = resident_mib(sidebar)

    button(sidebar, "Apply and run").click()
    expect(notebook.cell(2).locator(".jp-OutputArea")).to_have_text(re.compile(r"^fixed\[missing-no-grad]: .* now\.$"))
    expect(sidebar).to_contain_text("fixed[missing-no-grad]")
    expect(sidebar.locator(".gpumem-finding")).to_have_count(0)
    expect(mark).to_have_count(0)
    assert before - resident_mib(sidebar) > 80
    assert "no_grad" in notebook.source(2) and notebook.js("return cells.length") == 3


def test_a_fix_follows_the_notebook_as_it_is_now(page, server, host):
    notebook, sidebar = opened(server, page, host, [LOAD, NUMPY, VIEWS, "count = 2"], 0, 1, 2)
    typed = VIEWS + "\nprint('typed')"
    expect(button(sidebar, "Apply fix")).to_be_visible()
    notebook.set_source(2, typed)
    expect(sidebar).to_contain_text("The cell has changed since it ran")
    expect(sidebar.get_by_role("button", name=re.compile("Apply|Copy"))).to_have_count(0)
    button(sidebar, "Run cell [3]").click()
    expect(sidebar).to_contain_text("Go to cell [4]")

    notebook.run(3)  # too small to be scanned, and a rerun would now give other rows
    button(sidebar, "Apply and run").click()
    expect(sidebar).to_contain_text("Nothing was changed, since a rerun may no longer be safe")
    assert notebook.source(2) == typed

    button(sidebar, "Apply fix").click()
    expect(sidebar).to_contain_text("Applied")
    fixed = typed.replace("[:4]", "[:4].copy()")
    assert notebook.source(2) == fixed
    button(sidebar, "Free memory").focus()
    page.keyboard.press("ControlOrMeta+s")
    wait_until(lambda: page.evaluate("1") and ".copy()" in notebook.path.read_text())


def test_no_edit_is_applied_that_a_later_cell_has_ruled_out(page, server, host):
    frame = "import pandas as pd\ntrips = pd.DataFrame({'riders': np.arange(2**24) % 100})\nfirst = trips.head(99)"
    cells = [LOAD, NUMPY, frame, "%gpumem", "fares = first.riders * 100"]
    notebook, sidebar = opened(server, page, host, cells, 0, 1, 2, 3, 4)
    expect(sidebar).to_contain_text("After cell [5]")
    button(sidebar, "Apply fix").click()
    expect(sidebar).to_contain_text("where int8 may overflow")
    assert notebook.source(2) == frame


def test_a_cell_that_ran_before_the_extension_is_found_by_its_source(page, server, host):
    path = server.write(["other = 1", NUMPY, VIEWS])
    saved = nbformat.read(path, 4)
    saved.cells[0].execution_count = 2  # from an earlier kernel
    nbformat.write(saved, path)
    notebook = server.visit(page, path, host)
    notebook.run(1, 2)
    notebook.command("gpumem:open")
    button(notebook.sidebar, "Load the extension").click()
    button(notebook.sidebar, "Apply and run").click()
    expect(notebook.cell(2)).to_contain_text("fixed[view-pins-storage]")
    assert notebook.source(0) == "other = 1"


def test_dismiss_free_why_and_the_switch_work_by_keyboard_or_say_why_they_wait(page, server, host):
    cells = [LOAD, NUMPY, VIEWS, "np.ones(2**21)", BUSY, "print(len(Out), len(rows))"]
    notebook, sidebar = opened(server, page, host, cells, 0, 1, 2, 3)
    finding = sidebar.locator(".gpumem-finding", has_text="view-pins-storage")

    notebook.run(4, wait=False)
    expect(sidebar).to_contain_text("Running [5]")
    button(sidebar, "Free memory").press("Enter")
    expect(sidebar).to_contain_text("A cell is running")
    button(finding, "Dismiss").press("Enter")
    expect(finding).to_have_count(0)
    notebook.end_busy_cell()
    expect(page.locator(".gpumem-marked")).to_have_count(0)
    notebook.run(2)
    expect(sidebar).to_contain_text("After cell [6]")
    expect(button(sidebar, "Show 1 dismissed finding")).to_be_visible()
    notebook.set_source(2, VIEWS + "\nlast = k")
    notebook.run(2)
    expect(button(finding, "Apply fix")).to_be_visible()

    sidebar.locator(".gpumem-holders").get_by_role("button", name="rows").press("Space")
    expect(sidebar.locator(".gpumem-holders")).to_contain_text("rows keeps 96.0 MiB in RAM alive")
    sidebar.locator(".gpumem-cells li", has_text="[4]").locator(".gpumem-share").click()
    expect(notebook.cell(3)).to_have_class(re.compile("jp-mod-active"))

    button(sidebar, "Free memory").press("Enter")
    expect(sidebar).to_contain_text(re.compile(r"This drops what only IPython holds: .*Out\[4]"))
    expect(sidebar.locator(".gpumem-holders")).to_contain_text("Out[4]")
    page.keyboard.press("Enter")
    expect(sidebar).to_contain_text("so they are gone")
    expect(sidebar.locator(".gpumem-holders")).not_to_contain_text("Out[4]")

    sidebar.get_by_role("switch").press("Space")
    expect(sidebar).not_to_contain_text("once the kernel is free")
    notebook.run(5)
    expect(notebook.cell(5)).to_contain_text(re.compile(r"0 6\s*Cell \[8]: RAM"))


def test_memory_that_the_allocator_keeps_can_be_handed_back(page, server, host):
    blocks = "blocks = [bytes([1]) * 50_000 for _ in range(4000)]\nafter = bytes([1]) * 50_000"
    _, sidebar = opened(server, page, host, [LOAD, blocks, "del blocks"], 0, 1, 2)
    expect(sidebar).to_contain_text("in RAM is freed, but the allocator keeps it")
    before = resident_mib(sidebar)
    button(sidebar, "Hand it back").click()
    expect(sidebar).to_contain_text("handed back to the system")
    expect(button(sidebar, "Hand it back")).to_have_count(0)
    assert before - resident_mib(sidebar) > 150


def test_each_dead_kernel_tells_its_own_story(page, server, host):
    cells = [LOAD, "%gpumem panel", DIES.format(name="apples", size=100), DIES.format(name="plums", size=200)]
    notebook, sidebar = opened(server, page, host, [*cells, "import os; os.kill(os.getpid(), 9)"], 0, 1)
    story = sidebar.get_by_role("region", name="The kernel that died")
    for index, name, other in ((2, "apples", "plums"), (3, "plums", "apples")):
        notebook.run(index, wait=False)
        expect(sidebar.locator(".gpumem-holders").last).to_contain_text(name)
        notebook.end_busy_cell()
        notebook.await_next_kernel()
        expect(sidebar).to_contain_text("These were its last figures")
        expect(sidebar).to_contain_text(name)
        expect(sidebar).not_to_contain_text(other)
        expect(notebook.widget).to_contain_text("This panel is out of date")
        expect(notebook.widget.get_by_role("button")).to_have_count(0)
        expect(notebook.cell(index).locator(".jp-OutputArea")).not_to_contain_text("died")

        button(sidebar, "Load the extension").click()
        expect(story).to_contain_text(f"{name} had grown to at least")
        expect(sidebar).not_to_contain_text(other)
    button(story, "Dismiss").click()
    expect(story).to_have_count(0)

    for words in ("These were its last figures", "It was not being measured"):
        notebook.run(4, wait=False)
        notebook.await_next_kernel()
        expect(sidebar).to_contain_text(words)
    expect(sidebar.get_by_role("meter")).to_have_count(0)


def test_the_panel_lists_unused_variables_and_kernels_by_their_present_names(page, server, host):
    notebook, sidebar = opened(server, page, host, [LOAD, NUMPY, "old = np.ones(2**23)", "x = 1"], 0, 1, 2, 3)
    button(sidebar, "Unused variables").click()
    expect(sidebar).to_contain_text("old holds 64.0 MiB in RAM, which the last cell has not read")
    button(sidebar, "Copy the del line").click()
    expect(sidebar).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "del old"
    expect(sidebar.locator(".gpumem-finding")).to_have_count(0)

    notebook.js("await panel.context.rename('renamed.ipynb')")
    wait_until(lambda: page.evaluate("1") and b"renamed.ipynb" in server.request("GET", "sessions"))
    button(sidebar, "All my kernels").click()
    expect(sidebar).to_contain_text("renamed.ipynb (this one)")
    expect(sidebar).not_to_contain_text(server.token)
