// Which of a program's plans suits the device.

/** @import { LoadOptions } from "../wgtorch.js" */
/** @import { Gpu } from "./device.js" */
/** @import { Download } from "./download.js" */
/** @import { Plan, Variant } from "./format.js" */

import { LIMITS } from "./device.js";
import { parse } from "./download.js";
import { need } from "./errors.js";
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

/**
 * One for each program.
 * @param {Gpu} gpu @param {{variants: Variant[]}[]} programs @param {Download} download
 * @param {LoadOptions} options @returns {Promise<{variant: Variant, plan: Plan}[]>}
 */
export async function choosePlans(gpu, programs, download, options) {
  const { cores, quickStart = true } = options;
  need(cores === undefined || cores > 0, "options.cores must be a positive number.");
  const choices = programs.map(({ variants }) => {
    const [narrow, ...others] = runnable(gpu.device, variants, options);
    // Those for each number of cores are listed fastest first.
    return { narrow, wide: others.find((each) => each.cores !== narrow.cores) };
  });
  /** @param {Variant} variant */
  const withPlan = async (variant) => ({ variant, plan: parse(await download(variant.plan)) });
  let count = cores ?? measuredCores.get(gpu.device) ?? 0;
  /** @type {{variant: Variant, plan: Plan}[]} */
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
function runnable({ features, limits, adapterInfo }, variants, options) {
  const software = Boolean(options.software ?? adapterInfo?.isFallbackAdapter);
  const offered = variants.filter(
    (each) => each.software === software && each.features.every((name) => features.has(name)),
  );
  need(offered.length, "The bundle has no kernels for this device.", "format");
  /** @param {Variant} variant */
  const lacks = (variant) => LIMITS.find((name) => (variant.limits?.[name] ?? 0) > limits[name]);
  const fitting = offered.filter((variant) => !lacks(variant));
  const short = lacks(offered[0]);
  if (short) {
    const needs = `The model needs a ${short} of ${offered[0].limits?.[short]}`;
    need(fitting.length, `${needs}, and the device has ${limits[short]}.`, "unsupported");
  }
  return fitting;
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
