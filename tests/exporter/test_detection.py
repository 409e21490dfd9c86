"""Regions, deformable convolutions and the choice of boxes, against torchvision's own."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torchvision import ops
from torchvision.models import detection

import wgtorch
from tests.exporter.support import Holder


def scattered(count, field=60):
    generator = torch.Generator().manual_seed(count)
    corners, sides = torch.rand(2, count, 2, generator=generator)
    boxes = torch.cat([corners * field, corners * field + sides * 20], 1)
    return boxes, torch.rand(count, generator=generator)


def test_eager_suppression_is_torchvisions():
    (boxes, scores), labels = scattered(300), torch.arange(300) % 3
    assert wgtorch.nms(boxes, scores, 0.3, 20).equal(ops.nms(boxes, scores, 0.3)[:20])
    expected = [i for i in ops.batched_nms(boxes, scores, labels, 0.3).tolist() if scores[i] > 0.6]
    kept = wgtorch.nms(
        boxes[None], scores[None], 0.3, 200, labels=labels[None], score_threshold=0.6
    )
    assert kept.tolist() == [expected + [-1] * (200 - len(expected))]
    assert wgtorch.nms(boxes[:0], scores[:0], 0.5, 2).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"scores": torch.ones(4)}, r"\[5, 4\], \[4\]"),
        ({"labels": torch.ones(5)}, "labels integers"),
        ({"iou_threshold": 50}, "from 0 to 1"),
        ({"max_count": 5000}, "from 1 to 2048"),
    ],
)
def test_bad_arguments_are_named(change, words):
    boxes, scores = scattered(5)
    arguments = {"boxes": boxes, "scores": scores, "iou_threshold": 0.5, "max_count": 3}
    with pytest.raises(wgtorch.WgtorchError, match=words):
        wgtorch.nms(**arguments | change)


def test_torchvisions_nms_points_to_ours():
    with pytest.raises(wgtorch.WgtorchError, match=r"wgtorch\.nms"):
        wgtorch.export(lambda boxes, scores: boxes[ops.nms(boxes, scores, 0.5)], scattered(5))


def two_stages():
    def forward(self, x, boxes, scores):
        offsets, mask = self.offsets(x).split([24, 12], 1)
        features = self.deformed(x, offsets, mask.sigmoid())
        kept = wgtorch.nms(boxes, scores, 0.4, 6)
        return ops.roi_align(features, [boxes[kept]], (2, 3), 0.125, aligned=True), kept

    torch.manual_seed(0)
    window = {"kernel_size": (3, 2), "stride": (1, 2), "padding": (2, 1), "dilation": (2, 1)}
    offsets, deformed = torch.nn.Conv2d(4, 36, **window), ops.DeformConv2d(4, 6, **window, groups=2)
    module = Holder(forward, offsets=offsets, deformed=deformed)
    return module, (3 * torch.randn(1, 4, 11, 19), *scattered(40))


def test_two_stages_match(device):
    module, inputs = two_stages()
    with wgtorch.Runner(wgtorch.export(module, inputs), device) as runner:
        torch.testing.assert_close(runner(*inputs), module(*inputs), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_two_stages_verify(device, precision):
    wgtorch.assert_verifies(*two_stages(), device=device, precision=precision)


@pytest.mark.slow
def test_images_and_counts_vary(device):
    module, inputs = two_stages()
    count, sides = (
        Dim("count", min=1, max=300),
        {2: Dim("h", min=4, max=20), 3: Dim("w", min=4, max=30)},
    )
    program = wgtorch.export(module, inputs, dynamic_shapes=((sides, {0: count}, {0: count}),))
    with wgtorch.Runner(program, device) as runner:
        for height, width, boxes in ((20, 30, 300), (5, 7, 1), (13, 4, 131)):
            inputs = (torch.randn(1, 4, height, width), *scattered(boxes))
            torch.testing.assert_close(runner(*inputs), module(*inputs), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_a_box_of_no_image_faults(device):
    x, boxes = torch.ones(2, 1, 4, 4), torch.tensor([[1.0, 0, 0, 2, 2]])
    program = wgtorch.export(lambda x, boxes: ops.roi_align(x, boxes, 2), (x, boxes), check=False)
    with (
        wgtorch.Runner(program, device) as runner,
        pytest.raises(wgtorch.WgtorchError, match="no image"),
    ):
        runner(x, boxes + 1)


@pytest.fixture(scope="module")
def ssdlite():
    """Random weights, with norms fitted to the image so that boxes and scores spread out."""
    torch.manual_seed(0)
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    images = torch.nn.functional.interpolate(torch.rand(4, 3, 12, 16), (240, 360), mode="bilinear")
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.head(list(model.backbone(model.transform(list(images))[0].tensors).values()))
    return model.eval(), images[0]


@pytest.mark.slow
def test_the_ssdlite_example_gives_torchvisions_detections(device, ssdlite):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/detect_with_ssdlite.py")
    model, image = ssdlite
    with wgtorch.Runner(wgtorch.export(example["Detector"](model), image), device) as runner:
        found = runner(image)
    with torch.no_grad():
        (expected,) = model([image])
    assert len(expected["labels"]) == 300
    torch.testing.assert_close(found["scores"], expected["scores"], rtol=1e-4, atol=0)
    # Two scores that differ only by rounding may come in either order.
    ours, theirs = (torch.column_stack([*each.values()]) for each in (found, expected))
    order = torch.cdist(theirs.double(), ours.double()).argmin(1)
    assert len(order.unique()) == 300
    torch.testing.assert_close(ours[order], theirs, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_a_detectors_own_post_processing_points_to_nms(ssdlite):
    model, image = ssdlite
    with pytest.raises(wgtorch.WgtorchError, match=r"wgtorch\.nms"):
        wgtorch.export(model, ([image],))
