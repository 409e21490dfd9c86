// Runs a model's graph on a WebNN context.

/** @import { Inputs } from "../../wgtorch.js" */
/** @import { Image } from "../format.js" */
/** @import { Arrays, Checks, Descriptor, Graph } from "./format.js" */
/** @typedef {Awaited<ReturnType<typeof build>>} Built */

import { imported, need, WgtorchError } from "../errors.js";
import { fitShapes } from "../shapes.js";
import { arrange, convert, shaped, title, unpack } from "../tensors.js";
import { Frame } from "./frame.js";
import { ARRAYS, build, named } from "./replay.js";

/** Each holds its own copy of the weights. */
const KEPT_GRAPHS = 4;

/** @param {any} value */
const isTensor = (value) => value instanceof /** @type {any} */ (globalThis).MLTensor;

export class Engine {
  closed = new AbortController();
  verifying = false;
  /** By sizes, the latest used last. @type {Map<string, Built & {given: Map<string, any>, results: any[]}>} */
  #graphs = new Map();
  /** @type {Uint8Array<ArrayBuffer>[]} */
  #arrays = [];
  /** The state, the tensors that a run writes the next one to, and its first value. @type {any[][]} */
  #state = [];
  /** @type {Promise<unknown>} */
  #last = Promise.resolve();

  /**
   * @param {any} context @param {Graph} graph
   * @param {(arrays: Arrays) => Promise<Uint8Array<ArrayBuffer>[]>} download
   * @param {(() => Promise<Checks>) | null} checks
   */
  constructor(context, graph, download, checks) {
    this.context = context;
    this.graph = graph;
    this.download = download;
    this.checks = checks;
    this.wanted = [...graph.results, ...graph.states.map(({ node }) => node), ...graph.flags];
    context.lost.then((/** @type {{message: string}} */ { message }) => {
      this.closed.abort(new WgtorchError("lost", `WebNN's context was lost (${message}).`));
    });
  }

  /** @returns {never} */
  get gpu() {
    throw new WgtorchError("unsupported", "This task needs the WebGPU backend.");
  }

  /** @param {Image} image */
  frame(image) {
    return new Frame(image, this.graph.inputs[0]);
  }

  /** @param {Uint8Array<ArrayBuffer>[]} arrays */
  async start(arrays) {
    this.#arrays = arrays;
    await this.inTurn(async () => {
      await this.graphFor(fitShapes(this.graph, []).values);
      for (const { type, shape, initial } of this.graph.states) {
        const pair = await Promise.all([0, 1].map(() => this.tensor({ dataType: type, shape })));
        this.#state.push([...pair, initial === null ? null : arrays[initial]]);
      }
    });
    // With fixed shapes, no other graph will be built.
    if (!this.graph.sizing) this.#arrays = [];
    this.reset();
  }

  /** @param {Descriptor} descriptor */
  tensor(descriptor) {
    return this.context.createTensor({ ...descriptor, readable: true, writable: true });
  }

  /** @template T @param {() => Promise<T>} work @returns {Promise<T>} */
  inTurn(work) {
    const { signal } = this.closed;
    const turn = this.#last.then(async () => {
      try {
        signal.throwIfAborted();
        const result = await work();
        signal.throwIfAborted();
        return result;
      } catch (/** @type {any} */ error) {
        signal.throwIfAborted();
        throw error instanceof WgtorchError
          ? error
          : new WgtorchError("gpu", `WebNN failed: ${error.message}`);
      }
    });
    this.#last = turn.catch(() => {});
    return turn;
  }

  claim() {
    this.closed.signal.throwIfAborted();
    need(!this.verifying, "The model cannot run while it is being verified.");
  }

  /** @param {number[]} sizes */
  async graphFor(sizes) {
    const key = `${sizes}`;
    let found = this.#graphs.get(key);
    if (!found) {
      const made = await build(this.context, this.graph, this.wanted, this.#arrays, sizes);
      found = { ...made, given: new Map(), results: [] };
    }
    this.#graphs.delete(key);
    this.#graphs.set(key, found);
    if (this.#graphs.size > KEPT_GRAPHS) {
      const [[oldest, { built, given, results }]] = this.#graphs;
      for (const each of [built, ...given.values(), ...results]) each?.destroy();
      this.#graphs.delete(oldest);
    }
    return found;
  }

  /** @param {Inputs} inputs @param {{outputs?: unknown}} [options] */
  async run(inputs, { outputs = "cpu" } = {}) {
    this.claim();
    need(
      outputs === "cpu" || outputs === "tensor",
      'On WebNN, options.outputs must be "cpu" or "tensor".',
    );
    const { graph } = this;
    const given = arrange(inputs, graph.inputs).map((input, at) => unpack(input, graph.inputs[at]));
    const fit = fitShapes(
      graph,
      given.map(({ shape }) => shape),
    );
    const sources = given.map(({ data }, at) => {
      const port = fit.inputs[at];
      if (isTensor(data)) {
        const type = port.dtype.startsWith("float") ? "float32" : "int32";
        const fits = data.dataType === type && `${data.shape}` === `${port.shape}`;
        need(fits, `Input ${title(port)} needs an MLTensor of that shape, in ${type}.`);
        return data;
      }
      // A copy, since the caller may reuse its array before this run's turn.
      const array = convert(data, port);
      return array === data ? array.slice() : array;
    });
    const results = await this.inTurn(() => this.#run(fit.values, sources, outputs === "tensor"));
    return outputs === "cpu" ? results.map((array, at) => shaped(array, fit.outputs[at])) : results;
  }

  /** @param {number[]} sizes @param {any[]} sources @param {boolean} stay */
  async #run(sizes, sources, stay) {
    const { context, graph } = this;
    const { built, inputs, outputs, given, results } = await this.graphFor(sizes);
    const all = [...sources, ...this.#state.map(([now]) => now)];
    /** @type {Record<string, any>} */
    const bound = {};
    for (const [name, descriptor] of inputs) {
      const source = all[Number(name.slice(2))];
      if (!isTensor(source)) {
        if (!given.has(name)) given.set(name, await this.tensor(descriptor));
        context.writeTensor(given.get(name), source);
      }
      bound[name] = isTensor(source) ? source : given.get(name);
    }
    const count = graph.results.length;
    const targets = await Promise.all(
      outputs.map(async (descriptor, at) => {
        if (at < count && stay) return this.tensor(descriptor);
        if (this.#state[at - count]) return this.#state[at - count][1];
        results[at] ??= await this.tensor(descriptor);
        return results[at];
      }),
    );
    const own = targets.slice(0, count);
    try {
      context.dispatch(built, bound, named(targets));
      const flags = targets.slice(count + this.#state.length);
      const [raised, arrays] = await Promise.all([this.read(flags), stay ? own : this.read(own)]);
      const fault = graph.faults.find((_, at) => raised[0][at]);
      need(!fault, `${fault}`);
      this.#state = this.#state.map(([now, next, initial]) => [next, now, initial]);
      return arrays;
    } catch (error) {
      if (stay) for (const tensor of own) tensor.destroy();
      throw error;
    }
  }

  /** @param {any[]} tensors @returns {Promise<any[]>} */
  read(tensors) {
    return Promise.all(
      tensors.map(async (each) => new ARRAYS[each.dataType](await this.context.readTensor(each))),
    );
  }

  reset() {
    this.claim();
    const clearing = this.inTurn(async () => {
      for (const [now, , initial] of this.#state) {
        const length = now.shape.reduce(
          (/** @type {number} */ a, /** @type {number} */ b) => a * b,
          4,
        );
        this.context.writeTensor(now, initial ?? new Uint8Array(length));
      }
    });
    clearing.catch(() => {}); // Only a closed context fails, which the next run reports.
  }

  /** @param {any} compare @param {any} onProgress */
  async verify(compare, onProgress) {
    return (await imported(import("./verify.js"))).verify(this, compare, onProgress);
  }

  /** @param {unknown} [reason] */
  destroy(reason = new WgtorchError("usage", "The model has been destroyed.")) {
    this.closed.abort(reason);
    this.#arrays = [];
    this.context.destroy();
  }
}
