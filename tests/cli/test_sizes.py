"""`--size`, and pictures for programs whose sizes vary."""

import json

import numpy as np
import pytest
from PIL import Image

import wgtorch
from tests.operators.variable import size
from tests.runtime.programs import Net, noise
from wgtorch.runtime.gpu import profiling

HEIGHT, WIDTH, BATCH = size("height", 4, 40, 8), size("width", 4, 60, 8), size("batch", 1, 3, 1)


def picture(width, height, name=None):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    image = Image.fromarray(pixels)
    if name:
        image.save(name)
    return image


@pytest.fixture
def command(command):
    """With a program that doubles pictures, and one that adds positions to a sequence."""
    net = Net()
    doubled = net.op("mul.Tensor", net.input("x", (BATCH, 3, HEIGHT, WIDTH)), 2.0)
    net.build({"y": doubled}, metadata={"image": {"crop": 0.875}}).save("pictures")
    net, length = Net(), size("length", 1, 3000, 4)
    angles = net.op("mul.Tensor", net.op("arange", length), 0.37)
    mixed = net.op("linear", net.input("x", (3, length, 2)), net.weight(1, 2), None)
    waves = net.op("view_copy", net.op("cos", angles), [length, 1])
    net.build({"y": net.op("add.Tensor", mixed, waves)}).save("sequence")
    return lambda line: command(*line.split())


def test_a_picture_keeps_its_own_size_and_pixels(command):
    pixels = np.asarray(picture(31, 17, "a.png")).transpose(2, 0, 1)
    report = command("run pictures -i a.png -o y.npy --json").json
    assert report["sizes"] == {"batch": 1, "height": 17, "width": 31}
    np.testing.assert_allclose(np.load("y.npy")[0], pixels / 255 * 2, rtol=1e-6)
    picture(9, 9, "b.png")
    assert "Ran at batch=2, height=17, width=31" in command("run pictures -i a.png b.png").out
    assert "[1, 3, 5, 6]" in command("run pictures -i a.png --size height=5 width=6").out
    assert "[1, 3, 34, 60]" in command("run pictures -i a.png --size height=34").out
    picture(120, 20, "wide.png")
    result = command("run pictures -i wide.png")
    assert "[1, 3, 10, 60]" in result.out
    assert "120 x 20" in result.err
    assert "60 x 10" in result.err


@pytest.mark.filterwarnings("ignore:the image is")
@pytest.mark.parametrize(
    ("own", "shape", "expected"),
    [
        ((2, 3), (3, HEIGHT, WIDTH), (3, 6, 4)),
        ((600, 4), (3, HEIGHT, WIDTH), (3, 4, 60)),
        ((37, 19), (BATCH, 8 * size("h", 1, 9), 8 * size("w", 1, 9), 3), (1, 16, 40, 3)),
        ((30, 20), (1, 3, HEIGHT, HEIGHT), (1, 3, 20, 20)),
        ((100, 20), (1, 1, 10, WIDTH), (1, 1, 10, 50)),
    ],
)
def test_the_nearest_size_in_range(own, shape, expected):
    assert wgtorch.load_image(picture(*own), shape).shape == expected


def test_a_turned_photograph_is_measured_upright(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    picture(30, 20).save(tmp_path / "a.jpg", exif=exif)
    assert wgtorch.load_image(tmp_path / "a.jpg", (3, HEIGHT, WIDTH)).shape == (3, 30, 20)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect sequence --size length", "a name and a number"),
        ("bench sequence --size length=0", "from 1 to 3000, not 0"),
        ("tune sequence --size width=2", "its sizes are length"),
        ("verify sequence --size length=2 length=3", "twice"),
        ("run sequence -i x.npz --size length=6", "given as 6, but the inputs make it 5"),
        ("run pictures -i a.png a.png a.png a.png", "1 more inputs came"),
        ("convert sequence --opset base -o out", "give --size for length"),
    ],
)
def test_what_is_refused(line, message, command):
    np.savez("x.npz", x=noise(3, 5, 2))
    picture(8, 8, "a.png")
    result = command(line)
    assert result.status == 2
    assert message in " ".join(result.err.split())


def test_inspect_shows_ranges_and_axes(command):
    out = command("inspect sequence --calls").out
    assert "length: 1 to 3000" in out
    assert "x: float32 [3, length, 2] = [3, 4, 2]" in out
    report = command("inspect sequence --size length=9 --calls --json").json
    assert report["sizes"] == {"length": {"min": 1, "max": 3000, "example": 4, "shown": 9}}
    assert report["outputs"] == [
        {"name": "y", "shape": [3, 9, 1], "dtype": "float32", "axes": {"1": "length"}}
    ]


def test_bench_and_tune_take_a_size(command, monkeypatch, tmp_path):
    monkeypatch.setattr(profiling, "WARM_UP_SECONDS", 0)
    monkeypatch.setenv("WGTORCH_CACHE", str(tmp_path / "cache"))
    report = command("bench pictures --size width=7 --runs 1 --json").json
    assert report["sizes"] == {"batch": 1, "height": 8, "width": 7}
    assert "length=9" in command("bench sequence --size length=9 --runs 1").out
    net = Net()
    net.build([net.op("mean.dim", net.input("x", (2, WIDTH)), [1])]).save("mean")
    (problem,) = command("tune mean --size width=9 --json").json["problems"]
    assert "~" in problem["key"]


def test_verify_names_the_sizes(command):
    out = command("verify pictures").out
    assert "at batch=1, height=4, width=4; batch=3, height=11, width=13; batch=3, height=40" in out
    report = command("verify sequence --size length=7 --save-references saved --json -").json
    assert (report["sizes"], report["others"]) == ({"length": 7}, [])
    assert "at length=7." in command("verify sequence --references saved").out


@pytest.mark.parametrize(
    ("options", "limit"), [("", 2e-4), ("--opset base", 2e-4), ("--fp16", 3e-3)]
)
@pytest.mark.filterwarnings("ignore:fp16 ranges")
def test_convert_fixes_the_shapes(options, limit, command, device, tmp_path):
    result = command(f"convert sequence --size length=2999 -o fixed {options}")
    assert "fixed at length=2999" in result.out, result.err
    assert json.loads((tmp_path / "fixed" / "program.json").read_text())["version"] == "1"
    x = noise(3, 2999, 2)
    with (
        wgtorch.Runner(wgtorch.load("fixed"), device) as fixed,
        wgtorch.Runner(wgtorch.load("sequence"), device) as variable,
    ):
        np.testing.assert_allclose(fixed.run(x)[0], variable.run(x)[0], atol=limit)


def test_calibration_takes_pictures_of_different_sizes(command):
    picture(31, 17, "a.png")
    picture(9, 12, "b.png")
    assert "2 samples" in command("convert pictures --fp16 --calibration a.png b.png -o half").out
    assert list(wgtorch.load("half").sizes) == ["batch", "height", "width"]
