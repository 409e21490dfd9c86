"""The HTML report, in Chromium, on a phone's screen."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import wgtorch
from tests.verification.models import build, subject, with_argument, with_call
from tests.web.tools import tool
from wgtorch.program.model import Source
from wgtorch.verification.rows import Outcome

MARKUP = "</td><script>window.ran = 1</script><img src=x>[bold]"
DEEP = "model.encoder.layers.17.attention.output.intermediate.projection.dense"
WIDTH = 360


@pytest.fixture(scope="module")
def tab():
    chromium = tool("chromium")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        yield browser.new_page(viewport={"width": WIDTH, "height": 700}, has_touch=True)


@pytest.fixture
def show(tab, tmp_path):
    """Opens a report, which may fetch nothing and raise nothing."""
    path, fetched, errors = tmp_path / "report.html", [], []
    tab.on("request", lambda request: fetched.append(request.url))
    tab.on("pageerror", lambda error: errors.append(error))

    def open_report(report, title="Verification"):
        path.write_text(report.to_html(title), "utf-8")
        tab.goto(path.as_uri())
        return tab

    yield open_report
    assert {url for url in fetched if not url.startswith("data:")} == {path.as_uri()}
    assert not errors


def test_a_failed_report(show, device):
    model = subject("cnn", "fp16")
    position = model.find("depthwise")
    program = with_argument(model.program, position, 10, 3.0)
    source = replace(program.chain[position].source, module=MARKUP)
    program = replace(with_call(program, position, source=source), output_names=(MARKUP,))
    page = show(wgtorch.verify(program, model.inputs, module=model.module, device=device), MARKUP)
    assert page.evaluate("window.ran") is None
    assert page.inner_text("h1") == MARKUP
    assert page.inner_text("tr.failed .path").startswith(MARKUP)
    assert page.locator("#errors circle").count() == len(program.chain)
    assert page.locator("#headroom rect").count() == len(program.chain)
    # The call that failed, and the wrong [1, 5] output.
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [8, 8, 5, 5]
    page.click("text=Own relative")
    assert page.get_attribute("tbody tr", "id") == f"call{position}"
    page.click("text=Own relative")
    assert page.locator("tbody tr").last.get_attribute("id") == f"call{position}"
    page.click("th >> text=Result")
    assert page.get_attribute("tbody tr", "id") == f"call{position}"
    page.fill("input", "sigmoid")
    assert page.locator("tbody tr:visible").count() == 1
    consistent = """() => (document.querySelector("input").value === "")
        === !document.querySelector("tbody tr[hidden]")"""
    for leave in (lambda: page.click("text=Show its row"), lambda: page.goto("data:text/html,")):
        page.fill("input", "sigmoid")
        leave()
        page.go_back()
        page.wait_for_timeout(100)  # The browser refills the box in its own time.
        page.wait_for_function(consistent, timeout=10_000)


def test_text_has_enough_contrast(show, device):
    def luminance(colour):
        digits = colour[1:] if len(colour) == 7 else "".join(2 * digit for digit in colour[1:])
        shares = np.frombuffer(bytes.fromhex(digits), np.uint8) / 255
        linear = np.where(shares <= 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4)
        return linear @ (0.2126, 0.7152, 0.0722) + 0.05

    x = np.ones(4, "float32")
    page = show(wgtorch.verify(build(lambda c, x: c("relu", x), x), (x,), device=device))
    read = "(name) => getComputedStyle(document.body).getPropertyValue(name)"
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        card = luminance(page.evaluate(read, "--card"))
        for name in ("--ink", "--soft", "--good", "--bad", "--warn", "--own", "--carried"):
            ink = luminance(page.evaluate(read, name))
            assert max(ink / card, card / ink) >= 4.5, (scheme, name)


def test_an_overflow_is_shown_as_infinite(show, device):
    if not device.target.f16:
        pytest.skip("without shader-f16, activations are float32")
    x, weight = np.ones((4, 8), "float32"), np.full((8, 8), 1e4, "float32")
    program = build(lambda c, x: c("mm", c("mm", x, weight, dtype="float16"), weight), x)
    page = show(wgtorch.verify(program, (x,), device=device))
    assert "--keep-float32" in page.inner_text("#verdict")
    mark, label = (page.locator(s).last.bounding_box() for s in ("circle.bad", "#infinite"))
    assert label["y"] < mark["y"] + mark["height"] / 2 < label["y"] + label["height"]
    assert page.locator("figcaption").nth(1).inner_text() == "Difference, infinite where cyan"
    assert "∞" in page.inner_text("#call0")


def test_a_deep_model(show, device):
    x = np.float32([1, 2])
    report = wgtorch.verify(build(lambda call, x: call("exp", x), x), (x,), device=device)
    rows = [replace(report.rows[0], index=n, source=Source(DEEP)) for n in range(500)]
    rows[480] = replace(rows[480], op="guilty", checks=(Outcome.failure("alone", "it is bad"),))
    page = show(replace(report, rows=tuple(rows)))

    last = page.locator("#errors circle").last
    box = last.bounding_box()
    assert last.get_attribute("class") == "bad"
    assert (box["x"] + box["width"] <= WIDTH, box["width"] >= 14) == (True, True)
    assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH
    assert page.eval_on_selector("#call3 .path", "(cell) => cell.scrollWidth <= cell.clientWidth")

    page.tap("#call0 summary")
    page.press("#call1 summary", "Enter")
    assert [page.is_visible(f"#call{n} details p") for n in range(3)] == [True, True, False]

    page.fill("input", "exp")
    assert page.is_hidden("#call480")
    page.click("text=Show its row")
    assert "It is bad" in page.inner_text("#call480")
    page.wait_for_function("() => document.querySelector('#calls').scrollTop > 0")
    page.click("th >> text=Result")
    assert page.eval_on_selector("#calls", "(list) => list.scrollTop") == 0
