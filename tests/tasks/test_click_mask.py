"""Points and boxes to masks, against transformers' processor and model."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.tasks.several import CAT, exported, folder_of, sam, sam2, verdicts
from wgtorch import Pipeline, WgtorchError
from wgtorch.runtime.gpu.resident import GpuTensor
from wgtorch.runtime.gpu.runner import Runner

pytestmark = pytest.mark.slow

BOX = [10, 5, 60.5, 70]
PROMPTS = [
    ({"points": [(60, 30)]}, {"input_points": [[[[60, 30]]]]}),
    ({"box": BOX}, {"input_boxes": [[BOX]]}),
    (
        {"points": np.array([(20, 9), (70, 70)]), "negative_points": [(3, 40)], "box": BOX},
        {
            "input_points": [[[[20, 9], [70, 70], [3, 40]]]],
            "input_labels": [[[1, 1, 0]]],
            "input_boxes": [[BOX]],
        },
    ),
]


def theirs(make, picture, prompt):
    name = make.__name__.capitalize()
    processor = getattr(transformers, f"{name}Processor").from_pretrained(folder_of(make))
    model = getattr(transformers, f"{name}Model").from_pretrained(folder_of(make))
    inputs = processor(images=picture, return_tensors="pt", **prompt)
    with torch.no_grad():
        outputs = model(**inputs)
    sizes = [inputs["original_sizes"], *([inputs["reshaped_input_sizes"]] if make is sam else [])]
    (masks,) = processor.post_process_masks(outputs.pred_masks, *sizes)
    mask = masks[0, outputs.iou_scores.argmax()].numpy()
    assert 0.02 < mask.mean() < 0.98
    return mask


@pytest.mark.parametrize("make", [sam, sam2])
def test_masks_are_transformers(make, device):
    assert verdicts(make) == ["right"] * 3
    with Pipeline(exported(make), device) as segment:
        for picture in (CAT, CAT.rotate(90, expand=True)):
            for options, prompt in PROMPTS:
                mask = segment(picture, **options)
                assert (mask.dtype, mask.shape) == (bool, picture.size[::-1])
                assert (mask != theirs(make, picture, prompt)).mean() < 1e-3


def test_a_picture_is_encoded_once_until_it_changes(device, monkeypatch, tmp_path):
    runs, submit = [], Runner.submit

    def noted(runner, *inputs):
        if "bits" not in runner.program.outputs:
            runs.append("decoder" if isinstance(inputs[-1], GpuTensor) else "encoder")
        return submit(runner, *inputs)

    monkeypatch.setattr(Runner, "submit", noted)
    picture, file = CAT.copy(), tmp_path / "cat.png"
    with Pipeline(exported(sam), device) as segment:
        first = segment(picture, points=[(60, 30)])
        segment(picture.copy(), box=BOX)
        assert runs == ["encoder", "decoder", "decoder"]
        picture.paste("blue", (0, 0, 90, 60))
        assert (segment(picture, points=[(60, 30)]) != first).any()
        for each, count in ((picture, 3), (picture, 3), (CAT, 4)):
            each.save(file)
            last = segment(file, points=[(60, 30)])
            assert runs.count("encoder") == count
        assert (last == first).all()
        large = CAT.resize((301, 500))
        for count, corner in enumerate(((0, 0), (300, 499), (0, 217)), 5):
            large.putpixel(corner, (1, 2, 3))
            for _ in range(2):
                segment(large, points=[(60, 30)])
                assert runs.count("encoder") == count
        for options, cause in [
            ({}, "say what to mask"),
            ({"points": (60, 30)}, r"a list of \(x, y\)"),
            ({"points": [(60, float("nan"))]}, r"a list of \(x, y\)"),
            ({"points": [(30, 90)]}, "outside the picture, which is 113 x 75"),
            ({"box": (30, 80, 60, 99)}, "the box is outside the picture"),
            ({"points": [(1, 1)] * 64}, "takes 63 points"),
            ({"box": (9, 9, 3, 20)}, "left, top, right, bottom"),
        ]:
            with pytest.raises(WgtorchError, match=cause):
                segment(CAT, **options)


def test_the_command_writes_the_mask(command):
    CAT.save("cat.png")
    exported(sam).save("sam")
    flags = ["--point", "20,9", "70,70", "--negative-point", "3,40", "--box", "10,5,60.5,70"]
    ran = command("run", "sam", "-i", "cat.png", *flags, "-o", "mask.png")
    assert ran.status == 0, ran.err
    assert (
        np.asarray(Image.open("mask.png")) != 255 * theirs(sam, CAT, PROMPTS[2][1])
    ).mean() < 1e-3
    assert "--point X,Y" in command("run", "sam", "-i", "cat.png").err


def test_fp16_and_int4_verify(command):
    CAT.save("cat.png")
    exported(sam).save("sam")
    made = command("convert", "sam", "--fp16", "--quantize", "int4", "-i", "cat.png", "-o", "p")
    assert made.status == 0, made.err
    source = f"hf:{folder_of(sam)}"
    checked = command("verify", "p", "-i", "cat.png", "--point", "60,30", "--model", source)
    assert checked.status == 0, checked.out + checked.err
    assert "in program 'decoder'" in checked.out
    assert "is transformers's" in checked.out
