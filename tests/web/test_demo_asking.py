"""The page's views in which the visitor says what to look for."""

import numpy as np
import pytest

import wgtorch
from tests.tasks import several
from tests.web.visiting import HOSTILE, choose, png, scores, settle, visit

pytestmark = pytest.mark.slow


def shown(labels):
    return [(each.label, f"{each.score:.1%}") for each in labels]


@pytest.mark.parametrize("make", [several.clip, several.siglip])
def test_labels_of_a_picture(page, site, device, make):
    visit(page, site.publish(make.__name__, model := several.exported(make)))
    choose(page, png(np.asarray(several.CAT)))
    labels = ["A cat's  ΟΔΟΣ!", "ﬁ 猫猫 Zoë", HOSTILE[:24]]
    page.fill("#candidates", " , ".join(labels))
    page.press("#candidates", "Enter")
    settle(page)
    with wgtorch.Pipeline(model, device) as pipeline:
        assert scores(page) == shown(pipeline(several.CAT, labels=labels))
    page.click("#benchmark")
    settle(page)


def test_labels_of_a_text(page, site, device):
    visit(page, site.publish("nli", program := several.exported(several.nli)))
    page.fill("#text", "the cat sat")
    page.fill("#candidates", "cat, a dog")
    page.press("#candidates", "Enter")
    settle(page)
    with wgtorch.Pipeline(program, device) as pipeline:
        assert scores(page) == shown(pipeline("the cat sat", labels=["cat", "a dog"]))


def test_the_answer_to_a_question(page, site, device):
    visit(page, site.publish("reader", program := several.exported(several.byte_reader)))
    page.fill("#text", context := f"The cat's  hat, é 🙂 {HOSTILE}")
    page.fill("#question", "a cat?")
    page.press("#question", "Enter")
    settle(page)
    with wgtorch.Pipeline(program, device) as pipeline:
        spans = pipeline(("a cat?", context))
    assert scores(page) == [(span.text, f"{span.score:.1%}") for span in spans]
    assert page.text_content("#marked") == context
    assert page.text_content("mark") == spans[0].text


CLICKS = """async ([url, file]) => {
    const segment = await (await import(`${url}pipeline.js`)).pipeline();
    const bitmap = await createImageBitmap(new Blob([Uint8Array.from(file)]));
    const pen = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
    const runs = [], onRun = ({ program }) => runs.push(program);
    pen.drawImage(bitmap, 0, 0);
    const mask = await segment(bitmap, { box: [10, 5, 60, 70], onRun });
    for (const given of [bitmap, pen.canvas]) await segment(given, { points: [[9, 9]], onRun });
    pen.fillRect(0, 0, 40, 40);
    await segment(pen.canvas, { points: [[9, 9]], onRun });
    segment.destroy();
    return [runs, [...mask]];
}"""


def test_clicks_on_a_picture(page, site, device):
    url, cat = (
        site.publish("sam2", model := several.exported(several.sam2)),
        np.asarray(several.CAT),
    )
    runs, mask = page.evaluate(CLICKS, [url, list(png(cat))])
    assert runs == ["encoder", "decoder", "decoder", "decoder", "encoder", "decoder"]
    visit(page, url)
    choose(page, png(cat))
    stage = page.locator("#picture").bounding_box()
    page.mouse.dblclick(stage["x"] + stage["width"] / 2, stage["y"] + stage["height"] / 2)
    settle(page)
    drawn = page.evaluate("[...canvas.getContext('2d').getImageData(0, 0, 113, 75).data]")
    tinted = (np.reshape(drawn, (75, 113, 4))[..., :3] != cat).any(-1)
    with wgtorch.Pipeline(model, device) as segment:
        assert np.mean(segment(several.CAT, box=[10, 5, 60, 70]).ravel() != mask) < 1e-3
        assert np.mean(segment(several.CAT, points=[(56.5, 37.5)]) != tinted) < 0.02
