"""Pictures and speech from a text: the page's views."""

import copy
import dataclasses

import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.sync_api import expect

import wgtorch
from tests.tasks import painters, voices
from tests.tasks.several import exported
from tests.web.visiting import HOLD, resized, settle, visit
from wgtorch.exporter.pipeline import made_up_sample
from wgtorch.web import variants
from wgtorch.web.bundle import bundle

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


PAINT = """async ([url, room]) => {
    const { pipeline } = await import(`${url}pipeline.js`);
    const { requestDevice } = await import(`${url}wgtorch.js`);
    const device = await requestDevice(), limits = {}, told = [];
    for (const name in device.limits) limits[name] = device.limits[name];
    if (room) limits.maxStorageBufferBindingSize = room;
    Object.defineProperty(device, "limits", { value: limits });
    const paint = await pipeline(url, { device });
    const onTiled = (message) => told.push(message);
    const { data } = await paint("fox", { steps: 1, guidance: 1, seed: 1, onTiled });
    const { verify } = await import(`${url}verify.js`);
    const verdict = await verify(paint.model.programs.vae_decoder).then(({ ok }) => ok, String);
    paint.destroy();
    return [[...data], told, verdict];
}"""


@pytest.mark.filterwarnings("ignore:this device has no room", "ignore:fp16 ranges")
def test_only_a_device_with_no_room_decodes_in_tiles(page, site, device, monkeypatch):
    model, small = exported(painters.oblong), copy.copy(device)
    limit = {"binding_bytes": painters.ROOM_FOR_TILES}
    small.target = dataclasses.replace(device.target, **limit)
    monkeypatch.setattr(variants, "_DEFAULT", dataclasses.replace(variants._DEFAULT, **limit))
    references = [wgtorch.record_references(model, made_up_sample(model))]
    assert bundle(model, site.root / "tiles", demo=False, references=references).oversized == {}
    for own, room in ((device, None), (small, painters.ROOM_FOR_TILES)):
        found, told, verdict = page.evaluate(PAINT, [f"{site.url}tiles/", room])
        with wgtorch.Pipeline(model, own) as paint:
            expected = np.asarray(paint("fox", steps=1, guidance=1, seed=1).convert("RGBA"), int)
        assert abs(np.reshape(found, expected.shape) - expected).max() <= 1
        assert ["tiles of 64 pixels" in each for each in told] == [True] * bool(room)
        assert "decodes in tiles" in verdict if room else verdict is True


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
