import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from wgtorch import WgtorchError, load_image

COLOUR = np.random.default_rng(0).integers(0, 4, (12, 20, 3), np.uint8) * 85
GREY = COLOUR[..., 0]


def planes(pixels):
    return np.broadcast_to(np.atleast_3d(pixels), COLOUR.shape).transpose(2, 0, 1)[None] / 255


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif)


FORMS = {
    "colour.png": (COLOUR, Image.fromarray(COLOUR).save),
    "colour.BMP": (COLOUR, Image.fromarray(COLOUR).save),
    "alpha.png": (COLOUR, Image.fromarray(COLOUR).convert("RGBA").save),
    "palette.png": (COLOUR, Image.fromarray(COLOUR).quantize(64).save),
    "cmyk.tiff": (COLOUR, Image.fromarray(COLOUR).convert("CMYK").save),
    "rotated.png": (COLOUR, rotated),
    "rotated.tiff": (COLOUR, rotated),
    "grey.png": (GREY, Image.fromarray(GREY).save),
    "grey and alpha.png": (GREY, Image.fromarray(GREY).convert("LA").save),
    "16-bit.png": (GREY, Image.fromarray(GREY.astype("u2") * 257).save),
    "16-bit.pgm": (GREY, Image.fromarray(GREY.astype("u2") * 257).save),
    "big-endian.tiff": (GREY, Image.fromarray((GREY.astype("u2") * 257).astype(">u2")).save),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_result(tmp_path, name):
    pixels, write = FORMS[name]
    write(tmp_path / name)
    Image.fromarray(pixels).save(tmp_path / "clean.png")
    tensor = load_image(tmp_path / name, (1, 3, 12, 20))
    assert tensor.dtype == np.float32
    np.testing.assert_allclose(tensor, planes(pixels), atol=1e-6)
    resized, clean = (load_image(tmp_path / n, (1, 3, 7, 9)) for n in (name, "clean.png"))
    np.testing.assert_allclose(resized, clean, atol=1.01 / 255 if pixels is GREY else 0)


@pytest.mark.parametrize("size", [(451, 300), (97, 233), (64, 64)])
@pytest.mark.parametrize("crop", [0.875, 0.95, 1.0])
def test_preparation_is_torchvisions(tmp_path, size, crop):
    transforms = pytest.importorskip("torchvision.transforms")
    image = Image.fromarray(COLOUR).resize(size)
    image.save(tmp_path / "a.png")
    statistics = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    steps = [
        transforms.Resize(int(96 / crop), transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(96),
        transforms.ToTensor(),
        transforms.Normalize(**statistics),
    ]
    metadata = {"image": {**statistics, "crop": crop, "interpolation": "bicubic"}}
    got = load_image(tmp_path / "a.png", (3, 96, 96), metadata)
    np.testing.assert_allclose(got, transforms.Compose(steps)(image), atol=1e-6)


def test_other_layouts(tmp_path):
    Image.fromarray(COLOUR).save(path := tmp_path / "a.png")
    np.testing.assert_array_equal(load_image(path, (1, 12, 20, 3), dtype="uint8")[0], COLOUR)
    luminance = COLOUR @ [0.299, 0.587, 0.114] / 255
    np.testing.assert_allclose(load_image(path, (1, 1, 12, 20))[0, 0], luminance, atol=1 / 255)


def test_refusals(tmp_path):
    Image.fromarray(COLOUR).save(path := tmp_path / "a.png")
    with pytest.raises(WgtorchError, match=r"cannot fill an input of float32 \[1, 128\]"):
        load_image(path, (1, 128))
    with pytest.raises(WgtorchError, match="mean has 2 numbers, for 3 channels"):
        load_image(path, (3, 8, 8), {"image": {"mean": [0, 1]}})
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(WgtorchError, match=r"a\.png: cannot read it as an image"):
        load_image(path, (3, 8, 8))
    Image.new("1", (10_000, 10_000)).save(path)
    with pytest.raises(WgtorchError, match="exceeds limit"):
        load_image(path, (3, 8, 8))
    Image.new("1", (1, 60_000)).save(path)
    with pytest.raises(WgtorchError, match="too large"):
        load_image(path, (3, 224, 224), {"image": {"crop": 1}})


def test_a_32_bit_image_is_not_taken_for_a_dark_one(tmp_path):
    Image.fromarray(GREY.astype(np.int32)).save(tmp_path / "wide.tiff")
    with pytest.raises(WgtorchError, match="no known range"):
        load_image(tmp_path / "wide.tiff", (1, 3, 12, 20))


@pytest.mark.parametrize("name", FORMS)
def test_a_pil_image_gives_what_its_file_does_and_is_left_as_it_was(tmp_path, name):
    FORMS[name][1](path := tmp_path / name)
    with Image.open(path) as image:
        image.load()
        before = image.size, image.tobytes(), dict(image.getexif())
        np.testing.assert_array_equal(load_image(image, (3, 7, 9)), load_image(path, (3, 7, 9)))
        assert (image.size, image.tobytes(), dict(image.getexif())) == before


@pytest.mark.parametrize("mode", ["RGBX", "RGBa", "La", "PA", "HSV", "YCbCr", "LAB", "1"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_every_pil_mode_fills_every_input(mode, channels):
    start = {"RGBa": "RGBA", "La": "LA", "PA": "P"}.get(mode, "RGB")
    white = Image.new("RGB", (2, 2), "white").convert(start).convert(mode)
    np.testing.assert_allclose(load_image(white, (channels, 2, 2)), 1, atol=0.02)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (COLOUR, "takes a path or a PIL image, not ndarray"),
        (Image.new("I", (2, 2)), "the image: a 32-bit image has no known range"),
        (Image.new("F", (2, 2)), "floating-point image has no known range"),
        (Image.new("RGB", (0, 2)), "it has no pixels"),
        (io.BytesIO(b"some text"), "it is damaged, or none of .*JPEG, PNG"),
        (io.BytesIO(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"), "cannot read it as an image"),
        (io.BytesIO(b"\0\0\0\x18ftypmif1\0\0\0\0mif1heix"), "cannot read it as an image"),
    ],
)
def test_what_is_no_picture_is_named(source, message):
    with pytest.raises(WgtorchError, match=message):
        load_image(source, (3, 8, 8))


@pytest.mark.parametrize("top", [15, 100, 1023, 4095])
@pytest.mark.parametrize(("magic", "pixels"), [("P5", GREY), ("P6", COLOUR)])
def test_a_ppm_is_scaled_by_its_own_white(tmp_path, magic, pixels, top):
    samples = np.rint(pixels / 255 * top).astype(">u2" if top > 255 else "u1")
    (path := tmp_path / "a.ppm").write_bytes(f"{magic} 20 12 {top}\n".encode() + samples.tobytes())
    np.testing.assert_allclose(load_image(path, (1, 3, 12, 20)), planes(pixels), atol=0.005)


@pytest.mark.parametrize("name", ["upright", "turned", "mirrored", "10-bit"])
def test_heic(name):
    """Red, green, blue and grey quarters. pillow-heif wrote them, in the orientation named."""
    path = Path(__file__).with_name("pictures") / f"{name}.heic"
    pixels = load_image(path, (64, 96, 3), dtype="uint8")[16::32, 24::48]
    expected = [[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [128, 128, 128]]]
    np.testing.assert_allclose(pixels, expected, atol=3)
    assert "HEIF" not in Image.OPEN


def test_heic_that_is_cut_short_or_in_hdr_is_refused():
    folder = Path(__file__).with_name("pictures")
    with pytest.raises(WgtorchError, match="cannot read it as an image"):
        load_image(io.BytesIO((folder / "upright.heic").read_bytes()[:-40]), (3, 8, 8))
    with pytest.raises(WgtorchError, match="stored as HDR"):
        load_image(folder / "hlg.heic", (3, 8, 8))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' file names are Unicode")
def test_a_file_name_that_is_not_utf_8(tmp_path):
    Image.fromarray(COLOUR).save(path := os.fsencode(tmp_path) + b"/caf\xe9.png", "PNG")
    for given in (path, os.fsdecode(path)):
        np.testing.assert_allclose(load_image(given, (1, 3, 12, 20)), planes(COLOUR), atol=1e-6)


def test_a_deep_png_keeps_its_transparent_level(tmp_path):
    Image.fromarray(GREY.astype("u2") * 257).save(tmp_path / "a.png", transparency=85 * 257)
    np.testing.assert_array_equal(load_image(tmp_path / "a.png", (4, 12, 20))[3], GREY != 85)


def test_a_jpeg_may_be_three_times_pillows_limit(tmp_path, monkeypatch):
    rotated(path := tmp_path / "a.jpg")
    expected = load_image(path, (3, 6, 6))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", GREY.size // 3)
    np.testing.assert_array_equal(load_image(path, (3, 6, 6)), expected)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", GREY.size // 3 - 1)
    with pytest.raises(WgtorchError, match="12 x 20 exceeds the limit of 237 pixels"):
        load_image(path, (3, 6, 6))


@pytest.mark.slow
def test_a_200_megapixel_photograph(tmp_path):
    Image.new("RGB", (16320, 12240), (200, 100, 50)).save(tmp_path / "a.jpg")
    pixels = load_image(tmp_path / "a.jpg", (8, 8, 3), dtype="uint8")
    np.testing.assert_allclose(pixels, np.broadcast_to([200, 100, 50], (8, 8, 3)), atol=2)
