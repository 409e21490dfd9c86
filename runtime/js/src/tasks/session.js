// A loaded model, as a task uses it.

/** @import { Tokenizer } from "@huggingface/tokenizers" */
/** @import { Generator } from "../../generate.js" */
/** @import { CallOptions } from "../../pipeline.js" */
/** @import { GpuTensor, Input, Model, Shaped } from "../../wgtorch.js" */
/** @import { File, Task } from "../format.js" */
/** @typedef {Shaped<Float32Array | Int32Array>} Result */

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

  /**
   * `read` gives the contents of a file that the task names.
   * @param {Task & Settings} task
   * @param {{model: Model, generator?: Generator, read: (file: File) => Uint8Array}} loaded
   */
  constructor(task, { model, generator, read }) {
    this.task = task;
    this.model = model;
    this.generator = generator;
    this.read = read;
  }

  /** What `make` gave the first time. @template T @param {(session: Session) => T} make @returns {T} */
  kept(make) {
    if (!this.#kept.has(make)) this.#kept.set(make, make(this));
    return this.#kept.get(make);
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
    if (onRun) await model.device.queue.onSubmittedWorkDone();
    const start = performance.now();
    const results = outputs
      ? await model.run(inputs, { outputs }).then(() => [])
      : await model.run(inputs);
    onRun?.({ inputs, milliseconds: performance.now() - start });
    return results;
  }
}
