"""The tasks on pictures, on programs whose answers are known."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.operators.variable import size
from tests.tasks import looking, programs
from wgtorch import Pipeline, WgtorchError, bundle, load, load_image
from wgtorch.exporter.sources.processors import sharp_picture
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks import drawing
from wgtorch.tasks import looking as running
from wgtorch.tasks.boxes import Box

PICTURE = sharp_picture(301, 157)


def enlarged(program, mode):
    scores = load_image(PICTURE, (1, 3, 7, 9), program.metadata)
    return torch.nn.functional.interpolate(torch.tensor(scores), (157, 301), mode=mode)[0].numpy()


@pytest.mark.parametrize("channels", [1, 3])
def test_a_mask_has_the_pictures_size(command, channels):
    (program := looking.mapper("mask", channels)).save("p")
    scores = enlarged(program, "bilinear")
    expected = scores.argmax(0) if channels == 3 else scores[0] > 0
    PICTURE.save("a.png")
    (answer,) = command("run", "p", "-i", "a.png", "-o", "b.png", "--json").json["answers"]
    np.testing.assert_array_equal(Image.open("b.png"), expected)
    shares = {each["index"]: each["share"] for each in answer["mask"]["classes"]}
    assert shares[1] == pytest.approx((expected == 1).mean())
    assert command("run", "p", "-i", "a.png", "-o", "b.npy").status == 0
    assert np.load("b.npy").shape == (1, channels, 7, 9)


def test_a_masks_classes_have_their_names(command):
    program, names = looking.mapper("mask", 3), ["sky", "road", "x" * 200]
    replace(program, metadata={**program.metadata, "labels": names}).save("p")
    PICTURE.save("a.png")
    given = "run", "p", "-i", "a.png", "-o", "b.png"
    (answer,) = command(*given, "--json").json["answers"]
    assert {c["index"]: c["label"] for c in answer["mask"]["classes"]} == dict(enumerate(names))
    assert names[2] in "".join(command(*given).out.split())


def test_depth_has_the_pictures_size(command, device):
    (program := looking.mapper("depth", 1)).save("p")
    expected = enlarged(program, "bicubic")[0]
    with Pipeline(program, device) as estimate:
        np.testing.assert_allclose(estimate(PICTURE), expected, atol=1e-4)
    PICTURE.save("a.png")
    assert "301 x 157 pixels" in command("run", "p", "-i", "a.png", "-o", "b.tif").out
    grey = 255 * (expected - expected.min()) / np.ptp(expected)
    np.testing.assert_allclose(Image.open("b.tif"), grey, atol=1.01)


@pytest.mark.parametrize("room", [2**28, 1000])
def test_a_list_is_read_first_and_then_run_in_batches(device, monkeypatch, room):
    monkeypatch.setattr(running, "_KEPT_BYTES", room)
    pictures = [sharp_picture(20 + n, 30 - n) for n in range(5)]
    with Pipeline(looking.mapper("depth", 1, size("batch", 1, 4, 2)), device) as estimate:
        alone, batches = [estimate(each) for each in pictures], []
        run = estimate._session.engine.run
        monkeypatch.setattr(
            estimate._session.engine, "run", lambda x: batches.append(len(x)) or run(x)
        )
        with pytest.raises(WgtorchError, match=r"item 6 of 6: absent\.png"):
            estimate([*pictures, "absent.png"])
        for found, expected in zip(estimate(pictures), alone, strict=True):
            np.testing.assert_array_equal(found, expected)
    assert batches == [4, 1]


def test_a_bad_picture_is_named_before_any_is_upscaled(device):
    tiles = []
    with Pipeline(programs.upscaler(), device) as upscale:
        with pytest.raises(WgtorchError, match=r"item 2 of 2: absent\.png"):
            upscale([PICTURE, "absent.png"], progress=lambda done, total: tiles.append(done))
        assert not tiles
        assert [each.size for each in upscale([sharp_picture(9, 7)] * 2)] == [(18, 14)] * 2


def test_a_threshold_in_per_cent_is_an_error(command):
    programs.finder().save("p")
    PICTURE.save("a.png")
    result = command("run", "p", "-i", "a.png", "--threshold", "50")
    assert result.status != 0
    assert "for 50%, give 0.5" in result.err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' file names are Unicode")
def test_names_that_are_not_utf_8(command):
    programs.finder().save("p")
    given, made = os.fsdecode(b"caf\xe9.png"), os.fsdecode(b"th\xe9.png")
    PICTURE.save(given)
    assert command("run", "p", "-i", given, "-o", made).status == 0
    assert Image.open(made).size == PICTURE.size
    assert command("run", "p", "-i", given, given).status == 0


def test_no_label_is_drawn_as_an_empty_square():
    labels = ["é", "ü", "猫", "犬", "\U0010ffff"]
    drawn = [drawing.draw_boxes(PICTURE, [Box(each, 0.5, 9, 9, 200, 99)]) for each in labels]
    assert len({each.tobytes() for each in drawn}) == len(labels)


def test_a_character_that_no_font_has_is_given_by_its_number(monkeypatch):
    if drawing._font("DejaVuSans.ttf"):
        assert drawing.legible("café Ж")[0] == "café Ж"
    monkeypatch.setattr(drawing, "_FONTS", ())
    assert drawing.legible("a 猫")[0] == "a U+732B"


def test_a_refusal_holds_wherever_a_picture_is_given(command):
    program = looking.mapper("depth", 1)
    program = replace(program, metadata=ImageSettings(refused="it is odd").as_metadata())
    assert json.loads(program.save("p").read_text())["version"] == "3"
    PICTURE.save("a.png")
    with pytest.raises(WgtorchError, match="because it is odd"):
        load_image("a.png", (1, 3, 7, 9), load("p").metadata)
    for words in (["run"], ["run", "--crop", "1"], ["verify"], ["bundle", "-o", "site"]):
        assert "because it is odd" in " ".join(command(*words, "p", "-i", "a.png").err.split())
    assert command("run", "p", "-i", "a.png", "--mean", "0.5").status == 0
    bundle(program, Path("site"))


def test_only_what_an_older_reader_would_misread_is_version_3(tmp_path):
    program = looking.mapper("depth", 1)
    own = {"crop": 0.9, "size": 224, "bgr": True, "preparation": "by its author's own code"}
    for image, version in ((own, "1"), ({"preparation": {"bgr": True}}, "3")):
        path = replace(program, metadata={"image": image}).save(tmp_path / version)
        assert json.loads(path.read_text())["version"] == version
    assert ImageSettings.from_metadata({"image": own}) == ImageSettings(crop=0.9)


def test_a_picture_beyond_the_processors_range_is_refused(device):
    with Pipeline(looking.echo(*looking.PREPARATIONS["in proportion"]), device) as features:
        assert features(sharp_picture(90, 60)).shape == (3 * 24 * 16,)
        with pytest.raises(WgtorchError, match="makes this picture 48 x 16"):
            features(sharp_picture(90, 30))
