"""WebNN, in the browser that WGTORCH_WEBNN_BROWSER names. Its pages have no WebGPU."""

import io
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

import wgtorch
from tests.operators.harness import all_cases
from tests.tasks import looking
from tests.web import programs, webnn
from tests.web.visiting import choose, png, settle
from wgtorch.ops.core.registry import BUILT_IN
from wgtorch.runtime.compiler.webnn.lowering import LOWERINGS

NOT_RIGHT = dict(
    line.split("  ")[::-1]
    for line in Path(__file__).with_name("webnn_cases.txt").read_text().splitlines()
)
"""The cases that are `refused`, or `coarse`: near a zero of the function, within only 1e-6."""
CASES = [(case, precision) for case in all_cases() for precision in case.precisions]
QUICK = ("quantized", "conv_with_clamp", "layer_norm", "attention.default(T[2")
NO_WEBGPU = """delete Navigator.prototype.gpu;
for (const name of Object.getOwnPropertyNames(globalThis))
    if (/^GPU/.test(name)) delete globalThis[name];
"""


@pytest.fixture(scope="module")
def webnn_tab(browser, site):
    with webnn.open_tab(browser.browser_type) as webnn_tab:
        webnn_tab.add_init_script(NO_WEBGPU)
        yield webnn_tab


@pytest.fixture
def visit(webnn_tab, site, request):
    """Publish a program, and run the body of an async function beside its modules."""

    def visit(program, body, argument=None, **options):
        url = site.publish(request.node.originalname, program, **{"webnn": True, **options})
        webnn_tab.goto(site.url)
        script = f"""async ([url, argument]) => {{
            const {{ load }} = await import(url + "wgtorch.js");
            const open = (options) => load(url, {{ backend: "webnn", ...options }});
            const lists = (results) => results.map((each) => [...each]);
            const refusal = (promise) =>
                promise.then(() => null, (e) => `${{e.code}}: ${{e.message}}`);
            {body}
        }}"""
        return webnn_tab.evaluate(script, [url, argument])

    return visit


@pytest.fixture(scope="module")
def code(webnn_tab, site):
    webnn_tab.goto(site.url)
    return site.publish("webnn-code", programs.affine(), webnn=True, demo=False)


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        pytest.param(*pair, marks=[] if any(n in str(pair) for n in QUICK) else pytest.mark.slow)
        for pair in CASES
    ],
    ids=str,
)
def test_a_case_is_right_or_refused(case, precision, webnn_tab, code):
    assert webnn.outcome(webnn_tab, code, case, precision) == NOT_RIGHT.get(
        f"{case} {precision}", "right"
    )


def test_most_operators_have_a_lowering():
    assert LOWERINGS.keys() <= BUILT_IN.keys()
    assert len(LOWERINGS) >= 0.8 * len(BUILT_IN)


def test_bundling_names_every_call_that_has_no_lowering(tmp_path):
    b = wgtorch.Builder()
    y = b.call("aten.lgamma.default", b.call("aten.digamma.default", b.input("x", (3,))))
    with pytest.raises(wgtorch.WgtorchError, match=r"(?s)digamma.*no lowering.*lgamma"):
        wgtorch.bundle(b.build([y]), tmp_path / "site", webnn=True)
    assert not (tmp_path / "site").exists()


def test_a_list_takes_the_first_backend_that_works(visit):
    body = """const model = await open({ backend: ["webgpu", "webnn"], precision: "fp16" });
        const results = lists(await model.run({ x: [1, 1, 1, 1, 1, 1] }));
        model.destroy();
        return [model.backend, model.refusals, results, await refusal(model.run([[]])),
            await refusal(load(url)), await refusal(open({ backend: "npu" }))];"""
    both = [programs.affine(), programs.affine(dtype="float16")]
    backend, refusals, results, destroyed, unasked, unknown = visit(both, body)
    assert (backend, results) == ("webnn", [[2, 3, 4, 5, 6, 7]])
    assert "WebGPU is not available" in refusals["webgpu"]
    assert "destroyed" in destroyed
    assert unasked.startswith("unsupported: WebGPU is not available")
    assert unknown.startswith("usage: options.backend")


def test_webgpu_follows_a_bundle_without_webnn(page, site):
    url = site.publish("no-webnn", programs.affine(), demo=False)
    assert not (site.root / "no-webnn/player/webnn/engine.js").exists()
    script = """async (url) => {
        const { load } = await import(url + "wgtorch.js");
        const model = await load(url, { backend: ["webnn", "webgpu"] });
        model.destroy();
        return [model.backend, model.refusals];
    }"""
    expected = ["webgpu", {"webnn": "The bundle was made without --webnn."}]
    assert page.evaluate(script, url) == expected


def test_the_limits_name_the_call(visit):
    body = """const { opSupportLimits } = MLContext.prototype;
        MLContext.prototype.opSupportLimits = function () {
            const limits = opSupportLimits.call(this);
            limits.add.b.dataTypes = ["float16"];
            return { ...limits, mul: undefined };
        };
        return refusal(open());"""
    first, second = visit(programs.affine(), body).splitlines()
    assert all(words in first for words in ("unsupported", "aten.mul.Tensor", "mul is missing"))
    assert all(words in second for words in ("aten.add.Tensor", "add takes no float32"))


def two_layers(width):
    """A sum of `width` terms, a norm, and a short sum."""
    b = wgtorch.Builder()
    weights = np.ones((2, width), "f2") * np.array([[1], [2]], "f2"), np.eye(2, dtype="f2")
    y = b.call("aten._to_copy.default", b.input("x", (1, width)), dtype="float16")
    y = b.call("aten.relu.default", b.call("aten.linear.default", y, b.constant(weights[0])))
    y = b.call("aten.rms_norm.default", y, [2], None, 1e-6)
    return b.build([b.call("aten.linear.default", y, b.constant(weights[1]))])


@pytest.mark.parametrize(("width", "first"), [(2048, "float16"), (2049, "float32")])
def test_for_an_npu_only_short_sums_are_float16(visit, width, first):
    body = """const types = [], builder = MLGraphBuilder.prototype;
        for (const [op, own] of ["gemm", "reduceMean"].map((op) => [op, builder[op]]))
            builder[op] = function (x, ...rest) {
                types.push(x.dataType);
                return own.call(this, x, ...rest);
            };
        const models = [await open(), await open({ powerPreference: "low-power" })];
        const run = (model, value) => model.run([new Float32Array(argument).fill(value)]);
        const all = (work) => Promise.all(models.map(work));
        return [types, await all(async (model) => lists(await run(model, 1))[0]),
            await all((model) => refusal(run(model, 20))), models[1].features];"""
    types, results, (wide, narrow), features = visit(two_layers(width), body, width)
    assert (types, features) == (["float32"] * 3 + [first, "float32", "float16"], ["float16"])
    np.testing.assert_allclose(results, [np.array([1, 2]) / 2.5**0.5] * 2, 1e-3)
    assert wide is None
    if first == "float16":
        assert all(words in narrow for words in ("aten.relu", "not finite in float16"))
    else:
        assert narrow is None


def test_state_outlasts_a_bad_index_and_is_reset(visit):
    body = """const model = await open();
        const runs = [model.run([[1]]), refusal(model.run([[3]])), model.run([[2]])];
        model.reset();
        const [first, bad, second, fresh] = await Promise.all([...runs, model.run([[0]])]);
        return [bad, [first, second, fresh].map(lists)];"""
    bad, results = visit(programs.counter(), body)
    assert all(words in bad for words in ("aten.embedding.default", "out of range"))
    assert results == [[[11, 12, 13], [1]], [[31, 32, 33], [2]], [[1, 2, 3], [1]]]


def test_a_few_sizes_keep_their_graphs_and_tensors_stay_on_the_device(visit):
    body = """const model = await open(), { build } = MLGraphBuilder.prototype, sums = [];
        let builds = 0;
        MLGraphBuilder.prototype.build = function (outputs) {
            builds++;
            return build.call(this, outputs);
        };
        const ones = (n) => ({ data: new Float32Array(n).fill(1), shape: [1, n] });
        for (const n of [1, 2, 1, 3, 4, 5, 2]) {
            const [total] = await model.run([ones(n), ones(n)], { outputs: "tensor" });
            sums.push((await model.run([total, ones(n)]))[1][0]);
        }
        return [sums, builds, await refusal(model.run([ones(41), ones(41)]))];"""
    sums, builds, long = visit(programs.rows(), body)
    assert (sums, builds) == ([7, 14, 7, 21, 28, 35, 14], 6)
    assert "from 1 to 40" in long


@pytest.mark.parametrize("planted", ["nowhere", "everywhere", "in the whole graph"])
def test_verify_blames_a_planted_fault(visit, planted):
    body = """const { verify } = await import(url + "verify.js");
        const { mul, add } = MLGraphBuilder.prototype;
        if (argument !== "nowhere") MLGraphBuilder.prototype.mul = add;
        const model = await open();
        if (argument === "in the whole graph") MLGraphBuilder.prototype.mul = mul;
        const { ok, checks, firstFailure: failure } = await verify(model);
        return [ok, checks.length, failure && [failure.calls[0].op, failure.kernel]];"""
    program = programs.affine()
    found = visit(program, body, planted, references=[wgtorch.record_references(program)])
    assert (
        found
        == {
            "nowhere": [True, 3, None],
            "everywhere": [False, 3, ["aten.mul.Tensor", "WebNN"]],
            "in the whole graph": [False, 3, ["aten.add.Tensor", "WebNN's whole graph"]],
        }[planted]
    )


@pytest.mark.parametrize(
    "image",
    [
        {"crop": 0.8, "interpolation": "bicubic", "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.4, 0.3]},
        {"preparation": {"fit": "contain", "fill": [0.5], "bgr": True, "resampler": "float"}},
    ],
)
def test_a_picture_gets_the_answer_of_python(visit, image, device):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8))
    picture.save(file := io.BytesIO(), "png")
    body = """const { pipeline } = await import(url + "pipeline.js");
        const classify = await pipeline(url, { backend: "webnn" });
        return classify(new Blob([Uint8Array.from(argument)]));"""
    program = programs.classifier(image=image)
    found = visit(program, body, list(file.getvalue()))
    with wgtorch.Pipeline(program, device=device) as classify:
        expected = {each.label: each.score for each in classify(picture)}
    assert {each["label"]: each["score"] for each in found} == pytest.approx(expected, abs=1e-5)


def test_the_demo_page_labels_benchmarks_and_verifies(webnn_tab, site, tmp_path):
    Image.new("RGB", (20, 20), "blue").save(sample := tmp_path / "blue.png")
    program = programs.classifier()
    references = [wgtorch.record_references(program)]
    webnn_tab.goto(
        site.publish("webnn-demo", program, webnn=True, sample=sample, references=references)
    )
    webnn_tab.wait_for_selector("#scores li:first-child:has-text('blue')")
    assert "WebGPU is not available" in webnn_tab.inner_text("#backends")
    assert webnn_tab.inner_text("#backends [aria-pressed=true]") == "WebNN"
    webnn_tab.click("#verify")
    webnn_tab.wait_for_selector("#verdict:has-text('match PyTorch')")
    webnn_tab.click("#backends button:has-text('Benchmark each')")
    webnn_tab.wait_for_selector("#backends :text('Median')")


@pytest.mark.slow
@pytest.mark.parametrize(("task", "channels"), [("mask", 3), ("depth", 1)])
def test_the_switch_shows_the_same_picture_on_both_backends(browser, site, task, channels):
    url = site.publish(f"switch-{task}", looking.mapper(task, channels), webnn=True)
    flags = ["--enable-unsafe-webgpu", "--use-vulkan=swiftshader", "--use-angle=swiftshader"]
    shown = []
    with webnn.open_tab(browser.browser_type, flags) as tab:
        tab.goto(f"{url}?backend=webnn")
        for backend, other in (("WebNN", "WebGPU"), ("WebGPU", "WebNN")):
            settle(tab)
            assert tab.inner_text("#backends [aria-pressed=true]") == backend
            choose(tab, png(skimage.data.chelsea()[::4, ::4]))
            settle(tab)
            shown.append(
                np.asarray(Image.open(io.BytesIO(tab.locator("#canvas").screenshot())), int)
            )
            with tab.expect_navigation():
                tab.click(f"#backends button:text-is('{other}')")
        settle(tab)
        tab.click("#backends button:has-text('Benchmark each')")
        settle(tab)
        assert tab.inner_text("#backends").count("Median") == 2
    assert np.abs(shown[0] - shown[1]).mean() < 8
