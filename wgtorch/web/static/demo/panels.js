// The cards beside the picture: facts, the benchmark and verification.

/** @import { Model, Port } from "../wgtorch.js" */
/** @import { Engine } from "../format.js" */
/** @import { Check } from "../verify.js" */

import { verify } from "../verify.js";
import { byId, element, figure, say, size } from "./dom.js";

const BENCHMARK_MILLISECONDS = 2000;
const FEWEST_RUNS = 5;

/** @param {Model} model @param {Engine} engine */
export function describe(model, engine) {
  const { plan, variant } = engine;
  /** @param {readonly Port[]} ports */
  const list = (ports) =>
    ports.map(({ name, dtype, shape }) => `${name}: ${dtype} [${shape.join(", ")}]`).join("; ");
  const ranges = model.inputs
    .flatMap(({ varying }) => varying ?? [])
    .map(({ size, min, max }) => `${size} from ${min} to ${max}`);
  const weights = plan.weights.reduce((sum, { file }) => sum + file.size, 0);
  const memory = plan.buffers.reduce((sum, buffer) => sum + buffer.size, 0);
  const features = model.features.join(" and ") || "no optional features";
  const facts = {
    Inputs: list(model.inputs),
    Outputs: list(model.outputs),
    ...(ranges.length ? { "Also takes": [...new Set(ranges)].join(", ") } : {}),
    Size: `${size(weights)} of weights, ${size(memory)} on the GPU`,
    Kernels: `${plan.shaders.length} for ${variant.software ? "a CPU" : "a GPU"}, with ${features}`,
  };
  const cells = Object.entries(facts).flatMap(([term, text]) => [
    element("dt", {}, term),
    element("dd", {}, text),
  ]);
  byId("facts").replaceChildren(...cells);
  document.title = `${model.name} · wgtorch`;
  say("name", model.name);
  say("dispatches", String(model.dispatchCount));
  say("benchmark-result", "");
  say("verdict", "");
  const download = size(variant.referenceBytes);
  say("verdict-note", `Compares every dispatch with PyTorch's results, a ${download} download.`);
  byId("chart").hidden = true;
  byId("verification").hidden = !variant.checks;
}

/** Time whole runs, one at a time, with inputs and outputs on the GPU. @param {Model} model */
export async function benchmark(model) {
  const usage = GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
  /** @param {Port} port */
  const create = (port) => model.device.createBuffer({ size: port.length * 4, usage });
  const [inputs, outputs] = [model.inputs.map(create), model.outputs.map(create)];
  say("benchmark-result", "Running…");
  try {
    await model.run(inputs, { outputs });
    const times = [];
    const end = performance.now() + BENCHMARK_MILLISECONDS;
    while (times.length < FEWEST_RUNS || performance.now() < end) {
      const start = performance.now();
      await model.run(inputs, { outputs });
      times.push(performance.now() - start);
    }
    const sorted = times.sort((a, b) => a - b);
    const [best, median, slow] = [0, 0.5, 0.9].map((share) =>
      figure(sorted[Math.floor(share * sorted.length)]),
    );
    say("inference", median);
    const spread = `best ${best}, 90th percentile ${slow}`;
    say("benchmark-result", `Median ${median} ms over ${sorted.length} runs (${spread}).`);
  } catch (error) {
    say("benchmark-result", "");
    throw error;
  } finally {
    for (const buffer of [...inputs, ...outputs]) buffer.destroy();
  }
}

/** @param {Model} model */
export async function showVerification(model) {
  say("verdict", "");
  say("verdict-note", "Downloading PyTorch's results…");
  const { checks, firstFailure, unjudged } = await verify(model, {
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
    say("verdict-note", `Dispatch ${dispatch} (${kernel}: ${ops}) has ${explain(firstFailure)}.`);
  } else if (checks.at(-1)?.blank) {
    say("verdict", "Nothing was compared in the last result");
    say("verdict-note", "It is all NaN or infinite, here and in PyTorch.");
  } else {
    const worst = checks.reduce((most, { error }) => Math.max(most, error), 0);
    const rest = unjudged ? ` ${unjudged} more follow a near tie, and cannot be judged.` : "";
    say("verdict", `${unjudged ? "" : "All "}${checks.length} results match PyTorch`);
    say("verdict-note", `The largest relative error is ${worst.toExponential(1)}.${rest}`);
  }
}

/** The layers that one dispatch does the work of. @param {Check} check */
function layerOf({ calls, dispatch }) {
  const names = new Set(calls.map(({ index, module }) => module || `call ${index}`));
  return [...names].join(", ") || `dispatch ${dispatch}`;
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
