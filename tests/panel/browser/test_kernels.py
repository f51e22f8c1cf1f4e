"""Kernels that end, notebooks of one name, and several tabs and servers."""

import json
import re

import nbformat
import pytest

from tests.panel.browser.jupyter import BUSY, LOAD, Server, button, opened
from tests.support import small_net
from tests.support.leaks import LEAK, MODEL

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser
both_hosts = pytest.mark.parametrize("host", ["lab", "notebook"])

VIEWS = "import numpy as np\nrows = []\nfor k in range(6):\n    rows.append(np.ones(2**21)[:4])"


def test_the_preview_of_one_notebook_never_frees_another_of_the_same_name(page, server):
    cells = [LOAD, "import numpy\nnumpy.ones(2**21)", "len(Out)"]
    one = server.visit(page, server.write(cells, name="Untitled"))
    two = one.open_beside(server.write(cells, name="Untitled"))
    two.run(0, 1)
    one.run(0, 1)
    one.command("gpumem:open")
    sidebar = one.sidebar
    button(sidebar, "Free memory").click()
    expect(button(sidebar, "Drop and free")).to_be_visible()
    two.activate()
    expect(button(sidebar, "Free memory")).to_be_visible()
    expect(sidebar).not_to_contain_text("This drops")

    button(sidebar, "All my kernels").click()
    expect(sidebar).to_contain_text(f"{two.path.parent.name}/Untitled.ipynb (this one)")
    expect(sidebar).to_contain_text(f"{one.path.parent.name}/Untitled.ipynb.")


@both_hosts
def test_the_fix_can_be_copied_after_a_death_and_a_new_load(page, server, host):
    notebook, sidebar = opened(server, page, host, [LOAD, VIEWS, f"{BUSY}\nos.kill(os.getpid(), 9)"], 0, 1)
    notebook.run(2, wait=False)
    expect(sidebar.locator(".gpumem-holders")).to_contain_text("blocks")
    notebook.end_busy_cell()
    notebook.await_next_kernel()
    expect(button(sidebar, "Copy fix")).to_be_visible()
    button(sidebar, "Load the extension").click()
    story = sidebar.get_by_role("region", name="The kernel that died")
    button(story, "Copy fix").click()
    expect(story).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == VIEWS.replace("[:4]", "[:4].copy()")
    expect(story.get_by_role("list", name="Steps")).to_have_count(0)


@both_hosts
def test_the_inline_panel_ends_with_its_kernel(page, server, host):
    notebook = server.open(page, [LOAD, "%gpumem panel", VIEWS], host)
    notebook.run(0, 1, 2)
    widget = notebook.widget
    expect(button(widget, "Apply fix")).to_be_visible()
    notebook.js("await panel.sessionContext.shutdown()")
    expect(widget).to_contain_text("Not live")
    expect(widget.get_by_role("button", name=re.compile("Apply|Free"))).to_have_count(0)

    notebook.js("await panel.sessionContext.changeKernel({name: 'python3'})")
    notebook.wait_until_idle()
    notebook.run(0, 2)
    expect(page.locator(".gpumem-marked")).to_be_visible()
    expect(widget).to_contain_text("its kernel has ended or restarted")
    expect(widget.get_by_role("button", name=re.compile("Apply|Free"))).to_have_count(0)
    notebook.run(1)
    expect(button(widget, "Apply fix")).to_be_visible()


@both_hosts
def test_saved_widget_state_is_not_live(page, server, host):
    notebook = server.open(page, [LOAD, "%gpumem panel", BUSY], host)
    notebook.run(0, 1)
    notebook.run(2, wait=False)
    expect(notebook.widget).to_contain_text("Running [3]")
    saved = notebook.save()
    [view] = [output.data[key] for output in saved.cells[1].outputs for key in output.data if "widget-view" in key]
    state = notebook.js(f"""
        const renderer = panel.content.rendermime.createRenderer('application/vnd.jupyter.widget-view+json');
        const manager = await renderer._manager.promise;
        await manager.get_model({json.dumps(view["model_id"])});
        return manager.get_state_sync();""")
    saved.metadata["widgets"] = {"application/vnd.jupyter.widget-state+json": state}
    notebook.end_busy_cell()
    copy = server.write([])
    nbformat.write(saved, copy)

    reopened = server.visit(page.context.new_page(), copy, host)
    reopened.js("for (const cell of cells) cell.model.trusted = true; await panel.context.save()")
    reopened.page.reload()
    expect(reopened.widget).to_contain_text("Not live")
    expect(reopened.widget).not_to_contain_text("Running")
    expect(reopened.widget.get_by_role("button")).to_have_count(0)


@both_hosts
def test_the_list_has_another_servers_kernel_and_drops_one_that_has_ended(page, server, host, tmp_path):
    elsewhere = Server(tmp_path)
    try:
        for where, name in ((elsewhere, "far"), (server, "near")):
            session = {"path": f"{name}.ipynb", "type": "notebook", "kernel": {"name": "python3"}}
            near = json.loads(where.request("POST", "sessions", session))
        notebook, sidebar = opened(server, page, host, ["x = 1"], 0)
        button(sidebar, "Load the extension").click()
        expect(sidebar).to_contain_text("No cell measured yet")
        button(sidebar, "All my kernels").click()
        expect(sidebar).to_contain_text("far.ipynb")
        expect(sidebar).to_contain_text("near.ipynb")
        expect(sidebar).not_to_contain_text(elsewhere.token)
    finally:
        elsewhere.stop()
    notebook.js(f"await jupyterapp.serviceManager.sessions.shutdown('{near['id']}')")
    expect(sidebar).not_to_contain_text("near.ipynb")
    expect(sidebar).to_contain_text(f"{notebook.path.name} (this one)")
    expect(sidebar).not_to_contain_text("far.ipynb")


def test_two_tabs_on_one_kernel_agree_and_one_goes_on_when_the_other_closes(page, server):
    first, sidebar = opened(server, page, "lab", [LOAD, MODEL, LEAK, "kept = b'x' * 80_000_000"], 0, 1, 2)
    second = server.visit(page.context.new_page(), first.path, "notebook")
    second.command("gpumem:open")
    expect(button(second.sidebar, "Apply and run")).to_be_visible()
    button(sidebar, "Dismiss").click()
    button(second.sidebar, "Show 1 dismissed finding").click()

    button(second.sidebar, "Apply and run").click()
    for panel in (sidebar, second.sidebar):
        expect(panel).to_contain_text("fixed[missing-no-grad]")
        expect(panel.locator(".gpumem-finding")).to_have_count(0)
    assert first.source(2) == LEAK  # each tab has its own copy of the text
    second.page.close()
    first.run(3)
    expect(sidebar.locator(".gpumem-holders")).to_contain_text("kept")


def test_the_guard_does_not_take_the_servers_log_for_a_save(page, server):
    guard = f"""used = psutil.Process().memory_info()
limit = used.rss - used.shared + {small_net.ROOM}
%config GpuMem.ram_limit = limit
%config GpuMem.guard = True"""
    notebook = server.open(page, [LOAD, small_net.SETUP, guard, small_net.LEAK.format(steps=200)])
    notebook.run(0, 1, 2)
    notebook.run(3, wait=False)
    logged_bytes = server.log.stat().st_size
    notebook.save()
    while notebook.js("return cells[3].model.executionCount") is None:
        notebook.save()  # the server logs each
    assert server.log.stat().st_size > logged_bytes
    expect(notebook.cell(3)).to_contain_text("Your variables are still there")
    expect(notebook.cell(3)).not_to_contain_text("no room to finish")


@both_hosts
def test_the_extension_raises_no_page_error(page, server, host):
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    notebook, sidebar = opened(server, page, host, [LOAD, "%gpumem panel", VIEWS], 0, 1, 2)
    button(sidebar, "Apply and run").click()
    expect(sidebar).to_contain_text("fixed[")
    page.reload()
    expect(notebook.sidebar).to_contain_text("After cell")
    # Notebook 7.7 fails at each start to read the `schema` of a plugin's settings, also with our extension disabled.
    assert [stack for stack in errors if not re.match(r".*'schema'\)\n.*/notebook_core\.", stack)] == []
