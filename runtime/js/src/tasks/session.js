// A loaded model, as a task uses it.

/** @import { Tokenizer } from "@huggingface/tokenizers" */
/** @import { Generator } from "../../generate.js" */
/** @import { CallOptions } from "../../pipeline.js" */
/** @import { GpuTensor, Input, Model, Shaped } from "../../wgtorch.js" */
/** @import { File, Task } from "../format.js" */
/** @typedef {Shaped<Float32Array | Int32Array>} Result */

import { engineOf } from "../load.js";

/** @template [Settings=any] The fields of the Python task, in camel case. */
export class Session {
  /** The options of the call that is being answered. @type {CallOptions} */
  call = {};
  /** Present if the task has one. */
  tokenizer = /** @type {Tokenizer} */ (/** @type {unknown} */ (undefined));
  /** How many texts have been cut to the model's length. */
  truncated = 0;
  /** @type {Map<Function, any>} */
  #kept = new Map();
  /** Of a model of several programs: a session for each, by name. @type {Map<string, Session>} */
  programs = new Map();
  /** The latest results that its connections read. @type {Map<string, GPUBuffer>} */
  #held = new Map();

  /**
   * `read` gives the contents of a file that the task names.
   * @param {Task & Settings} task
   * @param {{model: Model, generator?: Generator, beside?: Model["programs"], read: (file: File) => Uint8Array}} loaded
   */
  constructor(task, { model, generator, beside = {}, read }) {
    this.task = task;
    this.model = model;
    this.generator = generator;
    /** The programs that the task's settings define, such as Whisper's spectrogram. */
    this.beside = beside;
    this.read = read;
  }

  /** What `make` gave the first time. @template T @param {(session: Session) => T} make @returns {T} */
  kept(make) {
    if (!this.#kept.has(make)) this.#kept.set(make, make(this));
    return this.#kept.get(make);
  }

  /** A session on one of the model's programs, for the call that is being answered. @param {string} name */
  program(name) {
    const { task, model, read, tokenizer, call } = /** @type {Session} */ (this);
    const own = { ...task, ...task.programs[name] };
    const session =
      this.programs.get(name) ?? new Session(own, { model: model.programs[name], read });
    this.programs.set(name, session);
    /** @type {CallOptions["onRun"]} */
    const onRun = call.onRun && ((run) => call.onRun?.({ ...run, program: name }));
    return Object.assign(session, { tokenizer, call: { ...call, onRun } });
  }

  /**
   * Run one of the model's programs, given the inputs that no connection fills. The others come
   * from the latest runs of their programs. If a connection reads any of this one's results, they
   * all stay on the GPU, and none is returned.
   * @param {string} name @param {Input[]} given
   */
  async submit(name, given) {
    const session = this.program(name);
    const sources = Object.values(/** @type {Session} */ (this).task.connections);
    const read = session.model.outputs.some((port) => sources.includes(`${name}.${port.name}`));
    return read ? this.leave(name, given).then(() => []) : session.run(this.#inputs(name, given));
  }

  /** @param {string} name @param {Input[]} given */
  #inputs(name, [...rest]) {
    return this.model.programs[name].inputs.map((port) => {
      const source = /** @type {Session} */ (this).task.connections[`${name}.${port.name}`];
      return /** @type {Input} */ (source ? this.#held.get(source) : rest.shift());
    });
  }

  /** As `submit`, but it leaves the results on the GPU, and gives their buffers. @param {string} name @param {Input[]} given */
  async leave(name, given) {
    const session = this.program(name);
    const { outputs } = session.model;
    // They have buffers of their own, which a benchmark or a verification leaves alone.
    const { COPY_SRC, COPY_DST } = GPUBufferUsage;
    const targets = outputs.map(({ length, maxLength = length, ...port }) => {
      const key = `${name}.${port.name}`;
      const { gpu } = engineOf(session.model);
      const buffer = this.#held.get(key) ?? gpu.buffer(maxLength * 4, COPY_SRC | COPY_DST);
      this.#held.set(key, buffer);
      return buffer;
    });
    await session.run(this.#inputs(name, given), targets);
    return targets;
  }

  /**
   * Close a loop: whatever is connected to the `earlier` tensor now reads this `result`.
   * @param {string} result @param {string} earlier
   */
  carry(result, earlier) {
    const { gpu } = engineOf(this.program(result.split(".")[0]).model);
    const [from, to] = [result, earlier].map(
      (key) => /** @type {GPUBuffer} */ (this.#held.get(key)),
    );
    const commands = gpu.device.createCommandEncoder();
    commands.copyBufferToBuffer(from, 0, to, 0, from.size);
    gpu.device.queue.submit([commands.finish()]);
  }

  /** Read back floats of a fixed shape that `submit` left on the GPU. @param {string} name @param {string} output */
  async fetch(name, output) {
    const { model } = this.program(name);
    const buffer = /** @type {GPUBuffer} */ (this.#held.get(`${name}.${output}`));
    const [{ shape, length }] = model.outputs.filter((port) => port.name === output);
    const { results } = await engineOf(model).transfers.submit(() => {}, [[buffer, 0, 4 * length]]);
    return Object.assign(new Float32Array(results[0]), { shape: [...shape] });
  }

  /** @param {number} label */
  nameOf(label) {
    return this.model.labels[label] ?? `class ${label}`;
  }

  /**
   * With `outputs`, the results go to those buffers, and none is returned.
   * @param {Input[]} inputs @param {readonly GpuTensor[]} [outputs] @returns {Promise<Result[]>}
   */
  async run(inputs, outputs) {
    const { model } = this;
    const { signal, onRun } = this.call;
    signal?.throwIfAborted();
    // What prepared the inputs is not part of the time.
    if (onRun) await model.device?.queue.onSubmittedWorkDone();
    const start = performance.now();
    const results = outputs
      ? await model.run(inputs, { outputs }).then(() => [])
      : await model.run(inputs);
    onRun?.({ inputs, milliseconds: performance.now() - start });
    return results;
  }
}
