"""Pictures and speech from a text: the page's views."""

import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.sync_api import expect

import wgtorch
from tests.tasks import painters, voices
from tests.tasks.several import exported
from tests.web.visiting import HOLD, resized, settle, visit

pytestmark = pytest.mark.slow


def saved(page):
    with page.expect_download() as download:
        page.click("#reader button:text('Save')")
    return download.value.path()


def test_pictures(page, site, device):
    url = site.publish("painter", model := exported(painters.stable_diffusion))
    with wgtorch.Pipeline(model, device) as pipeline:
        expected = np.asarray(pipeline("fox", steps=2, seed=7), int)
    visit(page, url)
    page.fill("#text", "fox")
    page.fill("#steps", "100")
    page.click("#read")
    page.wait_for_selector("#made")
    for width, height in ((1366, 768), (375, 667)):
        with resized(page, width, height):
            page.evaluate("scrollTo(0, 0)")
            for part in ("#text", "#made", "#stop"):
                expect(page.locator(part)).to_be_in_viewport(ratio=1)
    page.click("#stop")
    settle(page)
    assert page.inner_text("#text-note") == "Stopped."
    page.evaluate(HOLD)
    page.fill("#steps", "2")
    for seed in ("6", "7"):
        page.fill("#seed", seed)
        page.press("#seed", "Enter")
    page.evaluate("release()")
    settle(page)
    assert abs(np.asarray(Image.open(saved(page)).convert("RGB")) - expected).max() <= 1


def test_speech(page, site):
    visit(page, site.publish("mms", exported(voices.mms)))
    page.fill("#text", "Hello")
    page.click("#read")
    settle(page)
    samples, rate = soundfile.read(saved(page))
    assert (rate, samples.std() > 0.01) == (16000, True)
    page.fill("#text", "猫")
    page.click("#read")
    expect(page.locator("#error")).to_contain_text("no character")
    assert page.is_hidden("#spoken")
