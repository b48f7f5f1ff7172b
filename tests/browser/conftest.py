import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import require

# No imitation GPU, no new process or frame for each page, and no optimising of short scripts.
LESS_WORK = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-site-isolation-trials",
    "--disable-features=RenderDocument,PaintHolding,BackForwardCache,ProactivelySwapBrowsingInstance",
    "--force-prefers-reduced-motion",
    "--js-flags=--no-maglev --no-turbofan",
]


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    # The headless shell loads a page in half the time.
    names = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    chromium = require(next(filter(None, map(shutil.which, names)), None), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=LESS_WORK)


@pytest.fixture
def new_page(browser):
    """For a test that adds scripts, routes, listeners or tabs, or that counts the history."""
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(scope="session")
def kept_page(browser):
    return browser.new_page()


@pytest.fixture
def page(kept_page):
    """Kept from test to test, since a new one takes half as long again to load a page."""
    size = kept_page.viewport_size
    yield kept_page
    if kept_page.url != "about:blank":
        kept_page.evaluate("localStorage.clear()")  # the theme keeps the chosen tabs there
    kept_page.goto("about:blank")
    kept_page.set_viewport_size(size)
    kept_page.emulate_media(color_scheme="light")


@pytest.fixture(scope="session")
def served(site):
    """The site's address, under a sub-path."""

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            inside = path.startswith("/sub/path/")
            return super().translate_path(path.removeprefix("/sub/path") if inside else "/absent")

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/sub/path/"
        server.shutdown()


@pytest.fixture(scope="module", params=["disk", "sub-path"])
def base(request, site, served):
    return f"{site.as_uri()}/" if request.param == "disk" else served
