"""Every kind of TIFF is read rightly, or refused by name."""

import itertools

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from tests.program.tiffs import EXTRAS, HEIGHT, PHOTOMETRICS, WIDTH, Tiff
from wgtorch import WgtorchError, load_image

BOTH = (False, True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def read(source, channels=4, sides=(HEIGHT, WIDTH)):
    return load_image(source, (*sides, channels))


def wrong_kinds(path, kinds, source=lambda path: path):
    wrong = []
    for kind in kinds:
        expected = kind.write(path)
        for channels in (3, 4):
            try:
                error = np.abs(read(source(path), channels) - expected[..., :channels]).max()
            except WgtorchError as refusal:
                if "TIFF" not in str(refusal):
                    wrong.append((kind, str(refusal)))
                continue
            # Colour has 8 bits, and dividing by an alpha of a half doubles its rounding.
            if error > 4 / 255:
                wrong.append((kind, channels))
    return wrong


def kinds(colour, layouts):
    depths = (1, 2, 4, 8, 12, 16)
    forms = itertools.product(depths, (None, *EXTRAS), BOTH, BOTH, layouts)
    return [Tiff(colour, *form, *layout) for *form, layout in forms]


@pytest.mark.parametrize("colour", PHOTOMETRICS)
def test_no_kind_is_misread(path, colour):
    assert wrong_kinds(path, kinds(colour, [("<", False, False), (">", True, False)])) == []


@pytest.mark.slow
@pytest.mark.parametrize("colour", PHOTOMETRICS)
def test_no_layout_is_misread_from_a_file_or_a_pil_image(path, colour):
    every = kinds(colour, list(itertools.product("<>", BOTH, BOTH)))
    assert wrong_kinds(path, every) == []
    opens = [kind for kind in every if pillow_opens(kind, path)]
    assert wrong_kinds(path, opens, Image.open) == []


def pillow_opens(kind, path):
    kind.write(path)
    try:
        Image.open(path).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [
        (Tiff("black", 12), 1e-6),
        (Tiff("white", 16), 1e-6),
        (Tiff("black", 16, planar=True, order=">"), 1e-6),
        (Tiff("white", 8, planar=True), 1e-6),
        (Tiff("black", 4, planar=True), 1e-6),
        (Tiff("white", 8, reversed_bits=True), 1e-6),
        (Tiff("rgb", 8), 1e-6),
        (Tiff("rgb", 16, planar=True), 1 / 255),
        (Tiff("rgb", 16, "alpha", planar=True, tiled=True, order=">"), 1 / 255),
        (Tiff("cmyk", 16, planar=True), 2 / 255),
        (Tiff("ycbcr"), 1 / 255),
    ],
    ids=str,
)
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1)])
def test_kinds_that_are_read(path, kind, tolerance, orientation, turns):
    expected = np.rot90(kind.write(path, {274: [orientation]}), turns)
    np.testing.assert_allclose(read(path, 4, expected.shape[:2]), expected, atol=tolerance)
    assert not TiffImagePlugin.READ_LIBTIFF


@pytest.mark.parametrize(
    ("kind", "tags", "message"),
    [
        (Tiff(number="i"), {}, "has no known range"),
        (Tiff(bits=16, number="i"), {}, "has no known range"),
        (Tiff("rgb", 32, number="f"), {}, "not read"),
        (Tiff(bits=10), {}, "not read"),
        (Tiff("cmyk"), {332: [2]}, "not read"),
        (Tiff(), {262: None}, "not read"),
        (Tiff("rgb", planar=True), {262: [8]}, "not read"),
        (Tiff("rgb"), {254: [1], 330: [8]}, "only a thumbnail"),
    ],
)
def test_kinds_that_are_refused(path, kind, tags, message):
    kind.write(path, tags)
    with pytest.raises(WgtorchError) as refusal:
        read(path)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("lab", "rgb", "grey"),
    [((128, 0, 0), (119, 119, 119), 119), ((75, 68, -112), (0, 0, 255), 29)],
)
def test_lab(path, lab, rgb, grey):
    Tiff("rgb").store(path, np.tile(np.array(lab) % 256, (HEIGHT, WIDTH, 1)), {262: [8]})
    # An 8-bit LAB colour at the edge of sRGB lands only near it.
    tolerance = 24 if any(lab[1:]) else 1
    np.testing.assert_allclose(read(path, 3)[0, 0] * 255, rgb, atol=tolerance)
    np.testing.assert_allclose(read(path, 1) * 255, grey, atol=tolerance)


def test_a_tiff_that_the_user_opened_is_held_to_the_same_rules(path):
    expected = Tiff("white", 16).write(path)
    with Image.open(path) as image:
        np.testing.assert_allclose(read(image), expected, atol=1e-6)
    Tiff("rgb", 16, planar=True).write(path)
    with Image.open(path) as image, pytest.raises(WgtorchError, match="pass the file's path"):
        read(image)
