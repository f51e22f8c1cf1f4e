import shutil

import pytest

from tests.panel.browser.jupyter import Server

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
# Chromium would otherwise call home at every start.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="session", autouse=True)
def needs_chromium():
    if CHROMIUM is None:
        pytest.skip("no chromium on PATH")


# Playwright keeps an event loop running in this thread, which must not outlast the tests that use it.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def page(browser):
    context = browser.new_context(
        viewport={"width": 1400, "height": 1000}, permissions=["clipboard-read", "clipboard-write"]
    )
    context.set_default_timeout(60_000)
    context.route(lambda url: not url.startswith(("http://127.0.0.1:", "blob:")), lambda route: route.abort())
    yield context.new_page()
    context.close()


@pytest.fixture(scope="session")
def running_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("jupyter"))
    yield server
    server.stop()


@pytest.fixture
def server(running_server):
    yield running_server
    running_server.end_sessions()
