// The wgtorch player: replays a plan on WebGPU. See wgtorch.d.ts.

/** @import * as Api from "./wgtorch.js" */
/** @import * as Format from "./format.js" */

const VERSIONS = [1, 2];
/** @type {GPUFeatureName[]} */
const FEATURES = ["shader-f16", "subgroups"];
const LIMITS = /** @type {const} */ ([
  "maxBufferSize",
  "maxStorageBufferBindingSize",
  "maxComputeWorkgroupStorageSize",
]);
/** @type {GPUErrorFilter[]} */
const ERROR_FILTERS = ["validation", "out-of-memory", "internal"];
/** @type {Record<string, number[]>} */
const RANGES = { bool: [0, 1], uint8: [0, 255], int8: [-128, 127] };
/** @type {Record<Format.Operation, (a: number, b: number) => number>} */
const OPERATIONS = {
  "+": (a, b) => a + b,
  "*": (a, b) => a * b,
  "//": (a, b) => Math.floor(a / b),
  min: Math.min,
  max: Math.max,
};
/** More would download no faster, and each is held in memory until it is on the GPU. */
const FILES_AT_ONCE = 6;
/** For a larger `writeBuffer`, Chromium makes a new staging buffer each time. */
const LARGE_BYTES = 2 ** 22;
/** Parsing a shader holds up the queue, so later ones leave the first run time, and come in fours. */
const [HEAD_START_MS, SHADERS_AT_ONCE] = [100, 4];
/** One workgroup of this keeps one core busy, for `data[0]` rounds. */
const BUSY = `@group(0) @binding(0) var<storage, read_write> data: array<u32>;
@compute @workgroup_size(256) fn main(@builtin(local_invocation_index) lane: u32) {
  var a = vec4(0.1, 0.2, 0.3, 0.4) / f32(lane + 1);
  for (var left = data[0]; left > 0; left--) { a = fma(a, a.yzwx, a.zwxy); a = fma(a, a, -a.wxyz); }
  if (dot(a, a) == 7.0) { data[1] = lane; }
}`;
/** @type {WeakMap<GPUDevice, number>} */
const measuredCores = new WeakMap();
/** Firefox looks for finished work only every 100 ms, and whenever something is submitted. */
const NEEDS_NUDGING = globalThis.navigator?.userAgent?.includes("Firefox/");

export class WgtorchError extends Error {
  name = "WgtorchError";

  /** @param {Api.ErrorCode} code @param {string} message */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** @type {(condition: unknown, code: Api.ErrorCode, message: string) => asserts condition} */
const need = (condition, code, message) => {
  if (!condition) throw new WgtorchError(code, message);
};

/** @type {typeof Api.requestDevice} */
export const requestDevice = async (options = {}) => {
  const gpu = globalThis.navigator?.gpu;
  const why = globalThis.isSecureContext
    ? "this browser does not offer it"
    : "it needs a page served over HTTPS or from localhost";
  need(gpu, "unsupported", `WebGPU is not available: ${why}.`);
  const adapter = await gpu.requestAdapter({ powerPreference: "high-performance", ...options });
  need(adapter, "unsupported", "WebGPU is not available: the browser found no usable GPU.");
  const requiredFeatures = FEATURES.filter((feature) => adapter.features.has(feature));
  const requiredLimits = Object.fromEntries(LIMITS.map((name) => [name, adapter.limits[name]]));
  return adapter.requestDevice({ requiredFeatures, requiredLimits }).catch((error) => {
    throw new WgtorchError("unsupported", `WebGPU gave no device: ${error.message}`);
  });
};

/** @type {typeof Api.load} */
export const load = async (folder = new URL(".", import.meta.url), options = {}) => {
  const base = new URL(folder, globalThis.document?.baseURI ?? globalThis.location?.href);
  if (!base.pathname.endsWith("/")) base.pathname += "/";
  const engine = new Engine(options.device ?? (await requestDevice()), base, options);
  try {
    await engine.prepare(options);
  } catch (error) {
    engine.destroy();
    throw error;
  }
  const { manifest, edition, plan } = engine;
  /** @param {Format.Port[]} ports */
  const describe = (ports) => ports.map(({ buffer, ...port }) => structuredClone(port));
  return {
    name: manifest.name,
    device: engine.device,
    inputs: describe(plan.inputs),
    outputs: describe(plan.outputs),
    precision: edition.precision,
    precisions: manifest.editions.map(({ precision }) => precision),
    features: engine.variant.features,
    cores: engine.variant.cores ?? 16,
    optimised: engine.optimised,
    dispatchCount: tiersOf(plan)[0].dispatches.length,
    labels: manifest.labels,
    run: /** @type {Api.Model["run"]} */ (engine.run.bind(engine)),
    reset: () => engine.reset(),
    destroy: () => engine.destroy(),
    // For the other modules of a bundle. Not public.
    [Symbol.for("wgtorch.engine")]: engine,
  };
};

/** @implements {Format.Engine} */
class Engine {
  manifest = /** @type {Format.Manifest} */ ({});
  edition = /** @type {Format.Edition} */ ({});
  variant = /** @type {Format.Variant} */ ({});
  plan = /** @type {Format.Plan} */ ({});
  optimised = Promise.resolve();
  /** @type {GPUBuffer[]} */
  buffers = [];
  verifying = false;
  /** @type {unknown} */
  user;
  /** What the state starts with, where that is not zeros. @type {Format.Write[]} */
  #initial = [];
  /** Each tier's dispatches, once they are compiled. @type {Format.Step[][]} */
  #steps = [];
  /** @type {Format.Step[] | undefined} */
  quickSteps;
  /** By source. @type {Map<string, Promise<GPUComputePipeline>>} */
  #pipelines = new Map();
  /** The next run's dispatches, encoded during the last. @type {GPUCommandBuffer | undefined} */
  #ready;
  /** @type {Set<GPUBuffer>} */
  #owned = new Set();
  /** Read-back buffers that no run is using. @type {GPUBuffer[]} */
  #idle = [];
  /** For each large input. @type {Map<GPUBuffer, GPUBuffer>} */
  #uploads = new Map();
  #closed = new AbortController();
  #base;
  #ownsDevice;

  /** @param {GPUDevice} device @param {URL} base @param {Api.LoadOptions} options */
  constructor(device, base, options) {
    need(device?.queue, "usage", "options.device must be a GPUDevice.");
    this.device = device;
    this.#base = base;
    this.#ownsDevice = !options.device;
  }

  /** @param {Api.LoadOptions} options */
  async prepare({ precision, software, cores, quickStart = true, onProgress, signal }) {
    const { device } = this;
    const abort = () => this.#closed.abort(signal?.reason);
    signal?.throwIfAborted();
    signal?.addEventListener("abort", abort, { signal: this.#closed.signal });

    this.manifest = await this.#readManifest();
    const { editions } = this.manifest;
    const edition = editions.find((each) => each.precision === (precision ?? each.precision));
    const bundled = editions.map((each) => each.precision).join(" and ");
    need(edition, "usage", `The bundle has ${bundled}, not ${precision}.`);
    const [variant, plan] = await this.#choose(edition, { software, cores, quickStart });
    Object.assign(this, { edition, variant, plan });

    const total = plan.weights.reduce((sum, { file }) => sum + file.size, 0);
    const quick = quickStart ? plan.quick : undefined;
    const { shaders } = quick ?? plan;
    const progress = { loaded: 0, total, compiled: 0, shaders: shaders.length };
    /** @param {"loaded" | "compiled"} key @param {number} amount */
    const advance = (key, amount) => {
      progress[key] += amount;
      if (!this.#closed.signal.aborted) onProgress?.({ ...progress });
    };
    advance("loaded", 0);

    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    await this.guard("Allocating the model's buffers", () => {
      this.buffers = plan.buffers.map(({ role, size }) =>
        this.#own(size, (role === "sizes" ? UNIFORM : STORAGE) | COPY_SRC | COPY_DST),
      );
      // With room to read the largest results back, no size needs a buffer of its own.
      const lengths = plan.sizing ? plan.outputs.map((port) => port.maxLength ?? port.length) : [];
      this.#idle = [1, ...lengths].map((length) => this.#newStage(length * 4));
    });
    const uploads = inLanes(plan.weights, FILES_AT_ONCE, async ({ file, copies }, index) => {
      const bytes = await this.download(file, (count) => advance("loaded", count));
      await this.guard("Uploading the weights", () => {
        for (const [from, to, offset, size] of copies) {
          const [buffer, part] = [this.buffers[to], bytes.subarray(from, from + size)];
          device.queue.writeBuffer(buffer, offset, part);
          if (plan.buffers[to].role === "state") this.#initial.push([buffer, offset, part.slice()]);
        }
      });
      // The browser keeps a copy of each write until the GPU has taken it.
      if (index + FILES_AT_ONCE < plan.weights.length) await this.submit(() => {}, []);
    });
    const first = quick ? [quick] : tiersOf(plan);
    const built = this.#build(shaders, first, shaders.length, () => advance("compiled", 1));
    this.optimised = built.then(async (steps) => {
      if (quick) {
        [this.quickSteps] = steps;
        await new Promise((done) => setTimeout(done, HEAD_START_MS));
      }
      this.#steps = quick ? await this.#build(plan.shaders, tiersOf(plan), SHADERS_AT_ONCE) : steps;
    });
    // A shader that fails late is not passed over: every run then rejects as `load` would have.
    this.optimised.catch((error) => this.#closed.abort(error));
    await Promise.all([built, uploads]);
    // A lost device accepts all of the above in silence. Only a read shows that it is alive.
    await this.submit(() => {}, []);
    signal?.removeEventListener("abort", abort);
  }

  /**
   * @param {Format.Edition} edition @param {Api.LoadOptions} options
   * @returns {Promise<[Format.Variant, Format.Plan]>}
   */
  async #choose({ variants }, options) {
    const { features, limits, adapterInfo } = this.device;
    const { software = adapterInfo?.isFallbackAdapter, cores, quickStart } = options;
    need(cores === undefined || cores > 0, "usage", "options.cores must be a positive number.");
    const offered = variants.filter(
      (each) => each.software === !!software && each.features.every((f) => features.has(f)),
    );
    /** @param {Format.Variant} variant */
    const lacks = (variant) => LIMITS.find((name) => (variant.limits?.[name] ?? 0) > limits[name]);
    const [narrow, ...others] = offered.filter((variant) => !lacks(variant));
    need(offered.length, "format", "The bundle has no kernels for this device.");
    const short = !narrow && lacks(offered[0]);
    if (short) {
      const needs = `a ${short} of ${offered[0].limits?.[short]}`;
      need(narrow, "unsupported", `The model needs ${needs}, and the device has ${limits[short]}.`);
    }
    // Those for each number of cores are listed fastest first.
    const wide = others.find((each) => each.cores !== narrow.cores);
    /** @param {Format.Variant} variant @returns {Promise<Format.Plan>} */
    const planOf = async (variant) => parse(await this.download(variant.plan));
    const known = cores ?? measuredCores.get(this.device);
    let plan;
    if (wide && !known) {
      // The two plans share most quick shaders, which so need not wait for the count.
      [plan] = await Promise.all([planOf(narrow), this.#compile(BUSY)]);
      for (const code of (quickStart && plan.quick?.shaders) || []) this.#compile(code);
    }
    // Too much parallelism costs a small GPU less than too little costs a large one.
    const isLarge = wide?.cores && (known ?? (await this.#countCores())) > wide.cores / 5;
    return isLarge ? [wide, await planOf(wide)] : [narrow, plan ?? (await planOf(narrow))];
  }

  /** WebGPU does not say. 128 workgroups take as long as 16 only if there are cores for them. */
  async #countCores() {
    const { device } = this;
    const data = this.#own(16, GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_DST);
    this.buffers = [data];
    /** @type {Format.Dispatch} */
    const dispatch = { shader: 0, bindings: [[0, 0, 16]], groups: [1, 1, 1] };
    const [[{ pipeline, group }]] = await this.#build([BUSY], [{ dispatches: [dispatch] }], 1);
    /** @param {number} groups @param {number} rounds */
    const time = async (groups, rounds) => {
      const start = performance.now();
      await this.submit((encoder) => {
        device.queue.writeBuffer(data, 0, new Uint32Array([rounds]));
        const pass = encoder.beginComputePass();
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, group);
        pass.dispatchWorkgroups(groups);
        pass.end();
      }, []);
      return performance.now() - start;
    };
    // Noise only adds time, so the lesser of two counts.
    /** @param {number} groups @param {number} rounds */
    const best = async (groups, rounds) =>
      Math.min(await time(groups, rounds), await time(groups, rounds));
    const idle = await best(1, 0);
    let [rounds, many] = [4, 0];
    while (many < 6 && rounds < 2 ** 22) {
      rounds *= Math.min(16, Math.ceil(8 / Math.max(many, 0.1)));
      many = (await time(128, rounds)) - idle;
      if (many >= 6) many = Math.min(many, (await time(128, rounds)) - idle);
    }
    const cores = Math.max(1, (128 * ((await best(16, rounds)) - idle)) / many);
    this.#free(data);
    measuredCores.set(device, cores);
    return cores;
  }

  /**
   * Compile shaders, so many at a time, and bind each tier's dispatches.
   * @param {string[]} shaders @param {{dispatches: Format.Dispatch[]}[]} tiers @param {number} lanes
   */
  async #build(shaders, tiers, lanes, onCompiled = () => {}) {
    const { device } = this;
    const pipelines = await inLanes(shaders, lanes, async (code) => {
      const pipeline = await this.#compile(code);
      onCompiled();
      return pipeline;
    });
    /** @param {Format.Dispatch} dispatch */
    const bind = ({ shader, bindings, groups }) => {
      const pipeline = pipelines[shader];
      const entries = bindings.map(([buffer, offset, size], binding) => ({
        binding,
        resource: { buffer: this.buffers[buffer], offset, size },
      }));
      const group = device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
      return { pipeline, group, groups };
    };
    const work = () => tiers.map(({ dispatches }) => dispatches.map(bind));
    return this.guard("Binding the model's buffers", work);
  }

  /** A failure is heard only by those who wait for the pipeline. @param {string} code */
  #compile(code) {
    const { device } = this;
    /** @type {GPUShaderModule} */
    let module;
    const pipeline =
      this.#pipelines.get(code) ??
      this.guard("Compiling a shader", () => {
        module = device.createShaderModule({ code });
        const compute = { module, entryPoint: "main" };
        return device.createComputePipelineAsync({ layout: "auto", compute });
      }).catch(async (error) => {
        // Firefox gives the compiler's reason only on request.
        const [reason] =
          error?.code === "gpu" && module ? (await module.getCompilationInfo()).messages : [];
        if (reason && !error.message.includes(reason.message))
          error.message += `: ${reason.message}`;
        throw error;
      });
    pipeline.catch(() => {});
    this.#pipelines.set(code, pipeline);
    return pipeline;
  }

  /** @returns {Promise<Format.Manifest>} */
  async #readManifest() {
    const url = new URL("bundle.json", this.#base);
    const bytes = await this.#fetch(url, "no-cache");
    let manifest;
    try {
      manifest = parse(bytes);
    } catch {
      // Reported below: many hosts answer a wrong path with HTML.
    }
    need(manifest?.format === "wgtorch-bundle", "format", `${url} is not a whole wgtorch bundle.`);
    const { version } = manifest;
    const versions = `${url} has version ${version}, and this player reads ${VERSIONS.join(" and ")}`;
    need(VERSIONS.includes(version), "format", `${versions}: use the bundle's own wgtorch.js.`);
    return manifest;
  }

  /** @type {Format.Engine["download"]} */
  download(file, onBytes) {
    // The browser's cache may hold a bad copy, which would fail on every visit.
    return this.#checked(file, "default", onBytes).catch(() => this.#checked(file, "reload"));
  }

  /** @param {Format.File} _ @param {RequestCache} cache @param {(count: number) => void} [onBytes] */
  async #checked({ path, size, sha256 }, cache, onBytes) {
    const url = new URL(path, this.#base);
    const bytes = await this.#fetch(url, cache, onBytes);
    const state = bytes.length < size ? "is truncated" : "is not the bundle's file";
    need(bytes.length === size, "download", `${url} ${state}: ${bytes.length} bytes, not ${size}.`);
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
    const hex = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
    need(hex === sha256, "download", `${url} is corrupt: its SHA-256 is not the bundle's.`);
    return bytes;
  }

  /** @param {URL} url @param {RequestCache} cache @param {(count: number) => void} [onBytes] */
  async #fetch(url, cache, onBytes) {
    const { signal } = this.#closed;
    /** @param {Error} error @returns {never} */
    const fail = (error) => {
      signal.throwIfAborted();
      throw new WgtorchError("download", `Could not download ${url}: ${error.message}.`);
    };
    const response = await fetch(url, { cache, signal }).catch(fail);
    if (!response.ok || !response.body) return fail(new Error(`HTTP ${response.status}`));
    const reader = response.body.getReader();
    const chunks = [];
    for (;;) {
      const { value } = await reader.read().catch(fail);
      if (!value) break;
      chunks.push(value);
      onBytes?.(value.length);
    }
    const bytes = new Uint8Array(chunks.reduce((sum, chunk) => sum + chunk.length, 0));
    let offset = 0;
    for (const chunk of chunks) {
      bytes.set(chunk, offset);
      offset += chunk.length;
    }
    return bytes;
  }

  /**
   * Nothing here may wait before the submission: that is what lets runs overlap.
   * @param {Api.Inputs} inputs
   * @param {{outputs?: "cpu" | "gpu" | readonly Api.GpuTensor[]}} [options]
   */
  async run(inputs, { outputs = "cpu" } = {}) {
    const { device, plan, buffers } = this;
    const { STORAGE, COPY_SRC, COPY_DST } = GPUBufferUsage;
    this.claim();
    const { fit, upload } = this.accept(inputs);
    const given = Array.isArray(outputs) && outputs.length === plan.outputs.length;
    const choices = `"cpu", "gpu" or an array of ${plan.outputs.length} GPU buffers`;
    const known = given || outputs === "cpu" || outputs === "gpu";
    need(known, "usage", `options.outputs must be ${choices}.`);
    let targets = given ? fit.outputs.map((port, i) => locate(outputs[i], port, "COPY_DST")) : [];
    /** Not enumerable, so that a result is still just its elements. @param {object} result */
    const shaped = (result, index = 0) => {
      const value = [...fit.outputs[index].shape];
      Reflect.defineProperty(result, "shape", { value, writable: true, configurable: true });
      return result;
    };
    // At once, since the caller may pass these to the next run without waiting.
    const filled = given ? outputs.map(shaped) : [];

    const encode = () => {
      const encoder = device.createCommandEncoder();
      this.dispatch(encoder, fit);
      return encoder.finish();
    };
    /** @type {Format.Recorder} */
    const record = (first, then) => {
      upload(first);
      const encoder = then(this.#ready ?? encode());
      this.#ready = undefined;
      if (outputs === "gpu") {
        const usage = STORAGE | COPY_SRC | COPY_DST;
        const create = (/** @type {number} */ size) => device.createBuffer({ size, usage });
        targets = fit.outputs.map(({ length }) => ({ buffer: create(length * 4), offset: 0 }));
      }
      for (const [index, target] of targets.entries()) {
        const { buffer, length } = fit.outputs[index];
        encoder.copyBufferToBuffer(buffers[buffer], 0, target.buffer, target.offset, length * 4);
      }
    };
    const wanted = outputs === "cpu" ? fit.outputs : [];
    /** @type {Format.Triple[]} */
    const reads = wanted.map(({ buffer, length }) => [buffer, 0, length * 4]);
    // Encoding takes as long as a small model's run, so the next is done during this one.
    const prepare = () => {
      if (!plan.sizing && !fit.quick) this.#ready = encode();
    };
    const results = await this.submit(record, reads, prepare).catch((error) => {
      if (outputs === "gpu") for (const { buffer } of targets) buffer.destroy();
      throw error;
    });
    if (outputs === "gpu") return targets.map(({ buffer }, i) => shaped(buffer, i));
    return given ? filled : results.map((bytes, i) => shaped(new (arrayOf(wanted[i]))(bytes), i));
  }

  reset() {
    const { device, plan, buffers } = this;
    this.claim();
    const encoder = device.createCommandEncoder();
    for (const [index, { role }] of plan.buffers.entries()) {
      if (role === "state") encoder.clearBuffer(buffers[index]);
    }
    device.queue.submit([encoder.finish()]);
    for (const write of this.#initial) device.queue.writeBuffer(...write);
  }

  /** @type {Format.Engine["claim"]} */
  claim(user) {
    this.#closed.signal.throwIfAborted();
    need(!this.verifying, "usage", "The model cannot run while it is being verified.");
    this.user = user;
  }

  /** @type {Format.Engine["accept"]} */
  accept(inputs) {
    const { plan, buffers } = this;
    const tensors = arrange(inputs, plan.inputs).map((input, i) => unpack(input, plan.inputs[i]));
    const fit = this.fit(tensors.map(({ shape }) => shape));
    const sources = tensors.map(({ data }, index) => {
      const port = fit.inputs[index];
      return isOnGpu(data) ? locate(data, port, "COPY_SRC") : convert(data, port);
    });
    /** @param {GPUCommandEncoder} encoder */
    const upload = (encoder) => {
      for (const [index, source] of sources.entries()) {
        const { buffer, length } = fit.inputs[index];
        if (ArrayBuffer.isView(source)) this.#upload(encoder, fit.inputs[index], source);
        else
          encoder.copyBufferToBuffer(source.buffer, source.offset, buffers[buffer], 0, length * 4);
      }
    };
    return { fit, upload };
  }

  /** @param {GPUCommandEncoder} encoder @param {Format.FittedPort} port @param {any} source */
  #upload(encoder, port, source) {
    const [target, size] = [this.buffers[port.buffer], port.length * 4];
    let stage = this.#uploads.get(target);
    // Runs that overlap find it in use.
    if (size <= LARGE_BYTES || (stage && stage.mapState !== "mapped")) {
      return this.device.queue.writeBuffer(target, 0, source);
    }
    if (stage?.size !== size) {
      if (stage) this.#free(stage);
      this.#uploads.delete(target);
      stage = this.#own(size, GPUBufferUsage.MAP_WRITE | GPUBufferUsage.COPY_SRC, true);
      this.#uploads.set(target, stage);
    }
    new (arrayOf(port))(stage.getMappedRange()).set(source);
    stage.unmap();
    encoder.copyBufferToBuffer(stage, 0, target, 0, size);
  }

  /** @type {Format.Engine["fit"]} */
  fit(given) {
    const { inputs, outputs, sizing, rows = [] } = this.plan;
    const shapes = inputs.map((port, index) => {
      const shape = given[index];
      if (shape === undefined) return port.shape;
      const [rank, listed] = [port.shape.length, Array.isArray(shape)];
      if (listed && shape.length === rank && shape.every(Number.isInteger)) return shape;
      const got = listed ? `[${shape.join(", ")}]` : shape;
      const problem = `needs an array of ${rank} integers as its shape, but got ${got}`;
      throw new WgtorchError("usage", `Input ${title(port)} ${problem}.`);
    });
    /** @param {number} input @param {number} axis */
    const refusal = (input, axis, length = "") => {
      const whose = given[input] ? "shape" : "no shape, and so the example's";
      const got = `Input "${inputs[input].name}" has ${whose} [${shapes[input].join(", ")}]`;
      const wanted = [length, sizing?.rules[input][axis]].filter(Boolean).join(": ");
      return new WgtorchError("usage", `${got}, but axis ${axis} must be ${wanted}.`);
    };

    const values = (sizing?.measures ?? []).map(({ input, axis, scale, offset, min, max }) => {
      const value = (shapes[input][axis] - offset) / scale;
      if (value % 1 || value < min || value > max) throw refusal(input, axis);
      return value;
    });
    for (const row of rows) {
      values.push(Array.isArray(row) ? OPERATIONS[row[0]](values[row[1]], values[row[2]]) : row);
    }
    /** @param {Format.Port} port @param {number[] | undefined} rows @param {unknown} stated */
    const fitted = (port, rows, stated) => {
      const shape = rows?.map((row) => values[row]) ?? port.shape;
      return { ...port, shape, length: shape.reduce((a, b) => a * b, 1), stated: !!stated };
    };
    const fit = {
      values,
      quick: !this.#steps.length,
      tier: sizing?.tiers.findIndex(({ limit }) => values[sizing.work] <= limit) ?? 0,
      inputs: inputs.map((port, i) => fitted(port, sizing?.inputs[i], given[i])),
      outputs: outputs.map((port, i) => fitted(port, sizing?.outputs[i], port.varying)),
    };
    for (const [input, { shape }] of fit.inputs.entries()) {
      const axis = shape.findIndex((length, axis) => length !== shapes[input][axis]);
      if (axis >= 0) throw refusal(input, axis, `${shape[axis]}`);
    }
    return fit;
  }

  /** @type {Format.Engine["dispatch"]} */
  dispatch(encoder, { values, tier, quick }, start, end) {
    const table = quick ? this.plan.quick : this.plan.sizing?.tiers[tier];
    const steps = (quick && this.quickSteps) || this.#steps[tier];
    if (table) {
      const { bytes, uniforms } = table;
      const words = new Int32Array(bytes / 4);
      for (const [first, rows] of uniforms) {
        for (const [index, row] of rows.entries()) words[first + index] = values[row];
      }
      this.device.queue.writeBuffer(this.buffers[this.buffers.length - 1], 0, words);
    }
    const pass = encoder.beginComputePass();
    for (const { pipeline, group, groups } of steps.slice(start, end)) {
      const columns = table ? values[groups[0]] : groups[0];
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      // Chromium warns of an empty dispatch.
      if (columns) pass.dispatchWorkgroups(columns, groups[1], groups[2]);
    }
    pass.end();
  }

  /** @type {Format.Engine["submit"]} */
  async submit(record, reads, meanwhile) {
    const { device, plan, buffers } = this;
    const status = plan.buffers?.findIndex(({ role }) => role === "status") ?? -1;
    // The status word goes last. With nothing at all to read, an empty word is the fence: mapping
    // waits only for work that uses the buffer, so the submission must touch it.
    const fence = status >= 0 || reads.length === 0;
    const ranges = fence ? [...reads, [status, 0, 4]] : reads;
    /** @type {GPUBuffer[]} */
    const stages = [];
    /** @type {ArrayBuffer[]} */
    const results = [];
    const nudging = NEEDS_NUDGING ? setInterval(() => device.queue.submit([]), 1) : undefined;
    try {
      await this.guard("Running the model", () => {
        /** @type {GPUCommandBuffer[]} */
        const commands = [];
        let encoder = device.createCommandEncoder();
        if (status >= 0) encoder.clearBuffer(buffers[status]);
        record(encoder, (encoded) => {
          commands.push(encoder.finish(), encoded);
          encoder = device.createCommandEncoder();
          return encoder;
        });
        for (const [buffer, offset, size] of ranges) {
          const stage = this.#stage(size);
          stages.push(stage);
          if (buffer >= 0) encoder.copyBufferToBuffer(buffers[buffer], offset, stage, 0, size);
          else encoder.clearBuffer(stage, 0, size);
        }
        device.queue.submit([...commands, encoder.finish()]);
        for (const stage of this.#uploads.values()) {
          if (stage.mapState === "unmapped") stage.mapAsync(GPUMapMode.WRITE).catch(() => {});
        }
        const mapped = stages.map((stage, i) => stage.mapAsync(GPUMapMode.READ, 0, ranges[i][2]));
        meanwhile?.();
        // New memory is slow at first, so it is written while the GPU works.
        for (const [, , size] of ranges) results.push(new Uint8Array(size).fill(0).buffer);
        return Promise.all(mapped);
      });
    } catch (error) {
      for (const stage of stages) this.#free(stage);
      throw error;
    } finally {
      clearInterval(nudging);
    }
    for (const [i, stage] of stages.entries()) {
      new Uint8Array(results[i]).set(new Uint8Array(stage.getMappedRange(0, ranges[i][2])));
      stage.unmap();
      if (this.verifying) this.#free(stage);
      else this.#idle.push(stage);
    }
    const [fault] = fence ? new Uint32Array(results.splice(-1)[0]) : [0];
    if (fault) throw new WgtorchError("usage", `The run failed: ${plan.faults[fault - 1]}.`);
    return results;
  }

  /**
   * Do GPU work, and reject on any error that it causes. Only the part of `work` before its first
   * wait is inside the error scopes, so that errors from a shared device's other users stay theirs.
   * @template T @param {string} doing @param {() => T | Promise<T>} work @returns {Promise<T>}
   */
  async guard(doing, work) {
    const { device } = this;
    this.#closed.signal.throwIfAborted();
    for (const filter of ERROR_FILTERS) device.pushErrorScope(filter);
    const outcome = Promise.allSettled([(async () => work())()]);
    const scopes = ERROR_FILTERS.map(() => device.popErrorScope().catch(() => null));
    const error = (await Promise.all(scopes)).find(Boolean);
    const [result] = await outcome;
    this.#closed.signal.throwIfAborted();
    if (!error && result.status === "fulfilled") return result.value;
    // News of a loss can trail the failure that it caused.
    const lost = await Promise.race([device.lost, new Promise((done) => setTimeout(done, 50))]);
    need(!lost, "lost", `The GPU device was lost (${lost?.message}). Load the model on a new one.`);
    const cause = error ?? /** @type {PromiseRejectedResult} */ (result).reason;
    throw new WgtorchError("gpu", `${doing} failed: ${cause.message}`);
  }

  /** The smallest idle one that is large enough, or a new one. @param {number} size */
  #stage(size) {
    if (this.verifying) return this.#newStage(size);
    const { sizing } = this.plan;
    const idle = this.#idle.sort((a, b) => a.size - b.size);
    const index = idle.findIndex((stage) => (sizing ? stage.size >= size : stage.size === size));
    if (index >= 0) return idle.splice(index, 1)[0];
    // Only runs that overlap get here with a varying size. There may be hundreds, and all small.
    return this.#newStage(sizing ? 2 ** Math.ceil(Math.log2(size)) : size);
  }

  /** @param {number} size */
  #newStage(size) {
    return this.#own(size, GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST);
  }

  /** @param {number} size @param {number} usage */
  #own(size, usage, mappedAtCreation = false) {
    const buffer = this.device.createBuffer({ size, usage, mappedAtCreation });
    this.#owned.add(buffer);
    return buffer;
  }

  /** @param {GPUBuffer} buffer */
  #free(buffer) {
    buffer.destroy();
    this.#owned.delete(buffer);
  }

  destroy() {
    this.#closed.abort(new WgtorchError("usage", "The model has been destroyed."));
    for (const buffer of this.#owned) this.#free(buffer);
    [this.#steps, this.quickSteps, this.#ready] = [[], undefined, undefined];
    this.#pipelines.clear();
    if (this.#ownsDevice) this.device.destroy();
  }
}

/**
 * As `Promise.all(items.map(work))`, with at most so many under way.
 * @template T, R @param {T[]} items @param {number} lanes
 * @param {(item: T, index: number) => Promise<R>} work
 */
async function inLanes(items, lanes, work) {
  /** @type {R[]} */
  const results = [];
  const entries = items.entries();
  const lane = async () => {
    for (const [index, item] of entries) results[index] = await work(item, index);
  };
  await Promise.all(Array.from({ length: lanes }, lane));
  return results;
}

/** @param {Uint8Array} bytes */
const parse = (bytes) => JSON.parse(new TextDecoder().decode(bytes));

/** @param {Format.Plan} plan */
const tiersOf = ({ sizing, dispatches = [] }) => sizing?.tiers ?? [{ dispatches }];

/** @param {Api.Port} port */
const arrayOf = (port) => (port.dtype.startsWith("float") ? Float32Array : Int32Array);

/** @param {Api.Port} port */
const title = ({ name, dtype, shape }) => `"${name}" (${dtype} [${shape.join(", ")}])`;

/** @param {any} value @returns {value is Api.GpuTensor} */
const isOnGpu = (value) => value instanceof GPUBuffer || value?.buffer instanceof GPUBuffer;

/** The inputs in the model's order. @param {any} inputs @param {Api.Port[]} ports */
function arrange(inputs, ports) {
  const expected = `The model takes [${ports.map(title).join(", ")}]`;
  if (Array.isArray(inputs)) {
    need(inputs.length === ports.length, "usage", `${expected}, but got ${inputs.length} inputs.`);
    return Array.from(inputs);
  }
  const named = inputs && typeof inputs === "object" && !ArrayBuffer.isView(inputs);
  need(named && !isOnGpu(inputs), "usage", `${expected}, in an array or by name: run([x]).`);
  const names = Object.keys(inputs);
  const same = names.length === ports.length && ports.every(({ name }) => names.includes(name));
  need(same, "usage", `${expected}, but got the names ${JSON.stringify(names)}.`);
  return ports.map(({ name }) => inputs[name]);
}

/**
 * An earlier result brings its own shape. A fixed input takes any that has as many elements.
 * @param {any} input @param {Api.Port} port
 */
function unpack(input, port) {
  if (input?.data && !isOnGpu(input)) return { data: input.data, shape: input.shape ?? null };
  return { data: input, shape: port.varying && input?.shape };
}

/** An input as its buffer holds it. @param {any} input @param {Format.FittedPort} port */
function convert(input, port) {
  const Wanted = arrayOf(port);
  const kind = input?.constructor?.name ?? String(input);
  const problem = `Input ${title(port)} needs`;
  const listed = Array.isArray(input) || ArrayBuffer.isView(input);
  need(listed, "usage", `${problem} a typed array or a GPUBuffer, but got ${kind}.`);
  const values = /** @type {ArrayLike<unknown>} */ (input);
  const { length } = values;
  const hint = port.varying && !port.stated ? ": pass {data, shape} for another size" : "";
  const count = `${problem} ${port.length} elements, but got ${length}${hint}.`;
  need(length === port.length, "usage", count);
  const float = Wanted === Float32Array;
  if (float && input instanceof Float32Array) return input;
  // Raw pixels would run, and give nonsense.
  const integers = ArrayBuffer.isView(input) && !kind.startsWith("Float");
  need(!(float && integers), "usage", `${problem} floats, but got ${kind}.`);
  const [low, high] = RANGES[port.dtype] ?? [-(2 ** 31), 2 ** 31 - 1];
  const result = new Wanted(length);
  for (let index = 0; index < length; index++) {
    const item = values[index];
    const number = Number(item);
    const numeric = ["number", "bigint", "boolean"].includes(typeof item);
    if (!numeric || !(float || (Number.isInteger(number) && low <= number && number <= high))) {
      const wanted = float ? "numbers" : `integers from ${low} to ${high}`;
      throw new WgtorchError("usage", `${problem} ${wanted}, but element ${index} is ${item}.`);
    }
    result[index] = number;
    if (Number.isFinite(number) && !Number.isFinite(result[index])) {
      throw new WgtorchError(
        "usage",
        `${problem} float32's range, but element ${index} is ${item}.`,
      );
    }
  }
  return result;
}

/**
 * @param {Api.GpuTensor} tensor @param {Format.FittedPort} port
 * @param {"COPY_SRC" | "COPY_DST"} usage
 */
function locate(tensor, port, usage) {
  const problem = `The buffer for ${title(port)}`;
  need(isOnGpu(tensor), "usage", `${problem} is not a GPUBuffer.`);
  const whole = tensor instanceof GPUBuffer;
  const { buffer, offset = 0 } = whole ? { buffer: tensor } : tensor;
  need(buffer.usage & GPUBufferUsage[usage], "usage", `${problem} needs ${usage} usage.`);
  const size = port.length * 4;
  const room = buffer.size - offset;
  need(room >= size, "usage", `${problem} needs ${size} bytes, but has ${room}.`);
  // More than padding to spare usually means a tensor of another shape. Where sizes vary, any may.
  const snug = room <= size + (port.varying ? 0 : 255);
  const hint = `pass ${port.varying ? "{data, shape}" : `{buffer, offset} to use ${size} of them`}`;
  need(!whole || port.stated || snug, "usage", `${problem} has ${room} bytes: ${hint}.`);
  return { buffer, offset };
}
