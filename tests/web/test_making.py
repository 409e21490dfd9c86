"""Pictures and speech from a text: JavaScript's answers against Python's, and the page's views."""

import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.sync_api import expect

import wgtorch
from tests.tasks import painters, voices
from tests.tasks.several import exported
from tests.web.test_twins import ASK
from tests.web.twins import near, plain, sent
from tests.web.visiting import HOLD, resized, settle, visit

pytestmark = pytest.mark.slow

_NOISE = np.random.default_rng(0).normal(size=(1, 4, 8, 8)).astype(np.float32)
_PAINTING = [
    ("A red fox!", {"steps": 3, "seed": 2**40 + 1}),
    ("Zoë's owl. " * 99, {"steps": 2, "seed": 1, "negative_prompt": "snow", "latents": _NOISE}),
    ("", {"steps": 1, "seed": 1, "guidance": 0}),
]
_SPEAKING = [
    (" Kick, the  BOOKKEEPER! <unk> İ ț 7 ", {"seed": 2**40 + 1, "speed": 0.7}),
    ("the red dog runs " * 16 + "home. And back.", {"seed": 1}),
]


def saved(page):
    with page.expect_download() as download:
        page.click("#reader button:text('Save')")
    return download.value.path()


def assert_twins(page, url, pipeline, cases, tolerance):
    found = page.evaluate(ASK, [url, [[text, sent(options)] for text, options in cases]])
    for (text, options), answer in zip(cases, found, strict=True):
        assert answer == near(plain(pipeline(text, **options)), tolerance)


@pytest.mark.filterwarnings("ignore:the prompt was cut")
@pytest.mark.parametrize("make", [painters.stable_diffusion, painters.xl_turbo, painters.sd3])
def test_pictures(page, site, device, make):
    url = site.publish(make.__name__, exported(make))
    with wgtorch.Pipeline(exported(make), device) as pipeline:
        assert_twins(page, url, pipeline, _PAINTING, 1)
        expected = np.asarray(pipeline("fox", steps=2, seed=7), int)
    if make is not painters.stable_diffusion:
        return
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


def test_speech(page, site, device):
    url = site.publish("mms", model := exported(voices.mms))
    with wgtorch.Pipeline(model, device) as pipeline:
        assert_twins(page, url, pipeline, _SPEAKING, 1e-3)
    visit(page, url)
    page.fill("#text", "Hello")
    page.click("#read")
    settle(page)
    samples, rate = soundfile.read(saved(page))
    assert (rate, samples.std() > 0.01) == (16000, True)
    page.fill("#text", "猫")
    page.click("#read")
    expect(page.locator("#error")).to_contain_text("no character")
    assert page.is_hidden("#spoken")
