import re

import pytest

from tests.panel.browser.jupyter import BUSY, LOAD, ram_figure, wait_for_changes
from tests.support.leaks import LEAK, MODEL

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser
both_hosts = pytest.mark.parametrize("host", ["lab", "notebook"])


@both_hosts
def test_apply_fix_ends_the_warning(page, server, host):
    notebook = server.open(page, [LOAD, MODEL, LEAK, "del scores"], host)
    sidebar = notebook.sidebar
    notebook.command("gpumem:open")
    notebook.run(0, 1, 2)
    finding = sidebar.locator(".gpumem-finding")
    expect(finding).to_contain_text("missing-no-grad")
    expect(sidebar.locator(".gpumem-holders li").first).to_contain_text("scores")
    expect(sidebar.locator(".gpumem-cells")).to_contain_text("[3] scores = []")
    expect(notebook.cell(2).locator(".gpumem-badge")).to_have_text(
        re.compile(r"RAM \+[\d.]+ MiB, peak (≥ )?[\d.]+ [MG]iB")
    )

    notebook.js("panel.content.activeCellIndex = 0")
    finding.locator(".gpumem-message").click()
    page.wait_for_function("getSelection().toString().includes('scores.append')")
    assert notebook.js("return panel.content.activeCellIndex") == 2

    apply = finding.get_by_role("button", name="Apply fix").first
    apply.focus()
    page.keyboard.press("Enter")
    expect(finding).to_contain_text(re.compile(r"Applied.*del scores.*\[3\]"))
    fixed = notebook.source(2)
    assert "no_grad" in fixed and "# one number for each batch" in fixed
    expect(notebook.cell(2).locator(".cm-content")).to_be_focused()
    page.keyboard.press("ControlOrMeta+z")
    assert notebook.source(2) == LEAK
    expect(finding).not_to_contain_text("Applied")
    apply.click()
    expect(finding).to_contain_text("Applied")
    assert notebook.source(2) == fixed

    notebook.run(3)
    expect(sidebar).to_contain_text("After cell [4]")
    expect(finding.get_by_role("listitem")).to_have_text(["✓Run del scores", "2.Run the corrected cell [3]Run"])
    notebook.run(2)
    expect(notebook.cell(2)).to_contain_text("fixed[missing-no-grad]")
    expect(sidebar).to_contain_text("After cell [5]")
    expect(finding).to_have_count(0)


@both_hosts
def test_both_panels_follow_a_busy_cell_and_the_sidebar_survives_a_reload(page, server, host):
    notebook = server.open(page, [LOAD, "%gpumem panel", "%gpumem sidebar", BUSY], host)
    notebook.command("notebook:run-all-cells", wait=False)
    for panel in (notebook.sidebar, notebook.widget):
        expect(panel).to_contain_text("Running [4]")
        wait_for_changes(ram_figure(panel))
        expect(panel.locator(".gpumem-holders")).to_contain_text("blocks")
    notebook.save()

    page.reload()
    expect(notebook.sidebar).to_be_visible()
    expect(notebook.sidebar).to_contain_text("Running [4]")
    wait_for_changes(ram_figure(notebook.sidebar))
    expect(notebook.sidebar.locator(".gpumem-holders")).to_contain_text("blocks")
    notebook.end_busy_cell()
    expect(notebook.sidebar).to_contain_text("After cell [4]")
    expect(notebook.cell(2).locator(".gpumem-badge")).to_be_visible()


def test_a_sidebar_that_is_opened_during_a_busy_cell_fills_at_once(page, server):
    notebook = server.open(page, [LOAD, BUSY])
    notebook.command("notebook:run-all-cells", wait=False)
    expect(notebook.cell(0).locator(".gpumem-badge")).to_be_visible()
    notebook.command("gpumem:open")
    expect(notebook.sidebar).to_contain_text("Running [2]")
    wait_for_changes(ram_figure(notebook.sidebar))
    notebook.end_busy_cell()
    expect(notebook.sidebar).to_contain_text("After cell [2]")


@both_hosts
def test_it_offers_to_load_and_survives_a_restart(page, server, host):
    notebook = server.open(page, ["first = b'x' * 80_000_000", "%unload_ext jupyter_gpumem"], host)
    sidebar = notebook.sidebar
    load = sidebar.get_by_role("button", name="Load the extension")
    notebook.command("gpumem:open")
    load.click()
    expect(sidebar.get_by_role("meter", name="RAM")).to_be_visible()
    notebook.run(0)
    expect(sidebar.locator(".gpumem-holders")).to_contain_text("first")

    notebook.js("await panel.sessionContext.restartKernel()")
    expect(load).to_be_visible()
    expect(sidebar.get_by_role("meter")).to_have_count(0)
    expect(page.locator(".gpumem-badge:visible")).to_have_count(0)
    load.click()
    notebook.set_source(0, "second = b'x' * 80_000_000")
    notebook.run(0)
    expect(sidebar.locator(".gpumem-holders")).to_contain_text("second")

    notebook.run(1)
    expect(load).to_be_visible()


def test_restart_and_run_all_is_live_and_a_dead_kernel_leaves_its_last_figures(page, server):
    notebook = server.open(page, [LOAD, BUSY.replace("del blocks\n", ""), "os.kill(os.getpid(), 9)"])
    notebook.command("gpumem:open")
    notebook.command("notebook:restart-run-all", wait=False)
    page.locator(".jp-Dialog .jp-mod-accept").click()
    wait_for_changes(ram_figure(notebook.sidebar))
    expect(notebook.sidebar.locator(".gpumem-holders")).to_contain_text("blocks")
    notebook.end_busy_cell()
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(notebook.sidebar).to_contain_text("The kernel died")
    expect(notebook.sidebar.locator(".gpumem-holders")).to_contain_text("blocks")
    notebook.sidebar.get_by_role("button", name="Load the extension").click()
    expect(notebook.sidebar).to_contain_text("No cell measured yet")
    expect(notebook.sidebar.locator(".gpumem-holders").last).not_to_contain_text("blocks")


def test_it_follows_the_active_notebook_and_shows_names_as_text(page, server):
    markup = "<img src=x onerror=alert(1)>"
    one = server.open(page, [LOAD, f"apples = type({markup!r}, (list,), {{}})([b'x' * 80_000_000])"])
    one.run(0, 1)
    expect(one.cell(1).locator(".gpumem-badge")).to_contain_text("RAM +")  # the sidebar is still closed
    one.command("gpumem:open")
    two = one.open_beside(server.write([LOAD, "plums = b'x' * 60_000_000"]))
    two.run(0, 1)
    sidebar = one.sidebar
    expect(sidebar).to_contain_text("plums")
    expect(sidebar).not_to_contain_text("apples")

    one.activate()
    expect(sidebar).to_contain_text(markup)
    expect(sidebar).not_to_contain_text("plums")
    expect(sidebar.locator("img")).to_have_count(0)
    assert sidebar.evaluate("panel => panel.offsetWidth <= 260 && panel.scrollWidth <= panel.offsetWidth")
