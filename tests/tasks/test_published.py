"""Published models, from the command line, against transformers' pipelines."""

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from PIL import Image

pytestmark = pytest.mark.slow

TEXTS = [
    "A gorgeous, witty film.",
    "Zoë Krzyżewski left Düsseldorf 🙂 for New York's UNICEF office.",
]


def answers(command, name, *given, flags=()):
    exported = command("export", f"hf:{name}", "-o", "p", *flags)
    assert exported.status == 0, exported.err
    report = command("run", "p", *given, "--json").json
    return [each[report["task"]] for each in report["answers"]]


def test_labels(command):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = transformers.pipeline("text-classification", name)(TEXTS, top_k=2)
    for ours, theirs in zip(answers(command, name, "--text", *TEXTS), expected, strict=True):
        assert ours == [pytest.approx(each, abs=1e-5) for each in theirs]


def test_spans(command):
    name = "dslim/bert-base-NER"
    expected = transformers.pipeline("ner", name, aggregation_strategy="first")(TEXTS[1])
    (ours,) = answers(command, name, "--text", TEXTS[1])
    assert len(ours) >= 3
    assert [(s["label"], s["start"], s["end"], s["score"]) for s in ours] == [
        (s["entity_group"], s["start"], s["end"], pytest.approx(s["score"], abs=1e-5))
        for s in expected
    ]


def test_boxes(command):
    name, photograph = "facebook/detr-resnet-50", Image.fromarray(skimage.data.coffee())
    photograph.save("a.png")
    expected = transformers.pipeline("object-detection", name)(photograph)
    (ours,) = answers(command, name, "-i", "a.png", "-o", "b.png")
    assert "cup" in [box["label"] for box in ours]
    for box, theirs in zip(ours, sorted(expected, key=lambda box: -box["score"]), strict=True):
        label, score, *edges = box.values()
        assert (label, score) == (theirs["label"], pytest.approx(theirs["score"], abs=5e-3))
        # The pipeline rounds edges towards zero.
        assert edges == pytest.approx([*theirs["box"].values()], abs=1.1)


def test_a_picture(command):
    """A seeded Swin2SR, on one whole tile."""
    torch.manual_seed(0)
    sizes = {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4, "image_size": 16}
    model = transformers.Swin2SRForImageSuperResolution(transformers.Swin2SRConfig(**sizes)).eval()
    model.save_pretrained("swin")
    transformers.Swin2SRImageProcessor().save_pretrained("swin")
    pixels = skimage.data.coffee()[:16, :16]
    Image.fromarray(pixels).save("a.png")
    assert answers(command, "swin", "-i", "a.png", "-o", "b.png") == [{"width": 32, "height": 32}]
    (made,) = model(torch.tensor(pixels).permute(2, 0, 1)[None] / 255).reconstruction.detach()
    expected = made.clamp(0, 1).permute(1, 2, 0).numpy() * 255
    assert np.abs(np.asarray(Image.open("b.png")) - expected).max() <= 0.51
