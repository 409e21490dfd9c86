"""Published models, from the command line, against transformers' pipelines."""

import shutil
import subprocess

import numpy as np
import pytest
import skimage.data
import soundfile
import torch
import transformers
from PIL import Image

from wgtorch.tasks.inputs.audio import load_audio

pytestmark = pytest.mark.slow

TEXTS = [
    "A gorgeous, witty film.",
    "Zoë Krzyżewski left Düsseldorf 🙂 for New York's UNICEF office.",
]
SPEECH = (
    "The quick brown fox jumps over the lazy dog. We walked along the river until the sun went "
    "down, and then we found a small hotel near the station. In the morning it was raining, so we "
    "stayed inside and read the newspaper. After lunch the weather was better. We took the train "
    "to the coast, and spent the afternoon on the beach. My brother wanted to swim, but the water "
    "was too cold. In the evening we had fish for dinner, and talked about the journey home."
)


def answers(command, name, *given, flags=()):
    exported = command("export", f"hf:{name}", "-o", "p", *flags)
    assert exported.status == 0, exported.err
    report = command("run", "p", *given, "--json").json
    return [each[report["task"]] for each in report["answers"]]


@pytest.fixture
def speech(tmp_path):
    """Past 30 s, at 22,050 samples a second."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    subprocess.run(["espeak-ng", "-s", "150", "-w", tmp_path / "a.wav", SPEECH], check=True)
    assert soundfile.info(tmp_path / "a.wav").duration > 30
    return tmp_path / "a.wav"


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


def test_embeddings(command):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    states = transformers.pipeline("feature-extraction", name)(TEXTS)
    means = np.array([np.mean(each[0], 0) for each in states])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(answers(command, name, "--text", *TEXTS), expected, atol=1e-5)


def test_letters(command, speech):
    """With windows of 10 s, which a software adapter gets through."""
    name, flags = "facebook/wav2vec2-base-960h", ["--size", "length=400..160000", "batch=1"]
    listen = transformers.pipeline("automatic-speech-recognition", name, chunk_length_s=10)
    expected = listen(load_audio(speech, 16000))["text"]
    assert "RIVER" in expected
    assert answers(command, name, "-i", speech, flags=flags) == [expected]


def test_dictation(command, speech):
    name = "openai/whisper-tiny"
    listen = transformers.pipeline("automatic-speech-recognition", name, chunk_length_s=30)
    expected = listen(load_audio(speech, 16000), generate_kwargs={"num_beams": 1})["text"].strip()
    assert "journey" in expected
    assert command("export", f"hf:{name}", "--generate", "-o", "p").status == 0
    assert command("generate", "p", "-i", speech, "--json").json["text"] == expected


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
