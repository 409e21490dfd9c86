import threading

import pytest
from playwright.sync_api import sync_playwright

from tests.web import firefox
from tests.web.tools import tool
from wgtorch.web.bundle import bundle
from wgtorch.web.server import Server

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    "--enable-unsafe-webgpu",
    # A WebGPU canvas and video import need all three.
    "--enable-features=Vulkan",
    "--use-vulkan=swiftshader",
    "--use-angle=swiftshader",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
FORGET = """async () => {
    sessionStorage.clear();
    for (const name of await caches.keys()) await caches.delete(name);
}"""
"""Each test is a first visit."""


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=tool("chromium"), args=FLAGS)
        yield browser
        browser.close()


class Site:
    """One server for all bundles, so that each of them is on a sub-path."""

    def __init__(self, root, url):
        self.root, self.url = root, url
        (root / "index.html").write_text('<link rel="icon" href="data:,">')

    def publish(self, path, programs, **options):
        bundle(programs, self.root / path, **options)
        return f"{self.url}{path}/"


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    with Server(root, port=0) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield Site(root, server.url)
        server.shutdown()


@pytest.fixture(scope="package")
def context(browser):
    context = browser.new_context(viewport={"width": 1100, "height": 760})
    context.set_default_timeout(120_000)
    yield context
    context.close()


@pytest.fixture(scope="package")
def tab(context):
    return context.new_page()


@pytest.fixture(scope="package")
def firefox_tab(tmp_path_factory):
    with firefox.open_tab(tmp_path_factory.mktemp("firefox")) as tab:
        yield tab


@pytest.fixture
def page(request):
    """An empty page of the site, in Chromium unless the test is marked `in_every_browser`."""
    return request.getfixturevalue(f"{getattr(request, 'param', 'chromium')}_page")


@pytest.fixture
def firefox_page(firefox_tab, site):
    """An uncaught error fails the test."""
    firefox_tab.problems.clear()
    firefox_tab.goto(site.url)
    firefox_tab.evaluate(FORGET)
    yield firefox_tab
    assert firefox_tab.problems == []


@pytest.fixture
def chromium_page(tab, site):
    """An uncaught error or a WebGPU warning fails the test."""
    problems = []

    def on_console(message):
        if message.type == "warning" and "While " in message.text:
            problems.append(message.text)

    def on_error(error):
        problems.append(error.message)

    tab.on("pageerror", on_error)
    tab.on("console", on_console)
    tab.goto(site.url)
    tab.evaluate(FORGET)
    yield tab
    tab.unroute_all()
    tab.remove_listener("pageerror", on_error)
    tab.remove_listener("console", on_console)
    assert problems == []


@pytest.fixture(scope="package")
def exported(site):
    """Each model of `models.NETWORKS` on first use: its bundle's URL, and the `Exported`."""
    from tests.web import models  # It imports torch, which most of these tests do without.

    done = {}

    def publish(name):
        if name not in done:
            model = models.export(name)
            done[name] = site.publish(name, model.programs, references=model.references), model
        return done[name]

    return publish
