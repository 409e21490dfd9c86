"""Qwen-VL's pictures of any shape, against transformers' own code. It needs no device."""

import numpy as np
import pytest
import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from tests.generation.seeing import QWENS, checkpoint, exported, llava, qwen2_5_vl, qwen3_vl
from wgtorch import WgtorchError
from wgtorch.exporter.generation.patch_encoder import PatchEncoder, patch_axes, patching_of
from wgtorch.exporter.generation.picture_chat import PictureChat
from wgtorch.exporter.sources.processors import sharp_picture
from wgtorch.program.vision import Vision
from wgtorch.reference.traits import aten_name


def chat_of(make, max_pixels=None):
    return PictureChat.of(*checkpoint(make)[:2], 4096, max_pixels)


@pytest.mark.parametrize(("least", "most"), [(1, 3), (4, 40), (64, 64), (256, 1280), (4, 16384)])
def test_every_picture_is_resized_as_the_processors_and_fits_the_program(least, most):
    model, processor, _ = checkpoint(qwen2_5_vl)
    images = type(processor.image_processor)(min_pixels=least * 28**2, max_pixels=most * 28**2)
    patching, count = patching_of(model, images, 2**20)
    vision = Vision("", "", 0, count, patching=patching)
    windows = patch_axes(vision)["windows", 0].max
    drawn = np.exp(np.random.default_rng(0).uniform(0, 9.5, (2000, 2))).astype(int).tolist()
    for width, height in [*drawn, (42, 70), (200, 1), (41, 8200)]:
        if max(width, height) > 200 * min(width, height):
            with pytest.raises(WgtorchError, match="200 times"):
                vision.counts((width, height))
            continue
        tall, wide = smart_resize(height, width, 28, patching.least, patching.most)
        assert patching.grid((width, height)) == (wide // 28, tall // 28)
        assert vision.counts((width, height)) == [wide * tall // 28**2]
        assert patching.windows((wide // 28, tall // 28)) <= windows


@pytest.mark.parametrize("make", QWENS)
def test_features_and_positions_are_the_models(make):
    chat, (model, processor, _) = chat_of(make), checkpoint(make)
    for sides in [(24, 48), (56, 33), (300, 4), (5, 900), (3, 3)]:
        picture = sharp_picture(*sides)
        with torch.no_grad():
            (features,) = PatchEncoder(model)(*next(chat.tiles(picture))).values()
            made = model.get_image_features(
                **processor.image_processor(picture, return_tensors="pt")
            )
        parts = [made.pooler_output, *made.get("deepstack_features", ())]
        torch.testing.assert_close(
            features, torch.cat([own for (own,) in parts], 1), atol=1e-4, rtol=1e-4
        )
    chat.require_same_logits(4096, 24)


def test_wrong_positions_are_noticed(monkeypatch):
    unshifted = lambda prompt: np.zeros((len(prompt), 3))  # noqa: E731
    monkeypatch.setattr("wgtorch.tasks.generation.rehearsal.shifts_of", unshifted)
    with pytest.raises(WgtorchError, match="other logits"):
        chat_of(qwen2_5_vl).require_same_logits(4096, 24)


def test_max_pixels():
    assert chat_of(qwen2_5_vl, 64 * 9).codec.vision.counts((500, 500)) == [9]
    assert chat_of(qwen2_5_vl).codec.vision.counts((500, 500)) == [36]
    with pytest.raises(WgtorchError, match=r"makes 15,625 tokens.* 4,096.*--max-pixels"):
        chat_of(qwen2_5_vl, 10**6).codec.vision.counts((1000, 1000))
    with pytest.raises(WgtorchError, match="at least the processor's least, 256"):
        chat_of(qwen2_5_vl, 10)
    with pytest.raises(WgtorchError, match="max_pixels is for Qwen-VL"):
        exported(llava, max_pixels=10**6)


@pytest.mark.slow
def test_angles_stay_in_float32():
    for program in exported(qwen3_vl, chunk=24, precision="fp16").programs.values():
        angles = [call.args[0] for call in program.chain if aten_name(call) in ("sin", "cos")]
        assert {program.tensor(index).dtype for index in angles} == {"float32"}
