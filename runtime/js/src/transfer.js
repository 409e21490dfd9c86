// Submitting work, and moving tensors to and from the GPU through staging buffers that are reused.

/** @import { Gpu } from "./device.js" */

/**
 * `then` puts finished commands after those recorded so far, and gives the encoder for the rest.
 * @callback Recorder
 * @param {GPUCommandEncoder} encoder
 * @param {(commands: GPUCommandBuffer) => GPUCommandEncoder} then
 * @returns {GPUCommandEncoder | void} The one to go on with, if it has submitted that itself.
 */

/** @typedef {[buffer: GPUBuffer, offset: number, size: number]} Range */

/** For a larger `writeBuffer`, Chromium makes a new staging buffer each time. */
const LARGE_BYTES = 2 ** 22;

export class Transfers {
  /** Without it, a read-back buffer is freed after one use. */
  reuse = true;
  /** Read-back buffers that no run is using. @type {GPUBuffer[]} */
  #idle = [];
  /** For each large input. @type {Map<GPUBuffer, GPUBuffer>} */
  #uploads = new Map();
  #gpu;
  #sizesVary;

  /** @param {Gpu} gpu */
  constructor(gpu, sizesVary = false) {
    this.#gpu = gpu;
    this.#sizesVary = sizesVary;
  }

  /** Make read-back buffers ahead of their use. @param {number[]} sizes */
  reserve(sizes) {
    this.#idle.push(...sizes.map((size) => this.#newStage(size)));
  }

  /** @param {GPUCommandEncoder} encoder @param {GPUBuffer} target @param {Float32Array | Int32Array} data */
  upload(encoder, target, data) {
    const size = data.byteLength;
    let stage = this.#uploads.get(target);
    // Runs that overlap find it in use.
    if (size <= LARGE_BYTES || (stage && stage.mapState !== "mapped")) {
      return this.#gpu.device.queue.writeBuffer(target, 0, data);
    }
    if (stage?.size !== size) {
      this.#gpu.free(stage);
      this.#uploads.delete(target);
      stage = this.#gpu.buffer(size, GPUBufferUsage.MAP_WRITE | GPUBufferUsage.COPY_SRC, true);
      this.#uploads.set(target, stage);
    }
    new Uint8Array(stage.getMappedRange()).set(new Uint8Array(data.buffer, data.byteOffset, size));
    stage.unmap();
    encoder.copyBufferToBuffer(stage, 0, target, 0, size);
  }

  /**
   * Submit what `record` records, call `meanwhile`, and read each range back. The `status` word
   * comes back behind the last range, which spares a mapping.
   * @param {Recorder} record @param {Range[]} ranges
   * @param {{status?: GPUBuffer, meanwhile?: () => void, repeats?: boolean}} [options]
   */
  async submit(record, ranges = [], { status, meanwhile, repeats } = {}) {
    const sizes = ranges.length ? ranges.map(([, , size]) => size) : [0];
    const [last, end] = [sizes.length - 1, sizes[sizes.length - 1]];
    if (status || !ranges.length) sizes[last] += 4;
    const { device } = this.#gpu;
    /** @type {GPUBuffer[]} */
    const stages = [];
    /** @type {ArrayBuffer[]} */
    const results = [];
    // Firefox looks for finished work only every 100 ms, and whenever something is submitted.
    const isFirefox = globalThis.navigator?.userAgent?.includes("Firefox/");
    const nudging = isFirefox ? setInterval(() => device.queue.submit([]), 1) : undefined;
    const work = () => {
      /** @type {GPUCommandBuffer[]} */
      const commands = [];
      let encoder = device.createCommandEncoder();
      if (status) encoder.clearBuffer(status);
      const later = record(encoder, (encoded) => {
        commands.push(encoder.finish(), encoded);
        encoder = device.createCommandEncoder();
        return encoder;
      });
      encoder = later ?? encoder;
      for (const size of sizes) stages.push(this.#stage(size));
      for (const [i, [buffer, offset, size]] of ranges.entries()) {
        encoder.copyBufferToBuffer(buffer, offset, stages[i], 0, size);
      }
      if (status) encoder.copyBufferToBuffer(status, 0, stages[last], end, 4);
      // Mapping waits only for work that uses the buffer, so the submission must touch it.
      else if (!ranges.length) encoder.clearBuffer(stages[0], 0, 4);
      device.queue.submit([...commands, encoder.finish()]);
      for (const stage of this.#uploads.values()) {
        if (stage.mapState === "unmapped") stage.mapAsync(GPUMapMode.WRITE).catch(() => {});
      }
      const mapped = stages.map((stage, i) => stage.mapAsync(GPUMapMode.READ, 0, sizes[i]));
      meanwhile?.();
      // New memory is slow at first, so it is written while the GPU works.
      for (const [, , size] of ranges) results.push(new Uint8Array(size).fill(0).buffer);
      return Promise.all(mapped);
    };
    try {
      await this.#gpu.guard("Running the model", work, repeats);
    } catch (error) {
      for (const stage of stages) this.#gpu.free(stage);
      throw error;
    } finally {
      clearInterval(nudging);
    }
    let fault = 0;
    for (const [i, stage] of stages.entries()) {
      const bytes = stage.getMappedRange(0, sizes[i]);
      if (results[i]) new Uint8Array(results[i]).set(new Uint8Array(bytes, 0, ranges[i][2]));
      if (status && i === last) [fault] = new Uint32Array(bytes, end, 1);
      stage.unmap();
      if (this.reuse) this.#idle.push(stage);
      else this.#gpu.free(stage);
    }
    return { results, fault };
  }

  /** The smallest idle one that is large enough, or a new one. @param {number} size */
  #stage(size) {
    if (!this.reuse) return this.#newStage(size);
    const vary = this.#sizesVary;
    const idle = this.#idle.sort((a, b) => a.size - b.size);
    const index = idle.findIndex((stage) => (vary ? stage.size >= size : stage.size === size));
    if (index >= 0) return idle.splice(index, 1)[0];
    // Only runs that overlap get here with a varying size. There may be hundreds, and all small.
    return this.#newStage(vary ? 2 ** Math.ceil(Math.log2(size)) : size);
  }

  /** @param {number} size */
  #newStage(size) {
    return this.#gpu.buffer(size, GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST);
  }
}
