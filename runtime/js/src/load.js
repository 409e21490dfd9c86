// From a bundle to a model that is ready to run.

/** @import * as Api from "../wgtorch.js" */
/** @import { Bundle, Download } from "./download.js" */
/** @import { Edition, File, Port, Transfer } from "./format.js" */

/**
 * What a generator or a pipeline needs besides the weights. It arrives with them, and is counted.
 * @typedef {object} Extras
 * @property {unknown} [records] Parts of the manifest. Every file that they name is downloaded.
 * @property {Edition["programs"]} [beside] Programs to load that are no part of the model.
 * @property {Promise<unknown>} [code] Modules that are on their way.
 * @property {(engine: Engine) => void} [adjust] Changes the plan before its buffers are made.
 */

/** @typedef {{model: Api.Model, read: (file: File) => Uint8Array, beside?: Api.Model["programs"]}} Loaded */

import { Gpu, needWebGpu, requestDevice } from "./device.js";
import { inLanes, openBundle } from "./download.js";
import { Engine } from "./engine.js";
import { imported, need, WgtorchError } from "./errors.js";
import { Networks } from "./networks.js";
import { choosePlans } from "./plans.js";
import { tiersOf } from "./shapes.js";

/** More would download no faster. Each lane holds a few copies of its file for a moment. */
const MOST_LANES = 6;
const BYTES_IN_LANES = 8 * 2 ** 20;
/** @type {WeakMap<Api.Model, Engine>} */
export const engines = new WeakMap();

/** For the package's other modules. Of several programs, the first's. @param {Api.Model} model */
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
  if (!options.device && !options.backend) needWebGpu();
  return openBundle(source, options);
}

/** @typedef {typeof loadOnGpu} Loader */

/** @type {Record<string, Loader>} */
const BACKENDS = {
  webgpu: loadOnGpu,
  async webnn(bundle, options, extras) {
    const made = bundle.manifest.editions[0].webnn;
    need(made, "The bundle was made without --webnn.", "unsupported");
    const { loadOnWebnn } = await imported(import("./webnn/backend.js"));
    return loadOnWebnn(bundle, options, extras);
  },
};

/** @param {Bundle} bundle @param {Api.LoadOptions} options @param {Extras} [extras] */
export async function loadWith(bundle, options, extras = {}) {
  extras.code?.catch(() => {}); // It is heard once the plan is here.
  const names = [options.backend ?? "webgpu"].flat();
  const known = names.length && names.every((name) => Object.hasOwn(BACKENDS, name));
  need(known, 'options.backend must be "webgpu", "webnn" or a list of them.');
  /** @type {Record<string, string>} */
  const refusals = {};
  for (const name of names) {
    try {
      const loaded = await BACKENDS[name](bundle, options, extras);
      Object.assign(loaded.model.refusals, refusals);
      return loaded;
    } catch (/** @type {any} */ error) {
      if (error?.code !== "unsupported" || names.length < 2) throw error;
      refusals[name] = error.message;
    }
  }
  throw new WgtorchError("unsupported", Object.values(refusals).join(" "));
}

/** @param {Bundle} bundle @param {Api.LoadOptions} options */
export function editionOf({ manifest: { editions } }, { precision }) {
  const edition = editions.find((each) => each.precision === (precision ?? each.precision));
  const precisions = editions.map((each) => each.precision);
  need(edition, `The bundle has ${precisions.join(" and ")}, not ${precision}.`);
  return { edition, precisions };
}

/** @param {Bundle} bundle @param {Api.LoadOptions} options @param {Extras} extras */
async function loadOnGpu(bundle, options, extras) {
  const { signal } = options;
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
async function prepare(gpu, bundle, options, { records, code, adjust, beside = [] }) {
  const { quickStart = true, onProgress } = options;
  const { signal } = gpu.closed;
  const { edition, precisions } = editionOf(bundle, options);
  /** References are not worth keeping. @type {Download} */
  const unkept = (file) => bundle.download(file, { signal, keep: false });
  /** @type {Download} */
  const download = (file) => bundle.download(file, { signal });
  /** @type {Map<string, Engine>} */
  const programs = new Map();
  const own = edition.programs ?? [{ name: "", variants: edition.variants }];
  const listed = [...own, ...beside];
  const { chosen, fallback } = await choosePlans(gpu, listed, download, options);
  for (const [index, { variant, plan }] of chosen.entries()) {
    programs.set(listed[index].name, new Engine(gpu, variant, plan, unkept));
  }
  const all = [...programs.values()];
  for (const engine of all) adjust?.(engine);

  const others = filesIn(records);
  const plans = bytesOf(all.map(({ variant }) => variant.plan));
  const total = plans + bytesOf([...weightsOf(all).map(({ file }) => file), ...others]);
  /** @param {Engine} engine */
  const quickOf = ({ plan }) => (quickStart ? plan.quick : undefined);
  const shaders = all.flatMap((engine) => (quickOf(engine) ?? engine.plan).shaders).length;
  const progress = { loaded: 0, total, compiled: 0, shaders };
  /** @param {"loaded" | "compiled"} key @param {number} amount */
  const advance = (key, amount) => {
    progress[key] += amount;
    if (!signal.aborted) onProgress?.({ ...progress });
  };
  /** @param {File} file @param {Uint8Array<ArrayBuffer>} [into] */
  const counted = (file, into) =>
    bundle.download(file, { signal, into, onBytes: (count) => advance("loaded", count) });
  advance("loaded", 0);

  await gpu.guard("Allocating the model's buffers", () => all.map((each) => each.allocate()));
  const [contents] = await Promise.all([
    Promise.all(others.map((file) => counted(file))),
    upload(all, counted),
    // Code has no size to count. The plans stand for it, so that the end waits for it too.
    Promise.resolve(code).then(() => advance("loaded", plans)),
    ...all.map((engine) => engine.compile(quickOf(engine), () => advance("compiled", 1))),
  ]);
  // A lost device accepts all of the above in silence. Only a read shows that it is alive.
  await all[0].transfers.submit(() => {});
  await bundle.markLoaded();
  signal.throwIfAborted();

  const { name, manifest } = bundle;
  const facts = {
    name,
    labels: manifest.labels,
    precision: edition.precision,
    precisions,
    fallback,
  };
  const each = [...programs].map(([name, engine]) => [name, modelOf({ ...facts, name }, [engine])]);
  const further = Object.fromEntries(each.splice(own.length));
  for (const { name } of beside) programs.delete(name);
  const networks = edition.programs && new Networks(programs, manifest.connections);
  const model = modelOf(
    facts,
    [...programs.values()],
    networks,
    networks && Object.fromEntries(each),
  );
  /** The contents of a file that the extras' records name. @param {File} file */
  const read = (file) => contents[others.findIndex(({ path }) => path === file.path)];
  return /** @type {Loaded} */ ({ model, read, beside: further });
}

/** Each file, with the programs that need it. @param {Engine[]} all */
function weightsOf(all) {
  /** @type {Map<string, {file: File, uses: [Engine, Transfer][]}>} */
  const files = new Map();
  for (const engine of all) {
    for (const transfer of engine.plan.weights) {
      const { file } = transfer;
      const uses = files.get(file.path)?.uses ?? [];
      files.set(file.path, { file, uses: [...uses, [engine, transfer]] });
    }
  }
  return [...files.values()];
}

/**
 * Stream the weights to the GPU, through a few pieces of memory that are used again and again.
 * @param {Engine[]} all
 * @param {(file: File, into: Uint8Array<ArrayBuffer>) => Promise<Uint8Array>} download
 */
function upload(all, download) {
  const [{ gpu, transfers }] = all;
  const weights = weightsOf(all);
  const largest = weights.reduce((most, { file }) => Math.max(most, file.size), 1);
  const lanes = Math.min(MOST_LANES, Math.max(2, Math.floor(BYTES_IN_LANES / largest)));
  /** @type {Uint8Array<ArrayBuffer>[]} */
  const spare = [];
  return inLanes(weights, lanes, async ({ file, uses }, index) => {
    const room = spare.pop() ?? new Uint8Array(largest);
    const bytes = await download(file, room);
    await gpu.guard("Uploading the weights", () => {
      for (const [engine, transfer] of uses) engine.fill(transfer, bytes);
    });
    spare.push(room);
    // The browser keeps a copy of each write until the GPU has taken it.
    if (index + lanes < weights.length) await transfers.submit(() => {});
  });
}

/**
 * @param {Pick<Api.Model, "name" | "labels" | "precision" | "precisions" | "fallback">} facts
 * @param {Engine[]} all @param {Networks} [networks] @param {Api.Model["programs"]} programs
 */
function modelOf(facts, all, networks, programs = {}) {
  const [first] = all;
  const { inputs, outputs } = networks ?? first.plan;
  const runner = networks ?? first;
  const optimised = Promise.all(all.map((engine) => engine.optimised)).then(() => {});
  optimised.catch(() => {}); // Every run reports it.
  const references = all.reduce((sum, { variant }) => sum + variant.referenceBytes, 0);
  /** @type {Api.Model} */
  const model = {
    ...facts,
    backend: "webgpu",
    refusals: {},
    device: first.gpu.device,
    inputs: describe(inputs),
    outputs: describe(outputs),
    features: [...new Set(all.flatMap(({ variant }) => variant.features))],
    cores: Math.max(...all.map(({ variant }) => variant.cores ?? 16)),
    software: first.variant.software,
    optimised,
    dispatchCount: all.flatMap(({ plan }) => tiersOf(plan)[0].dispatches).length,
    shaderCount: all.flatMap(({ plan }) => plan.shaders).length,
    bytes: {
      weights: bytesOf(weightsOf(all).map(({ file }) => file)),
      gpu: bytesOf(all.flatMap(({ plan }) => plan.buffers)),
      references: first.variant.checks ? references : null,
    },
    programs,
    run: /** @type {Api.Model["run"]} */ (runner.run.bind(runner)),
    reset() {
      for (const engine of all) engine.reset();
    },
    destroy: () => first.gpu.destroy(),
  };
  engines.set(model, first);
  return model;
}

/** @param {any} record @returns {File[]} */
export function filesIn(record) {
  if (!record || typeof record !== "object") return [];
  return record.sha256 && record.path ? [record] : Object.values(record).flatMap(filesIn);
}

/** @param {{size: number}[]} items */
export const bytesOf = (items) => items.reduce((sum, { size }) => sum + size, 0);

/** @param {Port[]} ports */
export const describe = (ports) => ports.map(({ buffer, ...port }) => structuredClone(port));
