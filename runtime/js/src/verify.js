// Checks a model on this GPU, one dispatch at a time. verify.d.ts documents the interface.

/** @import * as Api from "../verify.js" */
/** @import { Model } from "../wgtorch.js" */
/** @import { Engine } from "./engine.js" */
/** @import { Checks, Fit, Observation } from "./format.js" */

import { parse } from "./download.js";
import { need } from "./errors.js";
import { engineOf } from "./load.js";

/** @type {typeof Api.verify} */
export const verify = async (model, { onProgress } = {}) => {
  const engine = /** @type {any} */ (engineOf(model));
  if (model.backend === "webnn") return engine.verify(compare, onProgress);
  const programs = Object.entries(model.programs);
  if (!programs.length) return verifyProgram(model, onProgress);
  /** @type {Api.Report} */
  const whole = { ok: true, checks: [], firstFailure: null, unjudged: 0 };
  for (const [program, each] of programs) {
    const { ok, checks, unjudged } = await verifyProgram(each, onProgress);
    whole.ok &&= ok;
    whole.checks = whole.checks.concat(checks.map((check) => ({ program, ...check })));
    whole.unjudged += unjudged;
  }
  return { ...whole, firstFailure: whole.checks.find(({ ok }) => !ok) ?? null };
};

/** @param {Model} model @param {(progress: {checked: number, total: number}) => void} [onProgress] */
async function verifyProgram(model, onProgress) {
  const engine = engineOf(model);
  need(!engine.verifying, "The model is already being verified.");
  const tiled = "This device decodes in tiles, and the references are of the whole picture.";
  need(!engine.variant.form, tiled, "unsupported");
  need(engine.variant.checks, "The bundle has no references: bundle it with --verify.");
  engine.claim();
  engine.verifying = true;
  engine.transfers.reuse = false;
  let restore = () => {};
  try {
    restore = await setStateAside(engine, model.device);
    /** @type {Checks} */
    const script = parse(await engine.download(engine.variant.checks));
    await model.optimised;
    const references = await downloadReferences(engine, script);
    const fit = engine.fit(script.shapes ?? []);

    const passes = engine.quickSteps ? [false, true] : [false];
    const count = script.dispatches.flatMap(({ observations }) => observations).length;
    const progress = { checked: 0, total: count * passes.length };
    /** @type {Api.Check[]} */
    const checks = [];
    for (const quick of passes) {
      await engine.submit(() => prime(engine, model.device.queue, script, references), []);
      for await (const found of walk(engine, { ...fit, quick }, script, references)) {
        // The second pass is over the same results, and only its failures are news.
        checks.push(...found.filter(({ ok }) => !(quick && ok)));
        progress.checked += found.length;
        onProgress?.({ ...progress });
      }
    }
    const firstFailure = checks.find(({ ok }) => !ok) ?? null;
    const ok = !firstFailure && !checks.at(-1)?.blank;
    return { ok, checks, firstFailure, unjudged: script.unjudged };
  } finally {
    restore();
    engine.verifying = false;
    engine.transfers.reuse = true;
  }
}

/**
 * The checks of each dispatch in turn.
 * @param {Engine} engine @param {Fit} fit @param {Checks} script
 * @param {Uint8Array<ArrayBuffer>[]} references @returns {AsyncGenerator<Api.Check[]>}
 */
async function* walk(engine, fit, script, references) {
  for (const [dispatch, { kernel: own, calls, observations }] of script.dispatches.entries()) {
    const kernel = fit.quick ? `quick start of ${own}` : own;
    const reads = observations.map(({ read }) => read);
    /** @param {GPUCommandEncoder} encoder */
    const record = (encoder) => engine.dispatch(encoder, fit, dispatch, dispatch + 1);
    const results = await engine.submit(record, reads);
    yield observations.map((observation, index) => {
      const { value, layout, storage, reference } = observation;
      const expected = decode(references[reference].buffer, storage === "int32" ? storage : null);
      const actual = gather(decode(results[index], storage), layout);
      const found = compare(actual, expected, observation);
      const ok = found.error <= found.tolerance;
      return { dispatch, kernel, calls, value, shape: layout[0].shape, ...found, ok };
    });
  }
}

/** Copy the state, and return what puts it back. @param {Engine} engine @param {GPUDevice} device */
async function setStateAside(engine, device) {
  const usage = GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  const state = engine.buffers.filter((_, index) => engine.plan.buffers[index].role === "state");
  /** @type {GPUBuffer[]} */
  const copies = [];
  const free = () => {
    for (const copy of copies) copy.destroy();
  };
  /** @param {GPUCommandEncoder} encoder @param {GPUBuffer[]} from @param {GPUBuffer[]} to */
  const move = (encoder, from, to) => {
    for (const [i, { size }] of state.entries())
      encoder.copyBufferToBuffer(from[i], 0, to[i], 0, size);
  };
  /** @param {GPUCommandEncoder} encoder */
  const save = (encoder) => {
    for (const { size } of state) copies.push(device.createBuffer({ size, usage }));
    move(encoder, state, copies);
  };
  await engine.submit(save, []).catch((error) => {
    free();
    throw error;
  });
  // This fails only if the model is destroyed or its device lost, which the next run reports.
  return () => void engine.submit((encoder) => move(encoder, copies, state), []).then(free, free);
}

/** @param {Engine} engine @param {Checks} script */
async function downloadReferences(engine, { sizes, references }) {
  const tensors = sizes.map((size) => new Uint8Array(size));
  const downloads = references.map(async ({ file, copies }) => {
    const bytes = await engine.download(file);
    for (const [from, tensor, offset, size] of copies) {
      tensors[tensor].set(bytes.subarray(from, from + size), offset);
    }
  });
  await Promise.all(downloads);
  return tensors;
}

/**
 * Write the inputs and the state, and fill the rest with bits that are NaN in both precisions, so that a
 * dispatch that writes nothing cannot pass on an earlier run's results.
 * @param {Engine} engine @param {GPUQueue} queue @param {Checks} script
 * @param {Uint8Array<ArrayBuffer>[]} references
 */
function prime({ plan, buffers }, queue, { given }, references) {
  for (const [index, { role, size }] of plan.buffers.entries()) {
    if (role === "input" || role === "scratch" || role === "output") {
      queue.writeBuffer(buffers[index], 0, new Uint8Array(size).fill(255));
    }
  }
  for (const [index, buffer] of (given ?? plan.inputs.map(({ buffer }) => buffer)).entries()) {
    queue.writeBuffer(buffers[buffer], 0, references[index]);
  }
}

/** @param {ArrayBuffer} bytes @param {Observation["storage"] | null} storage */
function decode(bytes, storage) {
  if (storage === "float16") return Float32Array.from(new Uint16Array(bytes), fromHalf);
  return storage === "int32" ? new Int32Array(bytes) : new Float32Array(bytes);
}

/** Float16Array is newer than WebGPU. @param {number} bits */
function fromHalf(bits) {
  const sign = bits & 0x8000 ? -1 : 1;
  const exponent = (bits >> 10) & 31;
  const fraction = bits & 1023;
  if (exponent === 31) return fraction ? Number.NaN : sign * Infinity;
  return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

/** @param {ArrayLike<number>} flat @param {Observation["layout"]} layout */
function gather(flat, layout) {
  return layout.reduceRight((source, { shape, strides, offset }) => {
    const result = new Float64Array(shape.reduce((product, length) => product * length, 1));
    const position = shape.map(() => 0);
    for (let index = 0, address = offset; index < result.length; index++) {
      result[index] = source[address];
      for (let axis = shape.length - 1; axis >= 0; axis--) {
        address += strides[axis];
        if (++position[axis] < shape[axis]) break;
        address -= strides[axis] * shape[axis];
        position[axis] = 0;
      }
    }
    return result;
  }, flat);
}

/**
 * @param {ArrayLike<number>} actual @param {ArrayLike<number>} expected
 * @param {Observation} observation
 */
function compare(actual, expected, observation) {
  const { tolerance, maskFloor = Infinity, elementTolerance = Infinity, typical = 1 } = observation;
  const ordinary = { difference: 0, magnitude: 0 };
  const masks = { difference: 0, magnitude: 0 };
  let [worst, element, blank] = [0, 0, true];
  for (let index = 0; index < expected.length; index++) {
    const gap = Math.abs(actual[index] - expected[index]);
    const size = Math.abs(expected[index]);
    if (Number.isFinite(gap)) {
      const sums = size < maskFloor ? ordinary : masks;
      sums.difference += gap ** 2;
      sums.magnitude += size ** 2;
      blank = false;
      if (gap > worst * (size + typical)) [worst, element] = [gap / (size + typical), index];
    } else if (!Object.is(actual[index], expected[index])) {
      return { error: Infinity, tolerance, element: null, blank: false };
    }
  }
  const error = Math.max(relative(ordinary), relative(masks));
  return error <= tolerance && worst > elementTolerance
    ? { error: worst, tolerance: elementTolerance, element, blank }
    : { error, tolerance, element: null, blank };
}

/** @param {{difference: number, magnitude: number}} squares */
const relative = ({ difference, magnitude }) =>
  difference && Math.sqrt(difference / (magnitude || difference));
