"""`%gpumem sidebar` against the stand-in for Colab in `colab/`."""

import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.panel.browser.jupyter import BUSY, ram_figure, wait_for_changes
from tests.support.kernel import ROOT, Kernel
from tests.support.leaks import LEAK, MODEL

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser
STAND_IN = Path(__file__).with_name("colab")


class Colab:
    """Carries a real kernel's messages to one cell's output frame."""

    def __init__(self, page, folder):
        self.page, self.folder, self.requests = page, folder, []
        path = os.pathsep.join(map(str, [STAND_IN, ROOT]))
        self.kernel = Kernel(env={"PYTHONPATH": path}, cwd=folder, launcher="launch")
        self.site = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=STAND_IN))
        threading.Thread(target=self.site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{self.site.server_port}/output-frame.html")
        self.widget = page.locator(".gpumem-widget .gpumem-panel")
        self.live = page.frame_locator("iframe").locator(".gpumem-panel")

    def start(self, code):
        self.request = self.kernel.client.execute(code)

    def finish(self, shows_output=False):
        while True:
            message = self.kernel.client.get_iopub_msg(timeout=300)
            kind, content = message["msg_type"], message["content"]
            assert kind != "error", "\n".join(content["traceback"])
            if kind == "colab_request":
                self.requests.append((message["metadata"]["colab_request_type"], content["request"]))
            elif shows_output or kind not in ("display_data", "stream"):
                self.page.evaluate("text => receive(JSON.parse(text))", json.dumps([kind, content]))
            if content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == self.request:
                return

    def run(self, code, shows_output=False):
        self.start(code)
        self.finish(shows_output)

    def carry_request(self):
        """From the widget to the kernel, and the answer back."""
        self.page.wait_for_function("sent.some(([, content]) => content.action)")
        for comm_id, content in self.page.evaluate("sent.splice(0).filter(([, content]) => content.action)"):
            data = {"method": "custom", "content": content}
            message = self.kernel.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
            self.kernel.client.shell_channel.send(message)
            self.request = message["header"]["msg_id"]
            self.finish()

    def close(self):
        self.kernel.close()
        self.site.shutdown()
        self.site.server_close()


@pytest.fixture
def colab(page, tmp_path):
    colab = Colab(page, tmp_path)
    yield colab
    colab.close()


def test_the_sidebar_is_live_through_the_port_and_offers_the_side_pane_once(page, colab):
    page.evaluate("document.documentElement.setAttribute('theme', 'dark')")
    colab.run("%gpumem sidebar", shows_output=True)
    expect(colab.live).to_be_visible()
    expect(colab.widget).to_be_hidden()
    expect(colab.live).to_have_css("color", "rgb(213, 213, 213)")

    colab.start(BUSY)
    wait_for_changes(ram_figure(colab.live))
    expect(colab.live.locator(".gpumem-holders")).to_contain_text("blocks")
    (colab.folder / "enough").touch()
    colab.finish()

    colab.run(MODEL)
    colab.run(LEAK)
    colab.live.get_by_role("button", name="Copy fix").first.click()
    expect(colab.live).to_contain_text("Copied. Paste it over all of cell [5].")
    fixed = page.evaluate("navigator.clipboard.readText()")
    assert "no_grad" in fixed
    colab.carry_request()
    colab.run("del scores")
    expect(colab.live.get_by_role("list", name="Steps")).to_contain_text("✓Run del scores2.Run the corrected cell [5]")
    colab.run(fixed)
    expect(colab.live).to_contain_text("fixed[missing-no-grad]")
    expect(colab.live).to_contain_text("After cell [7]")
    expect(colab.live.locator(".gpumem-finding")).to_have_count(0)

    colab.live.get_by_role("button", name="Free memory").click()
    colab.carry_request()
    expect(colab.live).to_contain_text("Your variables stay")

    colab.run("%gpumem sidebar")
    assert colab.requests == [("add_scratch_cell", {"content": "%gpumem sidebar --here", "openInBottomPane": False})]
    colab.run("%unload_ext jupyter_gpumem")
    expect(colab.live).to_contain_text("The kernel does not answer")


def test_without_the_proxy_the_widget_updates_after_each_cell(page, colab):
    page.evaluate("() => { google.colab.kernel.proxyPort = async () => location.origin }")  # its paths give 404
    colab.run("%gpumem sidebar --here", shows_output=True)
    colab.run("import time; weights = b'x' * 80_000_000; time.sleep(1)")
    expect(colab.widget).to_contain_text("After cell [3]")
    expect(colab.widget.locator(".gpumem-holders")).to_contain_text("weights")
    expect(page.locator("iframe")).to_be_attached()
    expect(page.locator("iframe")).to_be_hidden()
    expect(page.locator(".gpumem-picture")).to_be_hidden()
    assert colab.requests == []


def test_fix_shows_the_code_to_copy_and_its_run_ends_the_warning(colab):
    for cell in (MODEL, LEAK):
        colab.kernel.ok(cell)
    reply = colab.kernel.ok("%gpumem fix")
    lead, code = reply.displays[0]["text/plain"].split("\n\n", 1)
    assert reply.payload == [] and lead.startswith("Copy this into a cell")
    assert colab.kernel.ok(code).shown.startswith("fixed[missing-no-grad]")


def test_the_chart_shows_when_plotly_cannot_be_loaded(page, colab):
    colab.run("weights = b'x' * 80_000_000")
    colab.run("%gpumem history", shows_output=True)
    expect(page.locator("img[alt*=peak]")).to_be_visible()
    expect(page.locator("table")).to_contain_text("weights")
