// From a bundle to a model on WebNN.

/** @import { Model } from "../../wgtorch.js" */
/** @import { File } from "../format.js" */
/** @import { Arrays, Graph } from "./format.js" */

import { inLanes, parse } from "../download.js";
import { need, WgtorchError } from "../errors.js";
import { bytesOf, describe, editionOf, engines, filesIn } from "../load.js";
import { Engine } from "./engine.js";
import { checkLimits } from "./replay.js";

const LANES = 4;

/** @param {Arrays} arrays @param {(file: File) => Promise<Uint8Array>} download */
async function fetchArrays({ sizes, transfers }, download) {
  const arrays = sizes.map((size) => new Uint8Array(size));
  await inLanes(transfers, LANES, async ({ file, copies }) => {
    const bytes = await download(file);
    for (const [from, number, offset, size] of copies) {
      // A file pads each array to whole words.
      const end = from + Math.min(size, sizes[number] - offset);
      arrays[number].set(bytes.subarray(from, end), offset);
    }
  });
  return arrays;
}

/** @type {import("../load.js").Loader} */
export const loadOnWebnn = async (bundle, options, { records, code }) => {
  const { signal, onProgress, powerPreference, accelerated, deviceType } = options;
  const { edition, precisions } = editionOf(bundle, options);
  const { float16 = deviceType === "npu" || powerPreference === "low-power" } = options;
  const wide = /** @type {NonNullable<typeof edition.webnn>} */ (edition.webnn);
  const record = (float16 && wide.float16) || wide;
  const { ml } = /** @type {any} */ (globalThis.navigator ?? {});
  need(ml, "WebNN is not available: this browser does not offer it.", "unsupported");
  /** @type {Graph} */
  const graph = parse(await bundle.download(record.graph, { signal }));
  const context = await ml
    .createContext({ powerPreference, accelerated, deviceType })
    .catch((/** @type {Error} */ error) => {
      const code = error instanceof TypeError ? "usage" : "unsupported";
      throw new WgtorchError(code, `WebNN is not available: ${error.message}`);
    });
  /** @param {File} file @returns {Promise<Uint8Array<ArrayBuffer>>} */
  const unkept = (file) => bundle.download(file, { signal: engine.closed.signal, keep: false });
  const { checks } = record;
  const script = checks && (async () => parse(await unkept(checks)));
  const engine = new Engine(context, graph, (arrays) => fetchArrays(arrays, unkept), script);

  const others = filesIn(records);
  const progress = {
    loaded: 0,
    total: record.weightBytes + bytesOf(others),
    compiled: 0,
    shaders: 1,
  };
  /** @param {number} count */
  const onBytes = (count) => {
    progress.loaded += count;
    if (!engine.closed.signal.aborted) onProgress?.({ ...progress });
  };
  /** @param {File} file */
  const counted = (file) => bundle.download(file, { signal: engine.closed.signal, onBytes });
  const abort = () => engine.destroy(signal?.reason);
  signal?.addEventListener("abort", abort);
  /** @type {Uint8Array<ArrayBuffer>[]} */
  let contents;
  try {
    signal?.throwIfAborted();
    checkLimits(graph, engine.wanted, context.opSupportLimits());
    onBytes(0);
    const starting = fetchArrays(graph.arrays, counted).then((arrays) => engine.start(arrays));
    [contents] = await Promise.all([Promise.all(others.map(counted)), starting, code]);
    progress.compiled = 1;
    onBytes(0);
    await bundle.markLoaded();
    engine.closed.signal.throwIfAborted();
  } catch (error) {
    engine.destroy();
    throw error;
  } finally {
    signal?.removeEventListener("abort", abort);
  }

  /** @type {Model} */
  const model = {
    name: bundle.name,
    labels: bundle.manifest.labels,
    precision: edition.precision,
    precisions,
    backend: "webnn",
    refusals: {},
    device: /** @type {any} */ (undefined),
    inputs: describe(graph.inputs),
    outputs: describe(graph.outputs),
    features: record === wide ? [] : ["float16"],
    fallback: null,
    cores: 0,
    software: context.accelerated === false,
    optimised: Promise.resolve(),
    dispatchCount: 1,
    shaderCount: 0,
    bytes: { weights: record.weightBytes, gpu: 0, references: checks && record.referenceBytes },
    programs: {},
    run: /** @type {Model["run"]} */ (engine.run.bind(engine)),
    reset: () => engine.reset(),
    destroy: () => engine.destroy(),
  };
  // Not enumerable, so that a worker does not try to send it.
  Object.defineProperty(model, "context", { value: context });
  engines.set(model, /** @type {any} */ (engine));
  return { model, read: (file) => contents[others.findIndex(({ path }) => path === file.path)] };
};
