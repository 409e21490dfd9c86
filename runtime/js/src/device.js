// The GPU device, and what one model keeps on it.

/** @import * as Api from "../wgtorch.js" */

import { need, WgtorchError } from "./errors.js";

const FEATURES = /** @type {GPUFeatureName[]} */ ([
  "shader-f16",
  "subgroups",
  "chromium-experimental-subgroup-matrix",
]);
export const LIMITS = /** @type {const} */ ([
  "maxBufferSize",
  "maxStorageBufferBindingSize",
  "maxComputeWorkgroupStorageSize",
]);
/** @type {GPUErrorFilter[]} */
const ERROR_FILTERS = ["validation", "out-of-memory", "internal"];
/** @type {WeakMap<GPUDevice, GPUAdapter>} */
const adapters = new WeakMap();

export function needWebGpu() {
  const why = globalThis.isSecureContext
    ? "this browser does not offer it"
    : "it needs a page served over HTTPS or from localhost";
  need(globalThis.navigator?.gpu, `WebGPU is not available: ${why}.`, "unsupported");
}

/** @type {typeof Api.requestDevice} */
export const requestDevice = async (options = {}) => {
  needWebGpu();
  const wish = { powerPreference: /** @type {const} */ ("high-performance"), ...options };
  const adapter = await navigator.gpu.requestAdapter(wish);
  need(adapter, "WebGPU is not available: the browser found no usable GPU.", "unsupported");
  const requiredFeatures = FEATURES.filter((feature) => adapter.features.has(feature));
  const requiredLimits = Object.fromEntries(LIMITS.map((name) => [name, adapter.limits[name]]));
  const device = await adapter
    .requestDevice({ requiredFeatures, requiredLimits })
    .catch((error) => {
      throw new WgtorchError("unsupported", `WebGPU gave no device: ${error.message}`);
    });
  adapters.set(device, adapter);
  return device;
};

/** A device's own copy may not list the matrix units. @param {GPUDevice} device */
export const adapterInfoOf = (device) => adapters.get(device)?.info ?? device.adapterInfo;

/** One model's use of a device: its buffers, its shaders and its errors. */
export class Gpu {
  /** Aborted once the model cannot be used, with the reason that its methods then give. */
  closed = new AbortController();
  /** @type {Set<GPUBuffer | GPUTexture>} */
  #owned = new Set();
  /** By source. @type {Map<string, Promise<GPUComputePipeline>>} */
  #pipelines = new Map();
  #ownsDevice;

  /** @param {GPUDevice} device @param {boolean} ownsDevice */
  constructor(device, ownsDevice) {
    need(device?.queue, "options.device must be a GPUDevice.");
    this.device = device;
    this.#ownsDevice = ownsDevice;
  }

  /**
   * Do GPU work, and reject on any error that it causes. Only the part of `work` before its first
   * wait is inside the error scopes, so that errors from a shared device's other users stay theirs.
   * Work that `repeats` makes no shader and no large buffer, so one scope of the three will do.
   * @template T @param {string} doing @param {() => T | Promise<T>} work @returns {Promise<T>}
   */
  async guard(doing, work, repeats = false) {
    const { device } = this;
    this.closed.signal.throwIfAborted();
    const filters = repeats ? ERROR_FILTERS.slice(0, 1) : ERROR_FILTERS;
    for (const filter of filters) device.pushErrorScope(filter);
    const outcome = Promise.allSettled([(async () => work())()]);
    const scopes = filters.map(() => device.popErrorScope().catch(() => null));
    const error = (await Promise.all(scopes)).find(Boolean);
    const [result] = await outcome;
    this.closed.signal.throwIfAborted();
    if (!error && result.status === "fulfilled") return result.value;
    // News of a loss can trail the failure that it caused.
    const lost = await Promise.race([device.lost, new Promise((done) => setTimeout(done, 50))]);
    need(!lost, `The GPU device was lost (${lost?.message}). Load the model on a new one.`, "lost");
    const cause = error ?? /** @type {PromiseRejectedResult} */ (result).reason;
    throw new WgtorchError("gpu", `${doing} failed: ${cause.message}`);
  }

  /** A failure is heard only by those who wait for the pipeline. @param {string} code */
  compile(code) {
    const pipeline = this.#pipelines.get(code) ?? this.#compileAnew(code);
    pipeline.catch(() => {});
    this.#pipelines.set(code, pipeline);
    return pipeline;
  }

  /** @param {string} code */
  #compileAnew(code) {
    /** @type {GPUShaderModule} */
    let module;
    return this.guard("Compiling a shader", () => {
      module = this.device.createShaderModule({ code });
      const compute = { module, entryPoint: "main" };
      return this.device.createComputePipelineAsync({ layout: "auto", compute });
    }).catch(async (error) => {
      if (error?.code !== "gpu" || !module) throw error;
      // Firefox gives the compiler's reason only on request.
      const [reason] = (await module.getCompilationInfo()).messages;
      if (reason && !error.message.includes(reason.message)) error.message += `: ${reason.message}`;
      throw error;
    });
  }

  /** A buffer that goes with the model. @param {number} size @param {number} usage */
  buffer(size, usage, mappedAtCreation = false) {
    return this.own(this.device.createBuffer({ size, usage, mappedAtCreation }));
  }

  /** @template {GPUBuffer | GPUTexture} T @param {T} resource */
  own(resource) {
    this.#owned.add(resource);
    return resource;
  }

  /** @param {GPUBuffer | GPUTexture | undefined} resource */
  free(resource) {
    if (resource && this.#owned.delete(resource)) resource.destroy();
  }

  destroy() {
    this.closed.abort(new WgtorchError("usage", "The model has been destroyed."));
    for (const resource of this.#owned) this.free(resource);
    this.#pipelines.clear();
    if (this.#ownsDevice) this.device.destroy();
  }
}
