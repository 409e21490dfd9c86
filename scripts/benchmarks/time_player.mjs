// Times one subject of the benchmark on Dawn, the WebGPU of Chromium, and prints JSON.
//
// Usage: node scripts/benchmarks/time_player.mjs NODE_MODULES FOLDER SIDE BURST
//
// FOLDER is one that models.prepare wrote, with its program bundled into FOLDER/site.
// SIDE is `plain`, `matrix` (with matrix units), or `peer` for onnxruntime-web. That needs Node 24:
// the first run of its WebAssembly takes Node 20 half a minute. BURST is the count of resident runs.
//
// The measures are those of runners.py, in milliseconds. `load` runs from the import to
// the first result, with the driver's shader cache off, and `optimised` on to the player's fastest
// kernels. `error` is the worst of the first result and of later ones.

import { existsSync, readFileSync } from "node:fs";
import { finish, folderUrl, installDawn, median } from "./dawn.mjs";

const [RUNS, SETTLE_MS, WARM_UP_MS, WINDOW_MS] = [3, 800, 200, 300];
const ARRAYS = { f2: Uint16Array, f4: Float32Array, i4: Int32Array, i8: BigInt64Array };

const [modules, subject, sideName] = process.argv.slice(2);
const residentRuns = Number(process.argv[5]);
Object.assign(process.env, { __GL_SHADER_DISK_CACHE: "0", MESA_SHADER_CACHE_DISABLE: "true" });
installDawn(modules, { matrixUnits: sideName !== "plain" });
const folder = folderUrl(subject);
const inputs = arraysIn("inputs.npz");
const [expected] = arraysIn("expected.npy");

/** The arrays of a .npy file, or of a .npz that is not compressed. Halves stay as their bits. */
function arraysIn(name) {
  const bytes = readFileSync(new URL(name, folder));
  const arrays = [];
  for (let at = 0; bytes.includes("\x93NUMPY", at, "latin1"); ) {
    const header = bytes.indexOf("\x93NUMPY", at, "latin1") + 10;
    const start = header + bytes.readUInt16LE(header - 2);
    const text = bytes.toString("latin1", header, start);
    const [, type, order, sides] = text.match(/'<(\w+)'.*(True|False).*\((.*)\)/);
    const shape = (sides.match(/\d+/g) ?? []).map(Number);
    if (order === "True") throw new Error(`${name} is not in row-major order`);
    at = start + shape.reduce((a, b) => a * b, ARRAYS[type].BYTES_PER_ELEMENT);
    arrays.push(new ARRAYS[type](new Uint8Array(bytes.subarray(start, at)).buffer));
  }
  return arrays;
}

function fromHalf(bits) {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, bits & 1023];
  if (exponent === 31) return fraction ? Number.NaN : sign * Infinity;
  return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

const widened = (array) =>
  array instanceof Uint16Array ? Float32Array.from(array, fromHalf) : array;

function errorOf(output) {
  const actual = widened(output);
  const difference = expected.reduce((sum, x, i) => sum + (x - actual[i]) ** 2, 0);
  return Math.sqrt(difference / expected.reduce((sum, x) => sum + x ** 2, 0));
}

async function steady(action, warmUp) {
  for (const end = performance.now() + warmUp; performance.now() < end; ) await action();
  const times = [];
  for (
    const end = performance.now() + WINDOW_MS;
    times.length < RUNS || performance.now() < end;
  ) {
    const start = performance.now();
    await action();
    times.push(performance.now() - start);
  }
  return median(times);
}

/** Each side gives `run`, from host arrays to a host array, and `burst`, with one read-back. */
async function player(arrays) {
  const site = new URL("site/", folder);
  const { load } = await import(new URL("wgtorch.js", site));
  const model = await load(site);
  const { device, cores, features } = model;
  const usage = GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  const create = ({ length }) => device.createBuffer({ size: length * 4, usage });
  let resident;
  const burst = async () => {
    if (!resident) {
      resident = [model.inputs.map(create), model.outputs.map(create)];
      for (const [i, array] of arrays.entries()) device.queue.writeBuffer(resident[0][i], 0, array);
    }
    const [given, outputs] = resident;
    const earlier = Array.from({ length: residentRuns - 1 }, () => model.run(given, { outputs }));
    return (await Promise.all([model.run(given), ...earlier]))[0][0];
  };
  const run = async () => (await model.run(arrays))[0];
  return { run, burst, optimised: model.optimised, facts: { cores, features } };
}

/** In its fastest mode: validation off, and graph capture unless it refuses that for the model. */
async function peer(arrays) {
  const home = folderUrl(`${modules}/onnxruntime-web/dist`);
  // Dawn in Node refuses views of shared memory, which the peer's weights and uniforms come in.
  const { writeBuffer } = GPUQueue.prototype;
  GPUQueue.prototype.writeBuffer = function (to, at, data, ...rest) {
    const shared = data.buffer instanceof SharedArrayBuffer;
    writeBuffer.call(this, to, at, shared ? data.slice() : data, ...rest);
  };
  const ort = await import(new URL("ort.webgpu.bundle.min.mjs", home));
  // Its files come as the player's do.
  const download = async (url) => new Uint8Array(await (await fetch(url)).arrayBuffer());
  const [path, weights] = ["model.onnx.data", new URL("model.onnx.data", folder)];
  const [wasmBinary, graph, data] = await Promise.all([
    download(new URL("ort-wasm-simd-threaded.asyncify.wasm", home)),
    download(new URL("model.onnx", folder)),
    existsSync(weights) && download(weights),
  ]);
  Object.assign(ort.env.wasm, { numThreads: 1, wasmBinary });
  ort.env.logLevel = "error";
  const open = async (captured) => {
    const session = await ort.InferenceSession.create(graph, {
      executionProviders: [{ name: "webgpu", validationMode: "disabled" }],
      enableGraphCapture: captured,
      preferredOutputLocation: "gpu-buffer",
      externalData: data ? [{ path, data }] : [],
    });
    return { session, captured };
  };
  const { session, captured } = await open(true).catch(() => open(false));
  const device = await ort.env.webgpu.device;
  const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const onGpu = ({ name, shape, type }) => {
    const bytes = shape.reduce((a, b) => a * b, type.match(/\d+/)[0] / 8);
    const size = Math.ceil(bytes / 16) * 16;
    const buffer = device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST });
    return [name, ort.Tensor.fromGpuBuffer(buffer, { dataType: type, dims: shape })];
  };
  const [feeds, fetches] = [session.inputMetadata, session.outputMetadata].map((ports) =>
    Object.fromEntries(ports.map(onGpu)),
  );
  const [[name, { gpuBuffer, type }]] = Object.entries(fetches);
  const stage = device.createBuffer({ size: gpuBuffer.size, usage: MAP_READ | COPY_DST });
  // A captured session reuses an output of its own. Given one, it can fail on a later run.
  const once = () => (captured ? session.run(feeds) : session.run(feeds, fetches));
  const replay = async (count) => {
    for (let n = 1; n < count; n++) await once();
    const result = (await once())[name].gpuBuffer;
    const encoder = device.createCommandEncoder();
    encoder.copyBufferToBuffer(result, 0, stage, 0, stage.size);
    device.queue.submit([encoder.finish()]);
    const mapped = stage.mapAsync(GPUMapMode.READ);
    // The peer leaves this read-back to its caller, so it is done as the player does it.
    const bytes = new Uint8Array(stage.size).fill(0);
    await mapped;
    bytes.set(new Uint8Array(stage.getMappedRange()));
    stage.unmap();
    return new (type === "float16" ? Uint16Array : Float32Array)(bytes.buffer);
  };
  const run = () => {
    for (const [i, { gpuBuffer }] of Object.values(feeds).entries()) {
      device.queue.writeBuffer(gpuBuffer, 0, arrays[i]);
    }
    return replay(1);
  };
  const facts = { version: ort.env.versions.web, captured };
  return { run, burst: () => replay(residentRuns), facts };
}

// A browser has its GPU process running before a page opens.
const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
const running = await adapter.requestDevice();
const asPlayed = (array) =>
  array instanceof BigInt64Array ? Int32Array.from(array, Number) : widened(array);
// writeBuffer takes whole words.
const inWords = (array) => (array.byteLength % 4 ? Uint16Array.from([...array, 0]) : array);
const arrays = inputs.map(sideName === "peer" ? inWords : asPlayed);
try {
  const began = performance.now();
  const side = await (sideName === "peer" ? peer : player)(arrays);
  const first = await side.run();
  const load = performance.now() - began;
  await side.optimised;
  const optimised = performance.now() - began;
  // The GPU has idled while shaders compiled, and V8 has yet to optimise the peer's WebAssembly.
  const burst = await steady(side.burst, SETTLE_MS);
  const resident = burst / residentRuns;
  const latency = await steady(side.run, WARM_UP_MS);
  const error = Math.max(...[first, await side.burst(), await side.run()].map(errorOf));
  if (!Number.isFinite(error)) throw new Error("the result is not finite");
  const figures = { load, optimised, latency, resident, error };
  finish({ ...figures, ...side.facts, adapter: running.adapterInfo.device });
} catch (error) {
  finish({ failure: String(error.message ?? error) });
}
