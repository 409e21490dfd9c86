"""Which of a bundle's plans a visitor gets, and the quick start before it."""

import json

import numpy as np
import pytest

import wgtorch
from tests.operators.variable import size
from tests.web.test_player import script
from wgtorch import Builder
from wgtorch.ops import quantized
from wgtorch.ops.core.target import MATRIX_FEATURE
from wgtorch.ops.matrix_units import APPLE
from wgtorch.web import variants


def layers(rows):
    """Three products, of which two can share a shader. The results are whole numbers."""
    b, random = Builder(), np.random.default_rng(0)
    x, weights = b.input("x", (rows, 8)), []
    for sides in ((8, 256), (256, 12), (12, 4)):
        weights.append(random.integers(-1, 2, sides).astype(np.float32))
        x = b.call("aten.mm.default", x, b.constant(weights[-1]))
    return b.build([x]), np.linalg.multi_dot(weights)


def listed(site, name):
    return json.loads((site.root / name / "bundle.json").read_text())["editions"][0]["variants"]


@pytest.fixture(scope="module")
def publish(site):
    def publish(name, rows):
        program, matrix = layers(rows)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(variants, "_QUICK_START_SAVES", 0)
            url = site.publish(name, program, references=[wgtorch.record_references(program)])
        return url, matrix

    return publish


@pytest.fixture(scope="module")
def fixed(publish):
    return publish("layers", 200)


HOLD = """
    const device = await requestDevice();
    const { verify } = await import(`${url}verify.js`);
    const create = device.createShaderModule.bind(device);
    const compile = device.createComputePipelineAsync.bind(device);
    let release, edit = (code) => code, gate = null, compiled = 0;
    device.createShaderModule = ({ code }) => create({ code: edit(code) });
    device.createComputePipelineAsync = async (settings) => {
        compiled++;
        return (await Promise.all([compile(settings), gate]))[0];
    };
    const onProgress = ({ compiled, shaders }) => {
        if (compiled === shaders) gate ??= new Promise((done) => { release = done; });
    };
    const options = { device, software: false, cores: 16, onProgress };
    const run = async (model, rows) => {
        const data = Float32Array.from({ length: rows * 8 }, (_, n) => n % 5);
        return [...(await model.run([{ data, shape: [rows, 8] }]))[0]];
    };
"""


@pytest.mark.parametrize("varying", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_runs_on_shared_shaders_until_its_own_are_ready(page, publish, fixed, varying):
    url, matrix = publish("varying-layers", size("rows", 1, 200, 9)) if varying else fixed
    counts = [200, 7, 1] if varying else [200]
    body = f"""
        const model = await load(url, options);
        const seen = {{ quick: [], own: [], early: compiled }};
        for (const rows of {counts}) seen.quick.push(await run(model, rows));
        seen.state = await Promise.race([model.optimised, "waiting"]);
        release();
        await model.optimised;
        for (const rows of {counts}) seen.own.push(await run(model, rows));
        return {{ ...seen, late: compiled - seen.early, ok: (await verify(model)).ok }};
    """
    seen = script(page, url, HOLD + body)
    expected = [((np.arange(n * 8) % 5).reshape(n, 8) @ matrix).ravel().tolist() for n in counts]
    assert seen["quick"] == seen["own"] == expected
    assert (seen["state"], seen["ok"]) == ("waiting", True)
    assert seen["early"] < seen["late"]


def test_neither_set_of_shaders_can_fail_unnoticed(page, fixed):
    body = """
        const isShared = (code) => code.includes("var<uniform>");
        edit = (code) => isShared(code) ? code.replace("= vec4(0.0);", "= vec4(1.0);") : code;
        const wrong = await load(url, { ...options, onProgress: undefined });
        const { firstFailure } = await verify(wrong);
        edit = (code) => isShared(code) ? code : "nonsense";
        const broken = await load(url, { ...options, onProgress: undefined });
        const late = [await failure(broken.optimised), await failure(run(broken, 200))];
        const waited = await failure(load(url, { ...options, quickStart: false }));
        return [firstFailure.kernel, ...late, waited];
    """
    kernel, *failures = script(page, fixed[0], HOLD + body)
    assert kernel.startswith("quick start of matmul")
    assert [each.split(" failed")[0] for each in failures] == ["gpu: Compiling a shader"] * 3


def test_the_plan_follows_the_devices_cores_and_limits_on_one_set_of_weights(page, site, fixed):
    body = """
        // A clock that moves as it would on a GPU of so many cores, with a round trip of 2 ms.
        const coresOn = async (device, count) => {
            let [now, rounds] = [0, 0];
            const { queue } = device, write = queue.writeBuffer;
            const dispatch = GPUComputePassEncoder.prototype.dispatchWorkgroups;
            queue.writeBuffer = (...given) => {
                if (given[2] instanceof Uint32Array) [rounds] = given[2];
                else write.apply(queue, given);
            };
            GPUComputePassEncoder.prototype.dispatchWorkgroups = (groups) => {
                now += 2 + Math.ceil(groups / count) * rounds * 1e-5;
            };
            performance.now = () => now;
            const model = await load(url, { device, software: false });
            GPUComputePassEncoder.prototype.dispatchWorkgroups = dispatch;
            device.destroy();
            return model.cores;
        };
        const plain = await (await navigator.gpu.requestAdapter()).requestDevice();
        const seen = [await coresOn(plain, 132)];
        for (const n of [10, 20, 40, 132]) seen.push(await coresOn(await requestDevice(), n));
        return seen;
    """
    assert script(page, fixed[0], body) == [16, 16, 16, 128, 128]
    folder, weights = site.root / "layers", set()
    for variant in listed(site, "layers"):
        plan = json.loads((folder / variant["plan"]["path"]).read_text())
        weights |= {transfer["file"]["path"] for transfer in plan["weights"]}
    assert len(weights) == 1


def test_no_shader_is_compiled_twice_and_the_first_start_before_the_cores_are_counted(page, fixed):
    body = """
        const codes = [], { queue } = device, { submit } = queue;
        let early;
        edit = (code) => { codes.push(code); return code; };
        queue.submit = (given) => { early ??= codes.length; submit.call(queue, given); };
        await (await load(url, { device, software: false })).optimised;
        return [early > 1, new Set(codes).size === codes.length];
    """
    assert script(page, fixed[0], HOLD + body) == [True, True]


def test_a_large_vocabulary_is_cut_to_fit_the_default_limits():
    b, (count, width) = Builder(), (128_256, 2048)
    words = b.constant(np.zeros((count, width // 4), np.int32))
    scales = b.constant(np.zeros((count, width // 32), np.float16))
    x = b.call(quantized.EMBEDDING, words, scales, b.input("ids", (1,), "int64"), 8)
    program = b.build([b.call(quantized.LINEAR, x, words, scales, None, 8)])
    for variant in variants.compile_variants(program):
        assert variant.limits.keys() <= {"maxComputeWorkgroupStorageSize"}
        assert 2**27 < variant.plan.bytes_of("weights") < 1.1 * count * width


def test_a_tensor_past_the_default_limits_runs_where_the_device_allows(page, site):
    b, most = Builder(), 2**25 + 4
    url = site.publish(
        "large", b.build([b.call("aten.neg.default", b.input("x", (size("n", 1, most, 6),)))])
    )
    body = """
        const plain = await (await navigator.gpu.requestAdapter()).requestDevice();
        const model = await load(url);
        const [y] = await model.run([x]);
        model.destroy();
        return [[...y], await failure(load(url, { device: plain }))];
    """
    y, refusal = script(page, url, body)
    assert y == [-1, -2, -3, -4, -5, -6]
    needs = f"needs a maxStorageBufferBindingSize of {4 * most}, and the device has {2**27}"
    assert refusal == f"unsupported: The model {needs}."


def test_kernels_for_matrix_units_that_do_not_compile_give_way_and_say_so(page, site, monkeypatch):
    b, weight = Builder(), np.eye(256, dtype="float16")
    x = b.input("x", (2048, 256), "float16")
    for _ in range(2):
        x = b.call("aten.mm.default", x, b.constant(weight))
    monkeypatch.setattr(variants, "_FEATURE_SETS", ({"shader-f16"}, set()))
    url = site.publish("units", b.build([x]))
    units = [each for each in listed(site, "units") if MATRIX_FEATURE in each["features"]]
    assert len(units) == 3
    # The device claims some units, and refuses their shaders. Its ordinary plan has no f16.
    manifest = site.root / "units" / "bundle.json"
    document = json.loads(manifest.read_text())
    (edition,) = document["editions"]
    edition["variants"] = [v for v in edition["variants"] if v["features"] != ["shader-f16"]]
    manifest.write_text(json.dumps(document))
    body = """
        const loaded = async (M, N, K, componentType) => {
            const adapter = await navigator.gpu.requestAdapter();
            const requiredLimits = { maxComputeWorkgroupStorageSize: 32768 };
            const device = await adapter.requestDevice({ requiredLimits });
            const config = { M, N, K, componentType, resultComponentType: "f32" };
            const info = { subgroupMatrixConfigs: [config], subgroupMaxSize: 32 };
            Object.defineProperty(device, "features", { value: { has: () => true } });
            Object.defineProperty(device, "adapterInfo", { value: info });
            return load(url, { device, software: false, cores: 16 });
        };
        const fetched = [], { fetch } = window;
        window.fetch = (from, ...rest) => (fetched.push(`${from}`), fetch(from, ...rest));
        const refused = await loaded(8, 8, 8, "f32");
        const unlike = await loaded(32, 16, 16, "f16");
        const [result] = await refused.run([new Float32Array(2048 * 256).fill(3)]);
        return [refused.fallback, refused.features, result.at(-1), unlike.fallback, fetched];
    """
    reason, *rest, fetched = script(page, url, body)
    taken = [each["fragment"] for each in units if each["plan"]["path"] in " ".join(fetched)]
    assert taken == [vars(APPLE)]
    assert "cannot compile the kernels for matrix units" in reason
    assert rest == [[], 3, None]
