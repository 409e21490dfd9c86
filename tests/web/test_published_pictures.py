"""Published models of pictures, from the command line and in the page, against their libraries."""

import numpy as np
import pytest
import skimage.data
import timm
import transformers
from PIL import Image

import wgtorch
from tests.cli.conftest import command  # noqa: F401
from tests.web.twins import CONVERSIONS, sent
from tests.web.visiting import choose, png, scores, visit

pytestmark = pytest.mark.slow

PHOTOGRAPH = Image.fromarray(skimage.data.coffee()).resize((960, 540))
"""At 16:9, a centre crop has an odd margin."""
ASK = f"""async ([url, given]) => {{ {CONVERSIONS}
    const {{ session }} = await import(`${{url}}demo/page.js`);
    return plain(await session.pipeline(revived(given)));
}}"""


@pytest.fixture
def shown(command, page, site):  # noqa: F811
    """Exports a model, and gives the photograph to the command line and to the page."""

    def show(name, *flags, picture=PHOTOGRAPH):
        exported = command("export", name, "-o", "p")
        assert exported.status == 0, exported.err
        picture.save("a.png")
        report = command("run", "p", "-i", "a.png", "--json", *flags).json
        visit(page, url := site.publish(name.rpartition("/")[2], wgtorch.load("p")))
        choose(page, png(picture))
        return report, lambda: page.evaluate(ASK, [url, sent(picture)])

    return show


def test_resnet_50(shown, page):
    name = "microsoft/resnet-50"
    expected = transformers.pipeline("image-classification", name)(PHOTOGRAPH)
    report, _ = shown(f"hf:{name}")
    (top,) = report["outputs"][0]["top"]
    for ours, listed, theirs in zip(top, scores(page), expected, strict=True):
        assert ours["label"] == listed[0] == theirs["label"]
        assert ours["probability"] == pytest.approx(theirs["score"], abs=1e-4)
        assert float(listed[1][:-1]) == pytest.approx(100 * theirs["score"], abs=0.06)


def test_resnet_18_of_timm(shown, page):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(PHOTOGRAPH)[None])[0].softmax(0).topk(5)
    report, _ = shown("timm:timm/resnet18.a1_in1k")
    (top,) = report["outputs"][0]["top"]
    assert [each["index"] for each in top] == expected.indices.tolist()
    chances = expected.values.tolist()
    assert [each["probability"] for each in top] == pytest.approx(chances, abs=1e-4)
    assert [float(s[:-1]) / 100 for _, s in scores(page)] == pytest.approx(chances, abs=6e-4)


def test_dinov2(shown, page):
    name = "facebook/dinov2-small"
    theirs = transformers.pipeline("image-feature-extraction", name)
    _, ask = shown(f"hf:{name}", "-o", "b.npz")
    np.testing.assert_allclose(np.load("b.npz")["last_hidden_state"], theirs(PHOTOGRAPH), atol=1e-3)
    np.testing.assert_allclose(ask(), theirs(PHOTOGRAPH, pool=True)[0], atol=1e-3)
    assert page.text_content("#result-note").startswith("384 numbers")


def test_detr(shown, page):
    """On a wide strip, which has a quarter of the pixels that a photograph gets."""
    name, strip = "facebook/detr-resnet-50", Image.new("RGB", (1400, 217), "grey")
    strip.paste(PHOTOGRAPH.resize((325, 217)), (500, 0))
    expected = transformers.pipeline("object-detection", name)(strip)
    expected.sort(key=lambda box: -box["score"])
    page.set_default_timeout(900_000)
    report, _ = shown(f"hf:{name}", "-o", "b.png", picture=strip)
    ours = report["answers"][0]["boxes"]
    assert len(ours) == len(expected) > 0
    for box, listed, theirs in zip(ours[:8], scores(page), expected[:8], strict=True):
        label, score, *edges = box.values()
        assert label == listed[0] == theirs["label"]
        assert score == pytest.approx(theirs["score"], abs=1e-4)
        assert float(listed[1][:-1]) == pytest.approx(100 * theirs["score"], abs=0.06)
        # The pipeline rounds edges towards zero.
        assert edges == pytest.approx([*theirs["box"].values()], abs=1.01)
