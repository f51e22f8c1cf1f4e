"""The widget's bundle alone, on frames that are hard to bring about in a kernel."""

from pathlib import Path

import pytest

from jupyter_gpumem.model.findings import name_of
from jupyter_gpumem.model.report import Cell, EarlyWarning, Edit, Finding, Fix, Holder, Live, Location, Report, Usage
from jupyter_gpumem.panel import frame
from jupyter_gpumem.panel.curve import RecentSamples
from jupyter_gpumem.panel.findings import id_of, place_of
from jupyter_gpumem.panel.hosts.scripts import script
from tests.support.kernel import GIB

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)>" + "_long" * 20


def test_a_crowded_frame_fits_250_pixels_and_markup_stays_text(page):
    card = Usage(before=0, after=15 * GIB, peak=15 * GIB, limit=16 * GIB, reserved=16 * GIB, name=MARKUP)
    memory = {"ram": Usage(), **{f"cuda:{index}": card for index in range(8)}}
    fix = Fix(MARKUP, reason=MARKUP, edits=(Edit(1, " " * 80 + MARKUP, "old"),), run=MARKUP)
    finding = Finding("rule", "warning", f"`{MARKUP}`", why=MARKUP, location=Location(None, 1, MARKUP), fixes=(fix,))
    holder = Holder(MARKUP, GIB, kind=MARKUP, function=MARKUP)
    warning = EarlyWarning("ram", MARKUP, GIB, seconds_left=5.0, limit=8 * GIB)
    live = Live(Cell(2, seconds=4000), memory, holders=(holder,), findings=(finding,), early_warning=warning)
    reports = [Report(Cell(1, source=MARKUP), memory)]
    retry = {"finding": id_of(name_of(finding)), "command": "%gpumem retry 1", "cell": place_of(Cell(1)), "to_edit": []}
    state = {
        "_esm": script("widget"),
        "now": frame.now(live, None, lambda device: RecentSamples().curve(device, reports, live)),
        "details": frame.details(live, reports, retry=retry),
    }
    page.set_viewport_size({"width": 266, "height": 700})
    page.set_content((Path(__file__).parent / "colab/output-frame.html").read_text())
    page.evaluate("receive", ["comm_open", {"comm_id": "a", "data": {"state": state}}])
    page.evaluate(
        "receive", ["display_data", {"data": {"application/vnd.jupyter.widget-view+json": {"model_id": "a"}}}]
    )

    panel = page.locator(".gpumem-panel")
    expect(panel).to_contain_text("Not live")
    page.evaluate("receive", ["comm_msg", {"comm_id": "a", "data": {"method": "custom", "content": {}}}])
    expect(panel.get_by_role("alert")).to_contain_text(f"▲ RAM is filling up: {MARKUP} grows")
    expect(panel.get_by_role("alert")).to_be_in_viewport()
    expect(panel).to_contain_text("Running [2], 1 h 6 min")
    expect(panel.get_by_text("Nearly full")).to_have_count(8)
    expect(panel.locator("img")).to_have_count(0)
    assert panel.evaluate("panel => [panel.offsetWidth, panel.scrollWidth <= panel.offsetWidth]") == [250, True]

    expect(panel.locator(".gpumem-finding")).to_be_in_viewport()
    assert panel.locator(".gpumem-actions button").all_inner_texts() == ["Copy fix", "Copy code", "Free memory"]
    expect(panel.locator(".gpumem-retry")).to_contain_text("Copy command%gpumem retry 1 tries the fixes")
