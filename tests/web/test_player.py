"""The player's interface, and each way in which it can fail."""

import json

import pytest

from tests.web import programs
from tests.web.firefox import in_every_browser

pytestmark = in_every_browser

PRELUDE = """
    const { load, requestDevice, WgtorchError } = await import(`${url}wgtorch.js`);
    const x = new Float32Array([1, 2, 3, 4, 5, 6]);
    const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = globalThis.GPUBufferUsage;
    const failure = (promise) => promise.then(
        () => "it resolved",
        (error) => error instanceof WgtorchError ? `${error.code}: ${error.message}` : `${error}`,
    );
    const read = async (device, buffer) => {
        const stage = device.createBuffer({ size: buffer.size, usage: COPY_DST | MAP_READ });
        const encoder = device.createCommandEncoder();
        encoder.copyBufferToBuffer(buffer, 0, stage, 0, buffer.size);
        device.queue.submit([encoder.finish()]);
        await stage.mapAsync(GPUMapMode.READ);
        return Array.from(new Float32Array(stage.getMappedRange()));
    };
"""
Y = [2, 5, 8, 11, 14, 17]


def script(page, url, body):
    return page.evaluate(f"async (url) => {{ {PRELUDE} {body} }}", url)


@pytest.fixture(scope="module")
def affine(site):
    both = [programs.affine(), programs.affine(dtype="float16")]
    return site.publish("deep/a ß%20c", both, name="affine").replace("%", "%25")


@pytest.fixture(scope="module")
def lookup(site):
    return site.publish("lookup", programs.lookup(), demo=False)


def test_runs_by_position_and_by_name(page, affine):
    body = """
        const model = await load(new URL(url).pathname.slice(0, -1));
        const [a] = await model.run([x]);
        const [b] = await model.run({ x: [...x] });
        const [c] = await model.run([Float64Array.from(x)]);
        const { name, inputs, precision, precisions } = model;
        const facts = { name, inputs, precision, precisions };
        return [a.constructor.name, [...a], [...b], [...c], facts];
    """
    port = {"name": "x", "shape": [6], "dtype": "float32", "length": 6}
    facts = {
        "name": "affine",
        "inputs": [port],
        "precision": "fp32",
        "precisions": ["fp32", "fp16"],
    }
    assert script(page, affine, body) == ["Float32Array", Y, Y, Y, facts]


def test_overlapping_runs_keep_their_own_inputs_and_results(page, affine):
    body = """
        const model = await load();
        const runs = [0, 1, 2, 3].map((n) => model.run([x.fill(n)]));
        const results = await Promise.all(runs);
        await model.run([x.fill(99)]);
        return results.map(([y]) => y[0]);
    """
    assert script(page, affine, body) == [0, 2, 4, 6]


def test_a_large_input_reuses_one_staging_buffer_and_no_run_sees_anothers(page, site):
    length = 2**20 + 3
    body = f"""
        const model = await load(), {{ createBuffer }} = model.device, made = [];
        model.device.createBuffer = (wanted) => {{
            if (wanted.usage & GPUBufferUsage.MAP_WRITE) made.push(wanted.size);
            return createBuffer.call(model.device, wanted);
        }};
        const image = new Float32Array({length} + 1).subarray(1);
        const run = async (n) => {{
            const [y] = await model.run([image.fill(n)]);
            return y.every((each, i) => each === 2 * n + i);
        }};
        const right = [await run(1), await run(2), ...(await Promise.all([3, 4, 5].map(run)))];
        return [[...right, await run(6)], made];
    """
    url = site.publish("large", programs.affine(length=length), demo=False)
    assert script(page, url, body) == [[True] * 6, [4 * length]]


def test_the_next_run_is_encoded_during_this_one(page, affine):
    body = """
        const model = await load(), { queue } = model.device, calls = [];
        await model.run([x]);
        const submit = queue.submit, { beginComputePass } = GPUCommandEncoder.prototype;
        queue.submit = (commands) => { calls.push("submit"); submit.call(queue, commands); };
        GPUCommandEncoder.prototype.beginComputePass = function () {
            calls.push("encode");
            return beginComputePass.call(this);
        };
        const [y] = await model.run([x.fill(3)]);
        return [calls.slice(0, 2), y[0]];
    """
    assert script(page, affine, body) == [["submit", "encode"], 6]


def test_chains_gpu_buffers_on_the_callers_device(page, affine):
    body = """
        const device = await requestDevice();
        const one = await load(url, { device });
        const two = await load(url, { device, precision: "fp16" });
        const [middle] = await one.run([x], { outputs: "gpu" });
        const large = device.createBuffer({ size: 512, usage: COPY_SRC | COPY_DST });
        const target = { buffer: large, offset: 8 };
        const [returned] = await two.run([middle], { outputs: [target] });
        const [last] = await one.run([target]);
        one.destroy();
        two.destroy();
        const inLarge = (await read(device, large)).slice(1, 4);
        return [await read(device, middle), returned === target, inLarge, last[1]];
    """
    assert script(page, affine, body) == [Y, True, [0, 4, 11], 23]


def test_integers_and_faults(page, lookup):
    body = """
        const model = await load();
        const bad = await failure(model.run([[1, 3], [0, 0]]));
        const [rows, sum] = await model.run([BigInt64Array.of(2n, 0n), Uint8Array.of(255, 1)]);
        return [bad, [...rows], sum.constructor.name, [...sum]];
    """
    bad, *after = script(page, lookup, body)
    assert bad.startswith("usage: The run failed: ")
    assert "aten.embedding" in bad
    assert after == [[4, 5, 0, 1], "Int32Array", [257, 1]]


def test_works_in_a_worker(page, site, affine):
    (site.root / "worker.js").write_text(
        f"const model = await (await import({json.dumps(affine + 'wgtorch.js')})).load();"
        "postMessage((await model.run([[1, 2, 3, 4, 5, 6]]))[0]);"
    )
    body = """
        const worker = new Worker("/worker.js", { type: "module" });
        const { data } = await new Promise((onmessage, onerror) => {
            Object.assign(worker, { onmessage, onerror });
        });
        return [...data];
    """
    assert script(page, affine, body) == Y


def test_reports_progress(page, affine):
    body = """
        const seen = [];
        await load(url, { onProgress: (progress) => seen.push(progress) });
        return seen;
    """
    first, *_, last = script(page, affine, body)
    assert (first["loaded"], first["compiled"]) == (0, 0)
    assert last["loaded"] == last["total"] > 24
    assert last["compiled"] == last["shaders"] > 0


def test_frees_what_it_made_and_allocates_nothing_for_a_further_run(page, affine):
    body = """
        const live = new Set();
        const { createBuffer } = GPUDevice.prototype, { destroy } = GPUBuffer.prototype;
        GPUDevice.prototype.createBuffer = function (descriptor) {
            const buffer = createBuffer.call(this, descriptor);
            live.add(buffer);
            return buffer;
        };
        GPUBuffer.prototype.destroy = function () { live.delete(this); destroy.call(this); };
        const model = await load();
        await model.run([x]);
        const warm = live.size;
        for (let i = 0; i < 5; i++) await model.run([x]);
        const growth = live.size - warm;
        const inFlight = failure(model.run([x], { outputs: "gpu" }));
        model.destroy();
        model.destroy();
        const messages = [await inFlight, await failure(model.run([x]))];
        const stop = new AbortController();
        const onProgress = ({ loaded }) => loaded && stop.abort();
        messages.push(await failure(load(url, { signal: stop.signal, onProgress })));
        return [growth, live.size, (await model.device.lost).reason, messages];
    """
    *counts, messages = script(page, affine, body)
    assert counts == [0, 0, "destroyed"]
    assert messages[:2] == ["usage: The model has been destroyed."] * 2
    assert messages[2].startswith("AbortError")


def test_wrong_inputs(page, affine, lookup):
    cases = {
        "floats.run([])": 'takes ["x" (float32 [6])], but got 0 inputs',
        "floats.run(x)": "in an array or by name",
        "floats.run({ y: x })": 'but got the names ["y"]',
        "floats.run([x.subarray(1)])": "needs 6 elements, but got 5",
        "floats.run([new Uint8ClampedArray(6)])": "needs floats, but got Uint8ClampedArray",
        "floats.run([x.buffer])": "but got ArrayBuffer",
        "floats.run([undefined])": "but got undefined",
        "floats.run([[1, 2, 3, 4, 5, null]])": "element 5 is null",
        "floats.run([[1, 2, 3, 4, 5, 1e300]])": "float32's range, but element 5",
        "floats.run([buffer(24, STORAGE)])": "needs COPY_SRC usage",
        "floats.run([buffer(20, COPY_SRC)])": "needs 24 bytes, but has 20",
        "floats.run([buffer(4096, COPY_SRC)])": "has 4096 bytes: pass {buffer, offset}",
        "floats.run([x], { outputs: [buffer(24, COPY_SRC)] })": "needs COPY_DST usage",
        "floats.run([x], { outputs: 'cuda' })": "options.outputs must be",
        "integers.run([[0.5, 1], [0, 0]])": "element 0 is 0.5",
        "integers.run([[0n, 2n ** 32n], [0, 0]])": "element 1 is 4294967296",
        "integers.run([[0, 1], [256, 0]])": "integers from 0 to 255",
        "load(url, { precision: 'int8' })": "The bundle has fp32 and fp16, not int8",
        "load(url, { device: 'gpu' })": "must be a GPUDevice",
    }
    body = f"""
        const [floats, integers] = [await load(), await load({json.dumps(lookup)})];
        const buffer = (size, usage) => floats.device.createBuffer({{ size, usage }});
        return Promise.all([{", ".join(cases)}].map(failure));
    """
    for message, expected in zip(script(page, affine, body), cases.values(), strict=True):
        assert message.startswith("usage: ")
        assert expected in message


def test_a_validation_error_rejects_and_the_model_lives_on(page, affine):
    body = """
        const model = await load();
        await model.run([x]);
        const gone = model.device.createBuffer({ size: 24, usage: COPY_SRC });
        gone.destroy();
        const [message, [y]] = await Promise.all([failure(model.run([gone])), model.run([x])]);
        return [message, [...y]];
    """
    message, y = script(page, affine, body)
    assert message.startswith("gpu: Running the model failed: ")
    assert "destroyed" in message
    assert y == Y


def test_a_shader_that_the_browser_refuses(page, affine):
    body = """
        const { createShaderModule } = GPUDevice.prototype;
        GPUDevice.prototype.createShaderModule = function ({ code }) {
            return createShaderModule.call(this, { code: `${code} const oops = nothing;` });
        };
        return failure(load());
    """
    message = script(page, affine, body)
    assert message.startswith("gpu: Compiling a shader failed: ")
    assert "nothing" in message


def test_a_lost_device(page, affine):
    body = """
        const device = await requestDevice();
        const model = await load(url, { device });
        await model.run([x]);
        const inFlight = failure(model.run([x]));
        device.destroy();
        const later = [model.run([x]), model.run([x], { outputs: "gpu" }), load(url, { device })];
        return Promise.all([inFlight, ...later.map(failure)]);
    """
    for message in script(page, affine, body):
        assert message.startswith("lost: The GPU device was lost")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("delete Navigator.prototype.gpu", "this browser does not offer it"),
        ("navigator.gpu.requestAdapter = async () => null", "the browser found no usable GPU"),
    ],
)
def test_no_webgpu(page, affine, change, expected):
    message = script(page, affine, f"{change}; return failure(load());")
    assert message == f"unsupported: WebGPU is not available: {expected}."


def altered(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


@pytest.mark.parametrize(
    ("pattern", "damage", "code", "expected"),
    [
        ("data/*.bin", lambda file: file.unlink(), "download", ".bin: HTTP 404"),
        (
            "data/*.bin",
            altered(lambda body: body[:-4]),
            "download",
            "is truncated: 20 bytes, not 24",
        ),
        ("data/*.bin", altered(lambda body: body[::-1]), "download", "is corrupt"),
        ("data/*.json", altered(lambda body: body[:99]), "download", "is truncated"),
        ("bundle.json", altered(lambda body: b"<html>"), "format", "is not a whole wgtorch bundle"),
        (
            "bundle.json",
            altered(lambda body: body.replace(b'"version":1', b'"version":9')),
            "format",
            "has version 9, and this player reads 1 to 3: it needs wgtorch 0.",
        ),
    ],
)
def test_bad_downloads(page, site, tmp_path, pattern, damage, code, expected):
    url = site.publish(tmp_path.name, programs.affine(), demo=False)
    for file in (site.root / tmp_path.name).glob(pattern):
        damage(file)
    message = script(page, url, "return failure(load());")
    assert message.startswith(f"{code}: ")
    assert expected in message


def test_a_connection_that_fails(page, affine):
    body = """
        const { fetch } = globalThis;
        globalThis.fetch = async (file, options) => {
            if (`${file}`.endsWith(".bin")) throw new TypeError("the connection was reset");
            return fetch(file, options);
        };
        return failure(load());
    """
    assert script(page, affine, body).startswith("download: Could not download")


def test_only_firefox_is_nudged_and_only_during_a_run(page, affine):
    body = """
        const model = await load();
        const pause = () => new Promise((done) => setTimeout(done, 20));
        const { submit } = GPUQueue.prototype, { mapAsync } = GPUBuffer.prototype;
        let nudges = 0;
        GPUQueue.prototype.submit = function (commands) {
            nudges += commands.length === 0;
            submit.call(this, commands);
        };
        GPUBuffer.prototype.mapAsync = function (mode) {
            return mapAsync.call(this, mode).then(pause);
        };
        await model.run([x]);
        const during = nudges;
        await pause();
        return [navigator.userAgent, during, nudges - during];
    """
    browser, during, after = script(page, affine, body)
    assert (during > 0, after) == ("Firefox" in browser, 0)


def test_verification_without_references(page, affine):
    body = "return failure((await import(`${url}verify.js`)).verify(await load()));"
    assert "bundle it with --verify" in script(page, affine, body)


def test_a_run_that_reads_nothing_back_still_waits_for_the_gpu(page, affine):
    """A mapping waits for the work that uses its buffer. Two buffers may map in either order."""
    body = """
        const model = await load();
        const { clearBuffer } = GPUCommandEncoder.prototype, { submit } = GPUQueue.prototype;
        const { mapAsync } = GPUBuffer.prototype;
        const cleared = new Set(), events = [];
        GPUCommandEncoder.prototype.clearBuffer = function (buffer, ...range) {
            cleared.add(buffer);
            clearBuffer.call(this, buffer, ...range);
        };
        GPUQueue.prototype.submit = function (commands) {
            if (commands.length) events.push("submitted");
            submit.call(this, commands);
        };
        GPUBuffer.prototype.mapAsync = async function (...range) {
            await mapAsync.apply(this, range);
            events.push(cleared.has(this) ? "mapped a used buffer" : "mapped an idle buffer");
        };
        await model.run([x], { outputs: "gpu" });
        return [...events];
    """
    assert script(page, affine, body) == ["submitted", "mapped a used buffer"]
