// Replays one plan. It has no kernels of its own.

/** @import { Inputs } from "../wgtorch.js" */
/** @import { Gpu } from "./device.js" */
/** @import { Download } from "./download.js" */
/** @import { Dispatch, Fit, FittedPort, Plan, Transfer, Triple, Variant } from "./format.js" */
/** @import { Outputs } from "./tensors.js" */
/** @import { Range, Recorder } from "./transfer.js" */
/** @typedef {{pipeline: GPUComputePipeline, group: GPUBindGroup, groups: Triple}} Step */

import { inLanes } from "./download.js";
import { need } from "./errors.js";
import { Pacer } from "./pacing.js";
import { fitShapes, tiersOf } from "./shapes.js";
import {
  arrange,
  arrayOf,
  checkOutputs,
  convert,
  isOnGpu,
  locate,
  shaped,
  unpack,
} from "./tensors.js";
import { Transfers } from "./transfer.js";

/** Parsing a shader holds up the queue, so later ones leave the first run time. */
const HEAD_START_MS = 100;
const LATER_SHADERS_AT_ONCE = 4;

export class Engine {
  /** @type {GPUBuffer[]} */
  buffers = [];
  optimised = Promise.resolve();
  verifying = false;
  /** Who last claimed the buffers, and so may count on what they hold. @type {unknown} */
  user;
  /** Present if the model started on them. @type {Step[] | undefined} */
  quickSteps;
  /** Each tier's dispatches, once they are compiled. @type {Step[][]} */
  #steps = [];
  /** What the state starts with, but for zeros. @type {[GPUBuffer, number, Uint8Array][]} */
  #initial = [];
  /** The next run's dispatches, encoded during the last. @type {GPUCommandBuffer | undefined} */
  #ready;
  #pacer;
  /** A generator runs one fit again and again. @type {WeakMap<Fit, {once: number, perKey: number}>} */
  #totals = new WeakMap();
  /** @type {GPUBuffer | undefined} */
  #status;

  /** @param {Gpu} gpu @param {Variant} variant @param {Plan} plan @param {Download} download */
  constructor(gpu, variant, plan, download) {
    this.gpu = gpu;
    this.variant = variant;
    this.plan = plan;
    this.download = download;
    this.#pacer = new Pacer(gpu.device, variant.software);
    this.transfers = new Transfers(gpu, Boolean(plan.sizing));
  }

  allocate() {
    const { gpu, plan } = this;
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    this.buffers = plan.buffers.map(({ role, size }) =>
      gpu.buffer(size, (role === "sizes" ? UNIFORM : STORAGE) | COPY_SRC | COPY_DST),
    );
    this.#status = this.buffers[plan.buffers.findIndex(({ role }) => role === "status")];
    // With room to read the largest results back, and the status, no size needs a new buffer.
    const lengths = plan.sizing ? plan.outputs.map((port) => port.maxLength ?? port.length) : [];
    this.transfers.reserve([0, ...lengths].map((length) => length * 4 + 4));
  }

  /** Put the parts of a file of weights in their places. @param {Transfer} _ @param {Uint8Array} bytes */
  fill({ copies }, bytes) {
    for (const [from, to, offset, size] of copies) {
      const part = bytes.subarray(from, from + size);
      this.gpu.device.queue.writeBuffer(this.buffers[to], offset, part);
      if (this.plan.buffers[to].role === "state") {
        this.#initial.push([this.buffers[to], offset, part.slice()]);
      }
    }
  }

  /**
   * Settles once the model can run. With `quick` shaders, the plan's own follow in the background.
   * @param {Plan["quick"]} quick @param {() => void} onCompiled
   */
  compile(quick, onCompiled) {
    const { shaders } = quick ?? this.plan;
    const tiers = tiersOf(this.plan);
    const built = this.#build(shaders, quick ? [quick] : tiers, shaders.length, onCompiled);
    this.optimised = built.then(async (steps) => {
      if (quick) {
        [this.quickSteps] = steps;
        await new Promise((done) => setTimeout(done, HEAD_START_MS));
      }
      this.#steps = quick
        ? await this.#build(this.plan.shaders, tiers, LATER_SHADERS_AT_ONCE)
        : steps;
    });
    // A shader that fails late is not passed over: every run then rejects as `load` would have.
    this.optimised.catch((error) => this.gpu.closed.abort(error));
    return built;
  }

  /**
   * Compile shaders, so many at a time, and bind each tier's dispatches.
   * @param {string[]} shaders @param {{dispatches: Dispatch[]}[]} tiers @param {number} lanes
   */
  async #build(shaders, tiers, lanes, onCompiled = () => {}) {
    const { gpu } = this;
    const pipelines = await inLanes(shaders, lanes, async (code) => {
      const pipeline = await gpu.compile(code);
      onCompiled();
      return pipeline;
    });
    /** @param {Dispatch} dispatch */
    const bind = ({ shader, bindings, groups }) => {
      const pipeline = pipelines[shader];
      const entries = bindings.map(([buffer, offset, size], binding) => ({
        binding,
        resource: { buffer: this.buffers[buffer], offset, size },
      }));
      const group = gpu.device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
      return { pipeline, group, groups };
    };
    const work = () => tiers.map(({ dispatches }) => dispatches.map(bind));
    return gpu.guard("Binding the model's buffers", work);
  }

  /** @param {Inputs} inputs @param {{outputs?: Outputs}} [options] */
  async run(inputs, { outputs = "cpu" } = {}) {
    this.claim();
    const accepted = this.accept(inputs);
    checkOutputs(outputs, accepted.fit.outputs);
    return this.launch(accepted, accepted.fit.outputs, outputs);
  }

  /**
   * Run, and give the results of some ports. Nothing here may wait before the submission: that is
   * what lets runs overlap.
   * @param {ReturnType<Engine["accept"]>} accepted @param {FittedPort[]} ports @param {Outputs} outputs
   */
  async launch({ fit, upload }, ports, outputs) {
    const { plan, buffers } = this;
    const { device } = this.gpu;
    const { STORAGE, COPY_SRC, COPY_DST } = GPUBufferUsage;
    const given = typeof outputs !== "string";
    let targets = given ? ports.map((port, i) => locate(outputs[i], port, "COPY_DST")) : [];
    // At once, since the caller may pass these to the next run without waiting.
    const filled = given ? ports.map((port, i) => shaped(outputs[i], port)) : [];

    const isLong = this.#isLong(fit);
    const encode = () => {
      const encoder = device.createCommandEncoder();
      this.dispatch(encoder, fit);
      return encoder.finish();
    };
    /** @type {Recorder} */
    const record = (first, then) => {
      upload(first);
      const encoder = isLong ? this.paced(first, fit) : then(this.#ready ?? encode());
      this.#ready = undefined;
      if (outputs === "gpu") {
        const usage = STORAGE | COPY_SRC | COPY_DST;
        const create = (/** @type {number} */ size) => device.createBuffer({ size, usage });
        targets = ports.map(({ length }) => ({ buffer: create(length * 4), offset: 0 }));
      }
      for (const [index, target] of targets.entries()) {
        const { buffer, length } = ports[index];
        encoder.copyBufferToBuffer(buffers[buffer], 0, target.buffer, target.offset, length * 4);
      }
      return encoder;
    };
    const wanted = outputs === "cpu" ? ports : [];
    /** @type {Triple[]} */
    const reads = wanted.map(({ buffer, length }) => [buffer, 0, length * 4]);
    // Encoding takes as long as a small model's run, so the next is done during this one.
    const prepare = () => {
      if (!plan.sizing && !fit.quick && !isLong) this.#ready = encode();
    };
    const results = await this.submit(record, reads, { meanwhile: prepare }).catch((error) => {
      if (outputs === "gpu") for (const { buffer } of targets) buffer.destroy();
      throw error;
    });
    if (outputs === "gpu") return targets.map(({ buffer }, i) => shaped(buffer, ports[i]));
    return given ? filled : wanted.map((port, i) => shaped(new (arrayOf(port))(results[i]), port));
  }

  reset() {
    const { device } = this.gpu;
    this.claim();
    const encoder = device.createCommandEncoder();
    for (const [index, { role }] of this.plan.buffers.entries()) {
      if (role === "state") encoder.clearBuffer(this.buffers[index]);
    }
    device.queue.submit([encoder.finish()]);
    for (const write of this.#initial) device.queue.writeBuffer(...write);
  }

  /** Call this before changing the buffers. @param {unknown} [user] */
  claim(user) {
    this.gpu.closed.signal.throwIfAborted();
    need(!this.verifying, "The model cannot run while it is being verified.");
    this.user = user;
  }

  /** Check a run's inputs, and change nothing until `upload` is called. @param {Inputs} inputs */
  accept(inputs) {
    const { plan, buffers } = this;
    const tensors = arrange(inputs, plan.inputs).map((input, i) => unpack(input, plan.inputs[i]));
    const fit = this.fit(tensors.map(({ shape }) => shape));
    const sources = tensors.map(({ data }, index) => {
      const port = fit.inputs[index];
      return isOnGpu(data) ? locate(data, port, "COPY_SRC") : convert(data, port);
    });
    /** @param {GPUCommandEncoder} encoder */
    const upload = (encoder) => {
      for (const [index, source] of sources.entries()) {
        const { buffer, length } = fit.inputs[index];
        const target = buffers[buffer];
        if (ArrayBuffer.isView(source)) this.transfers.upload(encoder, target, source);
        else encoder.copyBufferToBuffer(source.buffer, source.offset, target, 0, length * 4);
      }
    };
    return { fit, upload };
  }

  /** @param {Parameters<typeof fitShapes>[1]} shapes @returns {Fit} */
  fit(shapes) {
    return { ...fitShapes(this.plan, shapes), quick: !this.#steps.length };
  }

  /**
   * Record a run's dispatches, or those from `start` up to `end`. The sizes go straight to the
   * queue, so one submission can have only one fit. They stay there, if the next is not `fresh`.
   * @param {GPUCommandEncoder} encoder @param {Fit} fit @param {number} [start] @param {number} [end]
   */
  dispatch(encoder, { values, tier, quick }, start, end, fresh = true) {
    const table = quick ? this.plan.quick : this.plan.sizing?.tiers[tier];
    const steps = (quick && this.quickSteps) || this.#steps[tier];
    if (table && fresh) {
      const words = new Int32Array(table.bytes / 4);
      for (const [first, rows] of table.uniforms) {
        for (const [index, row] of rows.entries()) words[first + index] = values[row];
      }
      this.gpu.device.queue.writeBuffer(this.buffers[this.buffers.length - 1], 0, words);
    }
    const pass = encoder.beginComputePass();
    for (const { pipeline, group, groups } of steps.slice(start, end)) {
      const columns = table ? values[groups[0]] : groups[0];
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      // Chromium warns of an empty dispatch. Each argument takes time to convert.
      if (columns && groups[1] * groups[2] === 1) pass.dispatchWorkgroups(columns);
      else if (columns) pass.dispatchWorkgroups(columns, groups[1], groups[2]);
    }
    pass.end();
  }

  /**
   * As `dispatch`, but it may submit the encoder, and returns the one to go on with.
   * @param {GPUCommandEncoder} encoder @param {Fit} fit
   * @param {{start?: number, end?: number, fresh?: boolean, keys?: number}} [options] In a
   *   generator's step, no token attends to more than `keys`.
   */
  paced(encoder, fit, { start = 0, end, fresh = true, keys = 1 } = {}) {
    if (!this.#isLong(fit, keys)) {
      this.dispatch(encoder, fit, start, end, fresh);
      return encoder;
    }
    return this.#pacer.record(encoder, this.#work(fit, keys).slice(start, end), (own, from, to) => {
      const stop = to === undefined ? end : start + to;
      this.dispatch(own, fit, start + from, stop, fresh && !from);
    });
  }

  /** Whether a run takes several submissions. @param {Fit} fit */
  #isLong(fit, keys = 1) {
    let totals = this.#totals.get(fit);
    if (!totals) {
      const [once, withOne] = [0, 1].map((n) => this.#work(fit, n).reduce((a, b) => a + b, 0));
      totals = { once, perKey: withOne - once };
      this.#totals.set(fit, totals);
    }
    return this.#pacer.isLong(totals.once + keys * totals.perKey);
  }

  /** An estimate for each dispatch. @param {Fit} fit */
  #work({ values, tier, quick }, keys = 1) {
    const table = quick ? this.plan.quick : this.plan.sizing?.tiers[tier];
    if (!table) return this.plan.work ?? [];
    const work = table.work?.map((row) => values[row]) ?? [];
    for (const position of table.perKey ?? []) work[position] *= keys;
    return work;
  }

  /** The position of the first dispatch that reads one of these inputs. @param {Fit} fit @param {string[]} names */
  firstReader({ tier, quick }, names) {
    const { dispatches } = (quick && this.plan.quick) || tiersOf(this.plan)[tier];
    const buffers = this.plan.inputs
      .filter(({ name }) => names.includes(name))
      .map((p) => p.buffer);
    return dispatches.findIndex(({ bindings }) => bindings.some(([b]) => buffers.includes(b)));
  }

  /**
   * Submit what `record` records, call `meanwhile`, and read back each [buffer, offset, size].
   * It rejects if a kernel reports a fault.
   * @param {Recorder} record @param {Triple[]} reads
   * @param {{meanwhile?: () => void, repeats?: boolean}} [options] It `repeats` the last run's commands.
   */
  async submit(record, reads, { meanwhile, repeats } = {}) {
    const { plan, buffers } = this;
    const options = { status: this.#status, meanwhile, repeats };
    /** @type {Range[]} */
    const ranges = reads.map(([buffer, offset, size]) => [buffers[buffer], offset, size]);
    const { results, fault } = await this.transfers.submit(record, ranges, options);
    // Verification finds an overflow by its result, and names the layer.
    const passed = this.verifying ? (plan.overflows ?? 0) : 0;
    need(fault <= passed, `The run failed: ${plan.faults[fault - 1]}.`);
    return results;
  }
}
