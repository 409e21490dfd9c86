// From a bundle to a model that is ready to run.

/** @import * as Api from "../wgtorch.js" */
/** @import { Bundle, Download } from "./download.js" */
/** @import { File, Port } from "./format.js" */

/**
 * What a generator or a pipeline needs besides the weights. It arrives with them, and is counted.
 * @typedef {object} Extras
 * @property {unknown} [records] Parts of the manifest. Every file that they name is downloaded.
 * @property {Promise<unknown>} [code] Modules that are on their way.
 */

import { Gpu, needWebGpu, requestDevice } from "./device.js";
import { inLanes, openBundle } from "./download.js";
import { Engine } from "./engine.js";
import { need } from "./errors.js";
import { choosePlan } from "./plans.js";
import { tiersOf } from "./shapes.js";

/** More would download no faster, and each is held in memory until it is on the GPU. */
const FILES_AT_ONCE = 6;
/** @type {WeakMap<Api.Model, Engine>} */
const engines = new WeakMap();

/** For the package's other modules. @param {Api.Model} model */
export function engineOf(model) {
  const engine = engines.get(model);
  need(engine, "Expected a model that this copy of wgtorch has loaded.");
  return engine;
}

/** @type {typeof Api.load} */
export const load = async (source, options = {}) =>
  (await loadWith(await bundleFor(source, options), options)).model;

/**
 * Where there is no WebGPU, that is said before anything is downloaded.
 * @param {Api.Source | undefined} source @param {Api.LoadOptions} options
 */
export function bundleFor(source, options) {
  if (!options.device) needWebGpu();
  return openBundle(source, options);
}

/** @param {Bundle} bundle @param {Api.LoadOptions} options @param {Extras} [extras] */
export async function loadWith(bundle, options, extras = {}) {
  const { signal } = options;
  extras.code?.catch(() => {}); // It is heard once the plan is here.
  const gpu = new Gpu(options.device ?? (await requestDevice()), !options.device);
  const abort = () => gpu.closed.abort(signal?.reason);
  signal?.addEventListener("abort", abort);
  try {
    signal?.throwIfAborted();
    return await prepare(gpu, bundle, options, extras);
  } catch (error) {
    gpu.destroy();
    throw error;
  } finally {
    signal?.removeEventListener("abort", abort);
  }
}

/** @param {Gpu} gpu @param {Bundle} bundle @param {Api.LoadOptions} options @param {Extras} extras */
async function prepare(gpu, bundle, options, { records, code }) {
  const { precision, quickStart = true, onProgress } = options;
  const { signal } = gpu.closed;
  const { editions } = bundle.manifest;
  const edition = editions.find((each) => each.precision === (precision ?? each.precision));
  const precisions = editions.map((each) => each.precision);
  need(edition, `The bundle has ${precisions.join(" and ")}, not ${precision}.`);
  /** @type {Download} */
  const download = (file) => bundle.download(file, { signal });
  const { variant, plan } = await choosePlan(gpu, edition.variants, download, options);
  const engine = new Engine(gpu, variant, plan, download);

  const others = filesIn(records);
  const total = bytesOf([...plan.weights.map(({ file }) => file), ...others]);
  const quick = quickStart ? plan.quick : undefined;
  const progress = { loaded: 0, total, compiled: 0, shaders: (quick ?? plan).shaders.length };
  /** @param {"loaded" | "compiled"} key @param {number} amount */
  const advance = (key, amount) => {
    progress[key] += amount;
    if (!signal.aborted) onProgress?.({ ...progress });
  };
  /** @type {Download} */
  const counted = (file) => bundle.download(file, { signal, onBytes: (n) => advance("loaded", n) });
  advance("loaded", 0);

  await gpu.guard("Allocating the model's buffers", () => engine.allocate());
  const [contents] = await Promise.all([
    Promise.all(others.map(counted)),
    inLanes(plan.weights, FILES_AT_ONCE, async (transfer, index) => {
      const bytes = await counted(transfer.file);
      await gpu.guard("Uploading the weights", () => engine.fill(transfer, bytes));
      // The browser keeps a copy of each write until the GPU has taken it.
      if (index + FILES_AT_ONCE < plan.weights.length) await engine.submit(() => {}, []);
    }),
    engine.compile(quick, () => advance("compiled", 1)),
    code,
  ]);
  // A lost device accepts all of the above in silence. Only a read shows that it is alive.
  await engine.submit(() => {}, []);

  /** @type {Api.Model} */
  const model = {
    name: bundle.name,
    device: gpu.device,
    inputs: describe(plan.inputs),
    outputs: describe(plan.outputs),
    precision: edition.precision,
    precisions,
    features: variant.features,
    cores: variant.cores ?? 16,
    software: variant.software,
    optimised: engine.optimised,
    dispatchCount: tiersOf(plan)[0].dispatches.length,
    shaderCount: plan.shaders.length,
    bytes: {
      weights: bytesOf(plan.weights.map(({ file }) => file)),
      gpu: bytesOf(plan.buffers),
      references: variant.checks ? variant.referenceBytes : null,
    },
    labels: bundle.manifest.labels,
    run: /** @type {Api.Model["run"]} */ (engine.run.bind(engine)),
    reset: () => engine.reset(),
    destroy: () => gpu.destroy(),
  };
  engines.set(model, engine);
  /** The contents of a file that the extras' records name. @param {File} file */
  const read = (file) => contents[others.findIndex(({ path }) => path === file.path)];
  return { model, read };
}

/** @param {any} record @returns {File[]} */
function filesIn(record) {
  if (!record || typeof record !== "object") return [];
  return record.sha256 && record.path ? [record] : Object.values(record).flatMap(filesIn);
}

/** @param {{size: number}[]} items */
const bytesOf = (items) => items.reduce((sum, { size }) => sum + size, 0);

/** @param {Port[]} ports */
const describe = (ports) => ports.map(({ buffer, ...port }) => structuredClone(port));
