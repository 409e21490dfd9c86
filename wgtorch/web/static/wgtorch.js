// The wgtorch player: replays a compiled plan on WebGPU. wgtorch.d.ts documents the interface.

/** @import * as Api from "./wgtorch.js" */
/** @import * as Format from "./format.js" */

const VERSION = 1;
/** @type {GPUFeatureName[]} */
const FEATURES = ["shader-f16", "subgroups"];
/** @type {GPUErrorFilter[]} */
const ERROR_FILTERS = ["validation", "out-of-memory", "internal"];
/** @type {Record<string, number[]>} */
const RANGES = { bool: [0, 1], uint8: [0, 255], int8: [-128, 127] };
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
  return adapter.requestDevice({ requiredFeatures }).catch((error) => {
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
    dispatchCount: plan.dispatches.length,
    labels: manifest.labels,
    run: /** @type {Api.Model["run"]} */ (engine.run.bind(engine)),
    destroy: () => engine.destroy(),
    // For verify.js and the demo page, which are versioned with this file. Not public.
    [Symbol.for("wgtorch.engine")]: engine,
  };
};

/** @implements {Format.Engine} */
class Engine {
  manifest = /** @type {Format.Manifest} */ ({});
  edition = /** @type {Format.Edition} */ ({});
  variant = /** @type {Format.Variant} */ ({});
  plan = /** @type {Format.Plan} */ ({});
  /** @type {GPUBuffer[]} */
  buffers = [];
  verifying = false;
  /** @type {{pipeline: GPUComputePipeline, group: GPUBindGroup, groups: Format.Triple}[]} */
  #steps = [];
  /** @type {Set<GPUBuffer>} */
  #owned = new Set();
  /** Read-back buffers that no run is using. @type {GPUBuffer[]} */
  #idle = [];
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
  async prepare({ precision, software, onProgress, signal }) {
    const { device } = this;
    const abort = () => this.#closed.abort(signal?.reason);
    signal?.throwIfAborted();
    signal?.addEventListener("abort", abort, { signal: this.#closed.signal });

    this.manifest = await this.#readManifest();
    const { editions } = this.manifest;
    const edition = editions.find((each) => each.precision === (precision ?? each.precision));
    const bundled = editions.map((each) => each.precision).join(" and ");
    need(edition, "usage", `The bundle has ${bundled}, not ${precision}.`);
    software ??= device.adapterInfo?.isFallbackAdapter ?? false;
    // Variants are listed fastest first, and the last of each kind needs no feature.
    const variant = edition.variants.find(
      (each) => each.software === !!software && each.features.every((f) => device.features.has(f)),
    );
    need(variant, "format", "The bundle has no kernels for this device.");
    const plan = /** @type {Format.Plan} */ (parse(await this.download(variant.plan)));
    Object.assign(this, { edition, variant, plan });

    const total = plan.weights.reduce((sum, { file }) => sum + file.size, 0);
    const progress = { loaded: 0, total, compiled: 0, shaders: plan.shaders.length };
    /** @param {"loaded" | "compiled"} key @param {number} amount */
    const advance = (key, amount) => {
      progress[key] += amount;
      if (!this.#closed.signal.aborted) onProgress?.({ ...progress });
    };
    advance("loaded", 0);

    const { STORAGE, COPY_SRC, COPY_DST } = GPUBufferUsage;
    await this.guard("Allocating the model's buffers", () => {
      this.buffers = plan.buffers.map(({ size }) => this.#own(size, STORAGE | COPY_SRC | COPY_DST));
    });
    const uploads = plan.weights.map(async ({ file, copies }) => {
      const bytes = await this.download(file, (count) => advance("loaded", count));
      await this.guard("Uploading the weights", () => {
        for (const [from, buffer, offset, size] of copies) {
          device.queue.writeBuffer(this.buffers[buffer], offset, bytes, from, size);
        }
      });
    });
    const compilations = plan.shaders.map(async (code) => {
      /** @type {GPUShaderModule} */
      let module;
      const pipeline = await this.guard("Compiling a shader", () => {
        module = device.createShaderModule({ code });
        const compute = { module, entryPoint: "main" };
        return device.createComputePipelineAsync({ layout: "auto", compute });
      }).catch(async (error) => {
        // Firefox gives the compiler's reason only on request.
        const [reason] = error?.code === "gpu" ? (await module.getCompilationInfo()).messages : [];
        if (reason && !error.message.includes(reason.message))
          error.message += `: ${reason.message}`;
        throw error;
      });
      advance("compiled", 1);
      return pipeline;
    });
    const [pipelines] = await Promise.all([Promise.all(compilations), Promise.all(uploads)]);
    await this.guard("Binding the model's buffers", () => {
      this.#steps = plan.dispatches.map(({ shader, bindings, groups }) => {
        const pipeline = pipelines[shader];
        const entries = bindings.map(([buffer, offset, size], binding) => ({
          binding,
          resource: { buffer: this.buffers[buffer], offset, size },
        }));
        const group = device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
        return { pipeline, group, groups };
      });
    });
    // A lost device accepts all of the above in silence. Only a read shows that it is alive.
    await this.submit(() => {}, []);
    signal?.removeEventListener("abort", abort);
  }

  /** @returns {Promise<Format.Manifest>} */
  async #readManifest() {
    const url = new URL("bundle.json", this.#base);
    const bytes = await this.#fetch(url, "no-cache");
    let manifest;
    try {
      manifest = parse(bytes);
    } catch {
      // Reported below: many hosts answer a wrong path with a page of HTML.
    }
    need(manifest?.format === "wgtorch-bundle", "format", `${url} is not a whole wgtorch bundle.`);
    const versions = `${url} has version ${manifest.version}, and this player reads ${VERSION}`;
    need(manifest.version === VERSION, "format", `${versions}: use the bundle's own wgtorch.js.`);
    return manifest;
  }

  /** @type {Format.Engine["download"]} */
  async download({ path, size, sha256 }, onBytes) {
    const url = new URL(path, this.#base);
    const bytes = await this.#fetch(url, "default", onBytes);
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
    need(!this.verifying, "usage", "The model cannot run while it is being verified.");
    const sources = arrange(inputs, plan.inputs).map((input, index) => {
      const port = plan.inputs[index];
      return isOnGpu(input) ? locate(input, port, "COPY_SRC") : convert(input, port);
    });
    const given = Array.isArray(outputs) && outputs.length === plan.outputs.length;
    const choices = `"cpu", "gpu" or an array of ${plan.outputs.length} GPU buffers`;
    const known = given || outputs === "cpu" || outputs === "gpu";
    need(known, "usage", `options.outputs must be ${choices}.`);
    let targets = given ? plan.outputs.map((port, i) => locate(outputs[i], port, "COPY_DST")) : [];

    /** @param {GPUCommandEncoder} encoder */
    const record = (encoder) => {
      for (const [index, source] of sources.entries()) {
        const { buffer, length } = plan.inputs[index];
        if (ArrayBuffer.isView(source)) device.queue.writeBuffer(buffers[buffer], 0, source);
        else
          encoder.copyBufferToBuffer(source.buffer, source.offset, buffers[buffer], 0, length * 4);
      }
      this.dispatch(encoder, 0, this.#steps.length);
      if (outputs === "gpu") {
        const usage = STORAGE | COPY_SRC | COPY_DST;
        const create = (/** @type {number} */ size) => device.createBuffer({ size, usage });
        targets = plan.outputs.map(({ length }) => ({ buffer: create(length * 4), offset: 0 }));
      }
      for (const [index, target] of targets.entries()) {
        const { buffer, length } = plan.outputs[index];
        encoder.copyBufferToBuffer(buffers[buffer], 0, target.buffer, target.offset, length * 4);
      }
    };
    const wanted = outputs === "cpu" ? plan.outputs : [];
    /** @type {Format.Triple[]} */
    const reads = wanted.map(({ buffer, length }) => [buffer, 0, length * 4]);
    const results = await this.submit(record, reads).catch((error) => {
      if (outputs === "gpu") for (const { buffer } of targets) buffer.destroy();
      throw error;
    });
    if (outputs === "cpu") return results.map((bytes, i) => new (arrayOf(wanted[i]))(bytes));
    return outputs === "gpu" ? targets.map(({ buffer }) => buffer) : [...outputs];
  }

  /** @type {Format.Engine["dispatch"]} */
  dispatch(encoder, start, end) {
    const pass = encoder.beginComputePass();
    for (const { pipeline, group, groups } of this.#steps.slice(start, end)) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(...groups);
    }
    pass.end();
  }

  /** @type {Format.Engine["submit"]} */
  async submit(record, reads) {
    const { device, plan, buffers } = this;
    const status = plan.buffers.findIndex(({ role }) => role === "status");
    // The status word goes last. With nothing at all to read, an empty word is the fence: mapping
    // waits only for work that uses the buffer, so the submission must touch it.
    const fence = status >= 0 || reads.length === 0;
    const ranges = fence ? [...reads, [status, 0, 4]] : reads;
    /** @type {GPUBuffer[]} */
    const stages = [];
    const nudging = NEEDS_NUDGING ? setInterval(() => device.queue.submit([]), 1) : undefined;
    try {
      await this.guard("Running the model", () => {
        const encoder = device.createCommandEncoder();
        if (status >= 0) encoder.clearBuffer(buffers[status]);
        record(encoder);
        for (const [buffer, offset, size] of ranges) {
          const stage = this.#stage(size);
          stages.push(stage);
          if (buffer >= 0) encoder.copyBufferToBuffer(buffers[buffer], offset, stage, 0, size);
          else encoder.clearBuffer(stage);
        }
        device.queue.submit([encoder.finish()]);
        return Promise.all(stages.map((stage) => stage.mapAsync(GPUMapMode.READ)));
      });
    } catch (error) {
      for (const stage of stages) this.#free(stage);
      throw error;
    } finally {
      clearInterval(nudging);
    }
    const results = stages.map((stage) => stage.getMappedRange().slice(0));
    for (const stage of stages) {
      stage.unmap();
      if (this.verifying) this.#free(stage);
      else this.#idle.push(stage);
    }
    const [fault] = fence ? new Uint32Array(results.splice(-1)[0]) : [0];
    need(status < 0 || fault === 0, "usage", `The run failed: ${plan.faults[fault - 1]}.`);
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

  /** @param {number} size */
  #stage(size) {
    const index = this.#idle.findIndex((buffer) => buffer.size === size);
    if (index >= 0) return this.#idle.splice(index, 1)[0];
    return this.#own(size, GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST);
  }

  /** @param {number} size @param {number} usage */
  #own(size, usage) {
    const buffer = this.device.createBuffer({ size, usage });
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
    this.#steps = [];
    if (this.#ownsDevice) this.device.destroy();
  }
}

/** @param {Uint8Array} bytes */
const parse = (bytes) => JSON.parse(new TextDecoder().decode(bytes));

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

/** An input as its buffer holds it. @param {any} input @param {Api.Port} port */
function convert(input, port) {
  const Wanted = arrayOf(port);
  const kind = input?.constructor?.name ?? String(input);
  const problem = `Input ${title(port)} needs`;
  const listed = Array.isArray(input) || ArrayBuffer.isView(input);
  need(listed, "usage", `${problem} a typed array or a GPUBuffer, but got ${kind}.`);
  const values = /** @type {ArrayLike<unknown>} */ (input);
  const { length } = values;
  need(length === port.length, "usage", `${problem} ${port.length} elements, but got ${length}.`);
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

/** @param {Api.GpuTensor} tensor @param {Api.Port} port @param {"COPY_SRC" | "COPY_DST"} usage */
function locate(tensor, port, usage) {
  const problem = `The buffer for ${title(port)}`;
  need(isOnGpu(tensor), "usage", `${problem} is not a GPUBuffer.`);
  const whole = tensor instanceof GPUBuffer;
  const { buffer, offset = 0 } = whole ? { buffer: tensor } : tensor;
  need(buffer.usage & GPUBufferUsage[usage], "usage", `${problem} needs ${usage} usage.`);
  const size = port.length * 4;
  const room = buffer.size - offset;
  need(room >= size, "usage", `${problem} needs ${size} bytes, but has ${room}.`);
  // More than padding to spare usually means a tensor of another shape.
  const hint = `pass {buffer, offset} to use ${size} of them`;
  need(!whole || room < size + 256, "usage", `${problem} has ${room} bytes: ${hint}.`);
  return { buffer, offset };
}
