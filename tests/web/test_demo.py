"""The demo page, as a visitor uses it."""

import io
import re

import numpy as np
import pytest
import skimage.data
from PIL import ExifTags, Image, ImageCms
from playwright.sync_api import expect

from tests.operators.variable import size
from tests.web import programs
from tests.web.firefox import in_every_browser
from tests.web.visiting import HOSTILE, choose, drop, halves, png, settle, visit
from wgtorch import Builder, load_image
from wgtorch.cli import main
from wgtorch.program.metadata import INTERPOLATIONS
from wgtorch.runtime.compiler.templates import needed


def on_screen(page):
    return np.asarray(Image.open(io.BytesIO(page.locator("#canvas").screenshot())), int)[..., :3]


def sides(page):
    screen = on_screen(page)
    row = screen[len(screen) // 2]
    return row[len(row) // 4], row[len(row) * 3 // 4]


@pytest.fixture(scope="module")
def classifier(site):
    both = [programs.classifier(dtype, [HOSTILE, "green", "blue"]) for dtype in ("f4", "f2")]
    sample = site.root / "sample.png"
    sample.write_bytes(halves((255, 0, 0), (255, 0, 0)))
    return site.publish("classifier", both, name=HOSTILE, sample=sample)


def test_labels_and_names_stay_text(page, classifier):
    visit(page, classifier)
    # The softmax of [3, -1, -1].
    assert page.locator("#scores li:first-child span").all_text_contents() == [HOSTILE, "96.5%"]
    assert page.text_content("h1") == HOSTILE
    assert page.title().startswith(HOSTILE)
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]


def test_dropping_switching_precision_and_benchmarking(page, classifier):
    visit(page, classifier)
    drop(page, halves((0, 0, 255), (0, 0, 255)))
    settle(page)
    assert page.text_content("#scores span") == "blue"

    page.click("#precisions >> text=fp16")
    settle(page)
    assert page.text_content("#precisions [aria-pressed=true]") == "fp16"
    assert page.text_content("#scores li") == "blue96.5%"

    page.click("#benchmark")
    settle(page)
    assert f"Median {page.text_content('#inference')} ms" in page.text_content("#benchmark-result")


def test_a_file_that_is_no_image_is_explained_and_forgotten(page, classifier):
    visit(page, classifier)
    choose(page, b"not a picture")
    assert "cannot read a.png as an image" in page.text_content("#error")
    choose(page, halves((0, 255, 0), (0, 255, 0)))
    settle(page)
    assert page.text_content("#scores span") == "green"


def test_fits_a_phone(page, classifier):
    laptop = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, classifier)
    width = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size(laptop)
    assert width == 360


@pytest.fixture(scope="module")
def red_mask(site):
    return site.publish("mask", programs.mixer([[1, 0, 0]]), view="mask")


def test_a_mask_keeps_the_subject_and_is_never_read_back(page, red_mask):
    visit(page, red_mask)
    spy = """() => {
        const { mapAsync } = GPUBuffer.prototype;
        window.mapped = [];
        GPUBuffer.prototype.mapAsync = function (mode) {
            mapped.push(this.size);
            return mapAsync.call(this, mode);
        };
    }"""
    page.evaluate(spy)
    choose(page, halves((255, 200, 0), (0, 200, 0)))
    subject, background = sides(page)
    assert subject == pytest.approx([255, 200, 0], abs=1)
    assert background == pytest.approx([35, 56, 104], abs=2)
    assert page.evaluate("mapped") == [4]

    page.fill("#slider", "0")
    assert sides(page)[1] == pytest.approx([0, 200, 0], abs=1)


def test_a_mask_of_several_classes(page, site):
    visit(page, site.publish("classes", programs.mixer(np.eye(3)), view="mask"))
    choose(page, halves((255, 0, 0), (0, 0, 255)))
    background, third_class = sides(page)
    assert background == pytest.approx([73, 26, 104], abs=2)
    assert third_class == pytest.approx([96, 141, 139], abs=2)


def test_depth_is_scaled_to_its_own_range(page, site):
    visit(page, site.publish("depth", programs.mixer([[1000, 0, 0]]), view="depth"))
    choose(page, halves((100, 0, 0), (120, 0, 0)))
    lowest, highest = sides(page)
    assert lowest == pytest.approx([5, 5, 26], abs=2)
    assert highest == pytest.approx([252, 250, 191], abs=2)


def test_a_result_that_is_not_finite_is_magenta(page, site):
    def reciprocal(b, y):
        return b.call("aten.reciprocal.default", y)

    visit(page, site.publish("broken", programs.mixer([[1, 0, 0]], then=reciprocal), view="mask"))
    choose(page, halves((0, 0, 0), (255, 255, 255)))
    assert [list(side) for side in sides(page)] == [[255, 0, 255], [255, 255, 255]]


STAGES = """async (url) => {
    const stages = [], sources = new Map();
    const { prototype } = GPUDevice, { createShaderModule } = prototype;
    prototype.createShaderModule = function (descriptor) {
        const module = createShaderModule.call(this, descriptor);
        sources.set(module, descriptor.code);
        return module;
    };
    for (const name of ["createComputePipeline", "createRenderPipeline"]) {
        const create = prototype[name];
        prototype[name] = function (descriptor) {
            stages.push(descriptor.compute, descriptor.vertex, descriptor.fragment);
            return create.call(this, descriptor);
        };
    }
    const device = await (await import(`${url}wgtorch.js`)).requestDevice();
    const { Painter } = await import(`${url}demo/painter.js`);
    const { Frame } = await import(`${url}player/tasks/inputs/frame.js`);
    const { Gpu } = await import(`${url}player/device.js`);
    device.pushErrorScope("validation");
    const image = { channels: 3, channelsLast: 0, integer: 0, bgr: 0 };
    new Frame(new Gpu(device), image, { shape: [1], length: 48 });
    const output = { shape: [1, 1, 4, 4], length: 16 };
    for (const view of ["scores", "mask", "depth"]) {
        new Painter(device, document.createElement("canvas"), view, output);
    }
    const describe = ({ module, entryPoint = "", constants = {} }) =>
        [sources.get(module), entryPoint, Object.keys(constants)];
    return [(await device.popErrorScope())?.message, stages.filter(Boolean).map(describe)];
}"""


@in_every_browser
def test_pipelines_name_their_entry_point_and_set_only_what_it_uses(page, red_mask):
    """Safari refuses any other."""
    error, stages = page.evaluate(STAGES, red_mask)
    assert (error, len(stages)) == (None, 9)
    for source, entry_point, constants in stages:
        parts = re.split(r"^(?:fn|override) (\w+)", source, flags=re.MULTILINE)
        definitions = dict(zip(parts[1::2], parts[2::2], strict=True))
        assert set(constants) <= set(needed(definitions[entry_point], definitions)), entry_point


def test_boxes_land_on_the_picture_and_repeats_are_dropped(page, site):
    rows = [
        [4, 6, 12, 10, 0.9, 0.1],
        [4, 6, 12, 10.5, 0.8, 0.1],  # The first again.
        [4, 6, 12, 10, 0.1, 0.6],  # The same place, but another class.
        [0, 4, 2, 6, 0.2, 0.1],
    ]
    visit(page, site.publish("boxes", programs.detector(rows, [HOSTILE, "dog"]), view="boxes"))
    choose(page, halves((0, 0, 0), (0, 0, 0)))
    assert page.locator(".box").all_text_contents() == ["dog 60%", f"{HOSTILE} 90%"]
    # The 2:1 picture is letterboxed into rows 4 to 12 of the input.
    style = page.evaluate("document.querySelector('.box').style.cssText")
    assert "left: 25%; top: 25%; width: 50%; height: 50%" in style
    page.fill("#slider", "0.15")
    expect(page.locator(".box")).to_have_count(3)


def test_draws_from_the_camera(page, site):
    visit(page, site.publish("camera", programs.mixer([[0, 9, 0]]), view="mask"))
    page.click("#camera")
    page.wait_for_function("Number(document.getElementById('rate').textContent) > 0")
    page.click("text=Stop camera")
    settle(page)
    assert page.evaluate("[canvas.width, canvas.height]") == [640, 480]
    # Chromium's fake camera films a green field, which this model takes for the subject.
    assert np.median(on_screen(page), (0, 1)) == pytest.approx([0, 135, 0], abs=35)


SPY_ON_OUTPUT = """() => {
    const { getMappedRange } = GPUBuffer.prototype;
    GPUBuffer.prototype.getMappedRange = function () {
        const range = getMappedRange.call(this);
        window.output = Array.from(new Float32Array(range));
        return range;
    };
}"""


def visit_echo(page, site, name, shape, dtype="float32", image=None):
    """A page whose model gives back its input, as `window.output`."""
    b = Builder()
    flat = b.call("aten.view_copy.default", b.input("image", shape, dtype), [1, -1])
    program = b.build([b.call("aten.mul.Tensor", flat, 1.0)], metadata={"image": image or {}})
    visit(page, site.publish(name, program, view="labels"))
    page.evaluate(SPY_ON_OUTPUT)
    return program


@pytest.mark.parametrize(
    ("shape", "dtype", "image"),
    [
        ((1, 3, 24, 24), "float32", {"mean": [0.4, 0.5, 0.6], "std": [0.5, 1, 2], "crop": 0.95}),
        ((1, 3, 20, 28), "float32", {"interpolation": "bicubic"}),
        ((1, 1, 150, 150), "float32", {"mean": [0.5]}),
        ((1, 30, 35, 3), "uint8", {"interpolation": "nearest"}),
        *(
            pytest.param((1, 3, 24, 37), "uint8", settings, marks=pytest.mark.slow)
            for name in INTERPOLATIONS
            for settings in ({"interpolation": name}, {"interpolation": name, "crop": 1.3})
        ),
    ],
)
def test_the_gpu_prepares_a_picture_as_pillow_does(page, site, tmp_path, shape, dtype, image):
    program = visit_echo(page, site, tmp_path.name, shape, dtype, image)
    choose(page, content := png(skimage.data.chelsea()[::3, :450:3]))
    expected = load_image(io.BytesIO(content), shape, program.metadata, dtype)
    # A sum that ends near a half may round the other way.
    level = 1 if dtype == "uint8" else 1 / 255 / min(image.get("std", [1]))
    misses = np.abs(page.evaluate("output") - expected.ravel()) / level
    assert misses.max() <= 1.01
    assert misses.mean() < 0.1


def test_a_webp_is_turned_upright_and_its_profile_left_aside(page, site):
    visit_echo(page, site, "webp", shape := (1, 3, 12, 12), "uint8")
    # In this profile, red and blue have changed places.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    photograph = Image.fromarray(skimage.data.chelsea()[::15, ::15])
    for kind, orientation in [*(("WEBP", n) for n in range(1, 9)), ("PNG", 6)]:
        exif, file = Image.Exif(), io.BytesIO()
        exif[ExifTags.Base.Orientation] = orientation
        photograph.save(file, kind, lossless=True, exif=exif, icc_profile=profile)
        choose(page, file.getvalue())
        expected = load_image(file, shape, dtype="uint8").ravel()
        assert np.abs(page.evaluate("output") - expected).max() <= 1, (kind, orientation)


def test_a_model_whose_sizes_vary_takes_the_pictures_own(page, site, tmp_path):
    """The page's references are of the picture's own size."""
    shape = (1, 3, size("height", 4, 40, 16), size("width", 4, 70, 24))
    programs.mixer([[1000, 0, 0]], shape).save(tmp_path / "model")
    (tmp_path / "a.png").write_bytes(halves((100, 0, 0), (120, 0, 0)))
    options = ["-o", site.root / "varying", "-i", tmp_path / "a.png", "--verify"]
    options += ["--view", "depth"]
    assert main(["bundle", str(tmp_path / "model"), *map(str, options)]) == 0
    visit(page, f"{site.url}varying/")
    assert "[1, 3, 16, 24]" in page.text_content("#facts")
    assert "height from 4 to 40, width from 4 to 70" in page.text_content("#facts")
    page.click("#verify")
    assert "results match PyTorch" in page.wait_for_selector("#verdict").text_content()
    choose(page, halves((120, 0, 0), (100, 0, 0)))
    highest, lowest = sides(page)
    assert lowest == pytest.approx([5, 5, 26], abs=2)
    assert highest == pytest.approx([252, 250, 191], abs=2)
