// The cards beside the picture: facts, the benchmark and verification.

/** @import { Generator } from "../generate.js" */
/** @import { Check } from "../verify.js" */
/** @import { Input, Port } from "../wgtorch.js" */

import { byId, element, fetchModule, figure, say, size } from "./dom.js";
import { session } from "./page.js";

const BENCHMARK_MILLISECONDS = 2000;
const FEWEST_RUNS = 5;

export function describe() {
  const { model, generator } = session;
  const { weights, gpu, references } = model.bytes;
  /** @param {readonly Port[]} ports */
  const list = (ports) =>
    ports.map(({ name, dtype, shape }) => `${name}: ${dtype} [${shape.join(", ")}]`).join("; ");
  const ranges = model.inputs
    .flatMap(({ varying }) => varying ?? [])
    .map(({ size, min, max }) => `${size} from ${min} to ${max}`);
  const features = model.features.join(" and ") || "no optional features";
  const programs = Object.keys(model.programs).join(", ");
  const facts = {
    ...(programs && { Networks: programs }),
    ...(generator
      ? { Context: `${generator.context} tokens` }
      : { Inputs: list(model.inputs), Outputs: list(model.outputs) }),
    ...(ranges.length && !generator ? { "Also takes": [...new Set(ranges)].join(", ") } : {}),
    Size: `${size(weights)} of weights, ${size(gpu)} on the GPU`,
    Kernels: `${model.shaderCount} for ${model.software ? "a CPU" : "a GPU"}, with ${features}`,
    ...(model.backend === "webnn" && {
      Size: `${size(weights)} of weights`,
      Kernels: "WebNN's own",
    }),
  };
  const cells = Object.entries(facts).flatMap(([term, text]) => [
    element("dt", {}, term),
    element("dd", {}, text),
  ]);
  byId("facts").replaceChildren(...cells);
  const loader = session.pipeline?.task ? "pipeline" : generator ? "loadGenerator" : "load";
  document.querySelector(`[data-code=${loader}]`)?.removeAttribute("hidden");
  document.title = `${model.name} · wgtorch`;
  say("name", model.name);
  say("dispatches", String(model.dispatchCount));
  for (const id of ["inference", "rate", "pace"]) say(id, "–");
  say("benchmark-result", "");
  say("verdict", "");
  const download = size(references ?? 0);
  const step = model.backend === "webnn" ? "call" : "dispatch";
  say("verdict-note", `Compares every ${step} with PyTorch's results, a ${download} download.`);
  byId("chart").hidden = true;
  byId("verification").hidden = references === null;
}

/** @param {Generator} generator */
export function showOutcome({ outcome }) {
  say("inference", outcome.newTokens ? figure(outcome.firstTokenSeconds * 1000) : "–");
  say("pace", outcome.newTokens > 1 ? figure(outcome.tokensPerSecond) : "–");
}

/** The bundle has the start of each, which is repeated. @returns {Promise<Input[]>} */
export async function madeUpInputs() {
  const { model, demo, bundle } = session;
  const files = await Promise.all(demo.madeUp.map((file) => bundle.download(file)));
  return model.inputs.map(({ dtype, length, shape }, index) => {
    const Words = dtype.startsWith("float") ? Float32Array : Int32Array;
    const start = new Words(files[index].buffer);
    return { data: new Words(length).map((_, at) => start[at % start.length]), shape };
  });
}

/** Milliseconds, shortest first. @param {() => Promise<unknown>} run */
export async function timeRuns(run) {
  const times = [];
  const end = performance.now() + BENCHMARK_MILLISECONDS;
  while (times.length < FEWEST_RUNS || performance.now() < end) {
    const start = performance.now();
    await run();
    times.push(performance.now() - start);
  }
  return times.sort((a, b) => a - b);
}

/** @param {number[]} sorted @param {string} inputs */
export function summarise(sorted, inputs) {
  const [best, median, slow] = [0, 0.5, 0.9].map((share) =>
    figure(sorted[Math.floor(share * sorted.length)]),
  );
  const spread = `best ${best}, 90th percentile ${slow}`;
  return {
    median,
    text: `Median ${median} ms over ${sorted.length} runs on ${inputs} (${spread}).`,
  };
}

/** Time whole runs, one at a time, with inputs and outputs on the GPU. */
export async function benchmark() {
  const { model, last } = session;
  /** @type {GPUBuffer[]} */
  const owned = [];
  /** @param {number} length */
  const create = (length) => {
    const usage = GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    return owned[owned.push(model.device.createBuffer({ size: length * 4, usage })) - 1];
  };
  /** @param {number[]} times */
  const show = (times) => {
    const { median, text } = summarise(times, last ? "your last input" : "made-up inputs");
    say("inference", median);
    say("benchmark-result", text);
  };
  say("benchmark-result", "Running…");
  try {
    if (model.backend === "webnn") {
      const arrays = last ?? (await madeUpInputs());
      return show(await timeRuns(() => model.run(arrays)));
    }
    // Until then the model runs on the slower kernels that it starts with.
    await model.optimised;
    const inputs = (last ?? (await madeUpInputs())).map((/** @type {any} */ { data, shape }) => {
      if (data instanceof GPUBuffer) return { data, shape };
      const buffer = create(data.length);
      model.device.queue.writeBuffer(buffer, 0, data);
      return { data: buffer, shape };
    });
    const outputs = await model.run(inputs, { outputs: "gpu" });
    owned.push(...outputs);
    show(await timeRuns(() => model.run(inputs, { outputs })));
  } catch (error) {
    say("benchmark-result", "");
    throw error;
  } finally {
    for (const buffer of owned) buffer.destroy();
  }
}

export async function showVerification() {
  /** @type {typeof import("../verify.js")} */
  const { verify } = await fetchModule("../verify.js");
  say("verdict", "");
  say("verdict-note", "Downloading PyTorch's results…");
  const { ok, checks, firstFailure, unjudged } = await verify(session.model, {
    onProgress: ({ checked, total }) => say("verdict-note", `Checked ${checked} of ${total}…`),
  }).finally(() => say("verdict-note", ""));
  byId("chart").hidden = false;
  byId("chart").style.setProperty("--count", String(checks.length));
  byId("chart").replaceChildren(...checks.map(bar));
  byId("verdict").classList.toggle("failed", Boolean(firstFailure));
  if (firstFailure) {
    const { calls, kernel, dispatch } = firstFailure;
    const ops = calls.map(({ op }) => op).join(", ");
    say("verdict", `First difference: ${layerOf(firstFailure)}`);
    const step = session.model.backend === "webnn" ? "Call" : "Dispatch";
    say("verdict-note", `${step} ${dispatch} (${kernel}: ${ops}) has ${explain(firstFailure)}.`);
  } else if (!ok) {
    say("verdict", "Nothing was compared in the last result");
    say("verdict-note", "It is all NaN or infinite, here and in PyTorch.");
  } else {
    const worst = checks.reduce((most, { error }) => Math.max(most, error), 0);
    const rest = unjudged ? ` ${unjudged} more follow a near tie, and cannot be judged.` : "";
    say("verdict", `${unjudged ? "" : "All "}${checks.length} results match PyTorch`);
    say("verdict-note", `The largest relative error is ${worst.toExponential(1)}.${rest}`);
  }
  byId("verification").scrollIntoView({ block: "nearest" });
}

/** The layers that one dispatch does the work of. @param {Check} check */
function layerOf({ calls, dispatch, program }) {
  const names = new Set(calls.map(({ index, module }) => module || `call ${index}`));
  const layer = [...names].join(", ") || `dispatch ${dispatch}`;
  return program ? `${layer} in ${program}` : layer;
}

/** @param {Check} check */
const explain = ({ error, tolerance }) =>
  `error ${error.toExponential(1)}, tolerance ${tolerance.toExponential(1)}`;

/** A bar is full at its tolerance, and empty six decades below. @param {Check} check */
function bar(check) {
  const height = check.ok ? Math.max(0.06, 1 + Math.log10(check.error / check.tolerance) / 6) : 1;
  const style = { height: `${Math.min(height || 0.06, 1) * 100}%` };
  const node = element("i", { className: check.ok ? "" : "failed", style });
  node.title = `${layerOf(check)}: ${explain(check)}`;
  return node;
}
