"""A checkpoint's pixels and answers are its library's, or its pictures are refused."""

import numpy as np
import pytest
import torch
import transformers

from scripts.sweeps import processors as sweep
from wgtorch import Pipeline, WgtorchError, export, load_image
from wgtorch.exporter.sources.loading import load_model
from wgtorch.exporter.sources.processors import sharp_picture
from wgtorch.program.metadata import overridden

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "initializer_range": 0.3}
RESNET = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
PICTURES = [sharp_picture(*size) for size in ((192, 108), (101, 173))]


def saved(folder, model, processor):
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return f"hf:{folder}"


def side(length):
    return {"height": length, "width": length}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 56}}),
        ("DeiT", {"size": side(64), "crop_size": side(55)}),
        ("MobileViT", {"size": {"shortest_edge": 50}, "crop_size": side(57)}),
        ("EfficientNet", {"size": side(48), "rescale_offset": True, "resample": 0}),
        ("DPT", {"size": side(70), "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
        ("Yolos", {"size": {"shortest_edge": 150, "longest_edge": 230}}),
        ("DINOv3ViT", {"size": side(48)}),
    ],
)
def test_pixels_are_the_processors(kind, settings):
    name = f"{kind}ImageProcessor"
    verdict, reason = sweep.judge(lambda: sweep.from_transformers(name, settings))
    assert verdict in ("right", "close"), reason


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("sides", "crop"), [((48, 48), 0.9), ((32, 57), 1.15)])
def test_pixels_are_timms(mode, sides, crop):
    config = {"input_size": (3, *sides), "crop_mode": mode, "crop_pct": crop}
    config |= {"interpolation": "bicubic", "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    assert sweep.judge(lambda: sweep.from_timm(config))[0] == "right"


@pytest.mark.slow
def test_the_sweep():
    assert sweep.main([]) == 0


def test_the_crop_flag_replaces_the_processors_fit(tmp_path):
    model = transformers.ResNetModel(transformers.ResNetConfig(**RESNET))
    processor = transformers.DeiTImageProcessor(size=side(64), crop_size=side(56))
    image = load_model(saved(tmp_path, model, processor)).metadata["image"]
    covering = transformers.CLIPImageProcessor(
        size={"shortest_edge": 70}, crop_size=side(56), image_mean=0.5, image_std=0.5
    )
    found = load_image(PICTURES[0], (3, 56, 56), {"image": overridden(image, {"crop": 0.8})})
    np.testing.assert_allclose(found, covering(PICTURES[0]).pixel_values[0], atol=2.1 / 127)


def test_a_model_with_no_head_gives_features(tmp_path, device):
    model = transformers.ResNetModel(transformers.ResNetConfig(**RESNET))
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 28})
    with Pipeline(export(saved(tmp_path, model, processor)), device) as features:
        expected = model(**processor(PICTURES, return_tensors="pt")).pooler_output.detach()
        np.testing.assert_allclose(features(PICTURES), expected[..., 0, 0], atol=1e-4)


def test_a_processor_that_cannot_be_followed_gives_no_task(tmp_path):
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**RESNET))
    name = saved(tmp_path, model, transformers.PerceiverImageProcessor(size=side(24)))
    with pytest.warns(UserWarning, match="pictures are refused, because PerceiverImageProcessor"):
        metadata = load_model(name).metadata
    assert "task" not in metadata
    with pytest.raises(WgtorchError, match="cannot prepare pictures"):
        load_image(PICTURES[0], (1, 3, 24, 24), metadata)


def test_a_processor_that_cannot_be_loaded_is_not_taken_for_none(tmp_path):
    transformers.ResNetModel(transformers.ResNetConfig(**RESNET)).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Unheard"')
    with pytest.warns(UserWarning, match="cannot load its processor"):
        load_model(f"hf:{tmp_path}")


def yolos():
    config = transformers.YolosConfig(**SMALL, image_size=[64, 96], num_detection_tokens=5)
    size = {"shortest_edge": 80, "longest_edge": 133}
    return transformers.YolosForObjectDetection(config), transformers.YolosImageProcessor(size=size)


def padded_detr():
    widths = {f"{part}_{what}": n for part in ("encoder", "decoder") for what, n in DETR.items()}
    backbone = transformers.ResNetConfig(**RESNET, out_features=["stage1"])
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=5, init_std=0.3, **widths
    )
    size = {"max_height": 48, "max_width": 48}
    processor = transformers.DetrImageProcessor(size=size, pad_size=side(48))
    return transformers.DetrForObjectDetection(config), processor


DETR = {"layers": 1, "ffn_dim": 16, "attention_heads": 2}


def test_a_checkpoint_with_no_processor_reads_pictures_only_as_it_is_told(command):
    config = transformers.ResNetConfig(**RESNET, image_size=16)
    transformers.ResNetForImageClassification(config).save_pretrained("net")
    PICTURES[0].save("a.png")
    with pytest.raises(WgtorchError, match="has no image processor"):
        load_image("a.png", (1, 3, 16, 16), load_model("hf:net").metadata)
    assert command("export", "hf:net", "--mean", "0.5", "--no-check", "-o", "p").status == 0
    result = command("verify", "p", "--model", "hf:net", "-i", "a.png")
    assert result.status == 0, result.err


def test_sides_that_cannot_follow_the_processor_give_no_task(tmp_path):
    with pytest.warns(UserWarning, match=r"no task is recorded.*\[3, 64, 96\], not \[3, 80, 96\]"):
        program = export(saved(tmp_path, *yolos()), dynamic_shapes={})
    with pytest.raises(WgtorchError, match="cannot prepare pictures"):
        load_image(PICTURES[0], (1, 3, 64, 96), program.metadata)


@pytest.mark.slow
@pytest.mark.parametrize("make", [yolos, padded_detr])
def test_boxes(tmp_path, command, make):
    model, processor = make()
    assert command("export", saved(tmp_path / "m", model, processor), "-o", "p").status == 0
    for picture in PICTURES:
        picture.save("a.png")
        outputs = model(**processor(picture, return_tensors="pt"))
        (theirs,) = processor.post_process_object_detection(outputs, 0, [picture.size[::-1]])
        (ours,) = command("run", "p", "-i", "a.png", "--threshold", "0", "--json").json["answers"]
        expected = torch.column_stack([theirs["scores"], theirs["boxes"]]).tolist()
        found = [[*box.values()][1:] for box in ours["boxes"]]
        np.testing.assert_allclose(found, sorted(expected, reverse=True), atol=0.01, rtol=1e-3)
        assert command("run", "p", "-i", "a.png", "-o", "b.npz").status == 0
        np.testing.assert_allclose(np.load("b.npz")["logits"], outputs.logits.detach(), atol=1e-3)


@pytest.mark.slow
def test_depth_anything(tmp_path, device):
    layers = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
    backbone = transformers.Dinov2Config(**SMALL | layers, image_size=70, patch_size=14)
    widths = {"reassemble_hidden_size": 16, "fusion_hidden_size": 8, "head_hidden_size": 4}
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, neck_hidden_sizes=[4, 4, 8, 8], initializer_range=0.2, **widths
    )
    model = transformers.DepthAnythingForDepthEstimation(config)
    processor = transformers.DPTImageProcessor(
        size=side(70), keep_aspect_ratio=True, ensure_multiple_of=14
    )
    theirs = transformers.pipeline("depth-estimation", model.eval(), image_processor=processor)
    with Pipeline(export(saved(tmp_path, model, processor)), device) as estimate:
        for picture in [*PICTURES, sharp_picture(99, 99)]:
            expected = theirs(picture)["predicted_depth"].numpy()
            assert np.ptp(expected) > 0
            np.testing.assert_allclose(estimate(picture), expected, atol=1e-3 * expected.max())


@pytest.mark.slow
def test_segformer(tmp_path, device):
    config = transformers.SegformerConfig(
        hidden_sizes=[8] * 4, depths=[1] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=8
    )
    config.num_labels, config.initializer_range = 7, 0.3
    model = transformers.SegformerForSemanticSegmentation(config)
    processor = transformers.SegformerImageProcessor(size=side(64))
    with Pipeline(export(saved(tmp_path, model, processor)), device) as segment:
        outputs = model(**processor(PICTURES[0], return_tensors="pt"))
        (expected,) = processor.post_process_semantic_segmentation(outputs, [(108, 192)])
        assert len(expected.unique()) > 2
        assert (segment(PICTURES[0]) != expected.numpy()).mean() < 1e-3
