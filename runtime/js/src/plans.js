// Which of a program's plans suits the device.

/** @import { LoadOptions } from "../wgtorch.js" */
/** @import { Gpu } from "./device.js" */
/** @import { Download } from "./download.js" */
/** @import { Plan, Variant } from "./format.js" */

import { adapterInfoOf, LIMITS } from "./device.js";
import { parse } from "./download.js";
import { need, WgtorchError } from "./errors.js";
import { Transfers } from "./transfer.js";

/** One workgroup of this keeps one core busy, for `data[0]` rounds. */
const BUSY = `@group(0) @binding(0) var<storage, read_write> data: array<u32>;
@compute @workgroup_size(256) fn main(@builtin(local_invocation_index) lane: u32) {
  var a = vec4(0.1, 0.2, 0.3, 0.4) / f32(lane + 1);
  for (var left = data[0]; left > 0; left--) { a = fma(a, a.yzwx, a.zwxy); a = fma(a, a, -a.wxyz); }
  if (dot(a, a) == 7.0) { data[1] = lane; }
}`;
/** @type {WeakMap<GPUDevice, number>} */
const measuredCores = new WeakMap();

/** @typedef {{variant: Variant, plan: Plan}} Choice */

/**
 * One for each program. WGSL for matrix units is a draft, so those plans must first compile.
 * @param {Gpu} gpu @param {{variants: Variant[]}[]} programs @param {Download} download
 * @param {LoadOptions} options @returns {Promise<{chosen: Choice[], fallback: string | null}>}
 */
export async function choosePlans(gpu, programs, download, options) {
  const { cores } = options;
  need(cores === undefined || cores > 0, "options.cores must be a positive number.");
  const usable = programs.map(({ variants }) => runnable(gpu.device, variants, options));
  /** @param {Variant} variant */
  const withPlan = async (variant) => ({ variant, plan: parse(await download(variant.plan)) });
  /** @type {string | null} */
  let fallback = null;
  /** @param {Variant[]} variants */
  const onMatrixUnits = async (variants) => {
    const variant = variants.find(({ fragment }) => fragment);
    /** @type {Choice | undefined} */
    const choice = variant && (await withPlan(variant));
    try {
      await Promise.all(choice?.plan.shaders.map((code) => gpu.compile(code)) ?? []);
      return choice;
    } catch (error) {
      if (!(error instanceof WgtorchError && error.code === "gpu")) throw error;
      fallback = `This browser cannot compile the kernels for matrix units. ${error.message}`;
    }
  };
  const fastest = await Promise.all(usable.map(onMatrixUnits));
  const rest = usable.filter((_, index) => !fastest[index]);
  const ordinary = await byCores(gpu, rest, withPlan, options);
  const chosen = fastest.map((choice) => choice ?? /** @type {Choice} */ (ordinary.shift()));
  return { chosen, fallback };
}

/**
 * @param {Gpu} gpu @param {Variant[][]} programs
 * @param {(variant: Variant) => Promise<Choice>} withPlan @param {LoadOptions} options
 */
async function byCores(gpu, programs, withPlan, { cores, quickStart = true }) {
  const choices = programs.map((variants) => {
    const [narrow, ...others] = variants.filter(({ fragment }) => !fragment);
    // Those for each number of cores are listed fastest first.
    return { narrow, wide: others.find((each) => each.cores !== narrow.cores) };
  });
  let count = cores ?? measuredCores.get(gpu.device) ?? 0;
  /** @type {Choice[]} */
  let early = [];
  if (!count && choices.some(({ wide }) => wide)) {
    // The two plans share most quick shaders, which so need not wait for the count.
    const narrows = Promise.all(choices.map(({ narrow }) => withPlan(narrow)));
    [early] = await Promise.all([narrows, gpu.compile(BUSY)]);
    const quick = quickStart ? early.flatMap(({ plan }) => plan.quick?.shaders ?? []) : [];
    for (const code of quick) gpu.compile(code);
    count = await countCores(gpu);
  }
  // Too much parallelism costs a small GPU less than too little costs a large one.
  const chosen = choices.map(({ narrow, wide }, index) =>
    wide?.cores && count > wide.cores / 5 ? withPlan(wide) : (early[index] ?? withPlan(narrow)),
  );
  return Promise.all(chosen);
}

/** @param {GPUDevice} device @param {Variant[]} variants @param {LoadOptions} options */
function runnable(device, variants, options) {
  const { features, limits, adapterInfo } = device;
  const software = Boolean(options.software ?? adapterInfo?.isFallbackAdapter);
  const offered = variants.filter(
    (each) =>
      each.software === software &&
      each.features.every((name) => features.has(name)) &&
      multiplies(adapterInfoOf(device), each),
  );
  need(offered.length, "The bundle has no kernels for this device.", "format");
  /** @param {Variant} variant */
  const lacks = (variant) => LIMITS.find((name) => (variant.limits?.[name] ?? 0) > limits[name]);
  const fitting = offered.filter((variant) => !lacks(variant));
  const [smallest] = offered.filter(({ form }) => form === offered.at(-1)?.form);
  const short = lacks(smallest);
  if (short) {
    const needs = `The model needs a ${short} of ${smallest.limits?.[short]}`;
    need(fitting.length, `${needs}, and the device has ${limits[short]}.`, "unsupported");
  }
  return fitting.filter(({ form }) => form === fitting[0].form);
}

/** Whether the adapter has the fragments that a variant needs. @param {any} info @param {Variant} variant */
function multiplies(info, { fragment }) {
  if (!fragment) return true;
  const { m, n, k, lanes, operand } = fragment;
  return [...(info?.subgroupMatrixConfigs ?? [])].some(
    ({ M, N, K, componentType, resultComponentType, maxSubgroupSize = info.subgroupMaxSize }) =>
      M === m &&
      N === n &&
      K === k &&
      componentType === operand &&
      resultComponentType === "f32" &&
      maxSubgroupSize <= lanes,
  );
}

/**
 * WebGPU does not say. 128 workgroups take as long as 16 only if there are cores for them.
 * @param {Gpu} gpu
 */
async function countCores(gpu) {
  const { device } = gpu;
  const transfers = new Transfers(gpu);
  const pipeline = await gpu.compile(BUSY);
  const data = gpu.buffer(16, GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_DST);
  const entries = [{ binding: 0, resource: { buffer: data } }];
  const group = device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
  /** @param {number} groups @param {number} rounds */
  const time = async (groups, rounds) => {
    const start = performance.now();
    await transfers.submit((encoder) => {
      device.queue.writeBuffer(data, 0, new Uint32Array([rounds]));
      const pass = encoder.beginComputePass();
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(groups);
      pass.end();
    });
    return performance.now() - start;
  };
  /** Noise only adds time, so the lesser of two counts. @param {number} groups @param {number} rounds */
  const best = async (groups, rounds) =>
    Math.min(await time(groups, rounds), await time(groups, rounds));
  const idle = await best(1, 0);
  let rounds = 4;
  let many = 0;
  while (many < 6 && rounds < 2 ** 22) {
    rounds *= Math.min(16, Math.ceil(8 / Math.max(many, 0.1)));
    many = (await time(128, rounds)) - idle;
    if (many >= 6) many = Math.min(many, (await time(128, rounds)) - idle);
  }
  const cores = Math.max(1, (128 * ((await best(16, rounds)) - idle)) / many);
  gpu.free(data);
  measuredCores.set(device, cores);
  return cores;
}
