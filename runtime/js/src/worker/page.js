// The page's side of a worker: objects that look like those in it, and pass their calls on.

/** @import * as Api from "../../worker.js" */
/** @import { Source } from "../../wgtorch.js" */
/** @typedef {{data: object, methods: string[], parts: Record<string, Described>}} Described */

import { imported, need, WgtorchError } from "../errors.js";
import { folderOf } from "../store.js";
import { loadPicture } from "../tasks/inputs/image_files.js";
import { KIND, pack, post, unpack } from "./messages.js";

/** These give their stream at once, where other methods give a promise. */
const STREAMING = ["generate", "complete", "chat"];
/** Pictures that `postMessage` cannot copy. */
const DRAWN = ["Element", "OffscreenCanvas"];
/** @type {WeakMap<object, [Remote, string[]]>} */
const places = new WeakMap();

/** @type {typeof Api.load} */
export const load = (source, options) => open("load", source, options);

/** @type {typeof Api.loadGenerator} */
export const loadGenerator = (source, options) => open("loadGenerator", source, options);

/** @type {typeof Api.pipeline} */
export const pipeline = (source, options) => open("pipeline", source, options);

/** @type {typeof Api.verify} */
export const verify = async (model, options = {}) => {
  const place = places.get(model);
  need(place, "Expected a model that is in a worker.");
  return place[0].ask(place[1], "verify", [options]);
};

/** @param {string} method @param {Source | undefined} source @param {Api.WorkerOptions} options */
async function open(method, source, options = {}) {
  need(globalThis.Worker, "There are no workers here.", "unsupported");
  need(!("device" in options && options.device), "A device cannot be shared with a worker.");
  const folder = folderOf(source);
  const remote = new Remote(method === "pipeline");
  const fetcher = options.fetch && lend(options.fetch);
  try {
    const fetch = fetcher && { [KIND]: "fetch", port: fetcher };
    const loading = new Call(remote, [], method, [folder, { ...options, fetch }], fetcher);
    remote.mirror(await loading.only());
    return remote.root;
  } catch (error) {
    remote.destroy();
    throw error;
  }
}

/** A port on which the worker can call it. @param {NonNullable<Api.WorkerOptions["fetch"]>} fetch */
function lend(fetch) {
  const { port1, port2 } = new MessageChannel();
  port1.onmessage = async ({ data: [url, init], ports: [port] }) => {
    try {
      const response = await fetch(url, init);
      const body = await response.arrayBuffer();
      port.postMessage({ body, status: response.status }, [body]);
    } catch (error) {
      port.postMessage({ message: /** @type {Error} */ (error).message });
    }
  };
  return port2;
}

/** A worker, and the page's copy of what it has loaded. */
class Remote {
  worker = new Worker(new URL("./thread.js", import.meta.url), { type: "module" });
  ended = new AbortController();
  /** @type {any} */
  root;

  /** @param {boolean} isPipeline */
  constructor(isPipeline) {
    /** @param {unknown} given @param {object} options */
    const answer = async (given, options = {}) =>
      this.ask([], null, [await sendable(given, this.root.task), options]);
    this.root = isPipeline ? answer : {};
    this.worker.onerror = ({ message = "its script could not be downloaded" }) =>
      this.destroy(new WgtorchError("download", `The worker failed: ${message}.`));
  }

  /** @param {string[]} path @param {string | null} method @param {unknown[]} args */
  async ask(path, method, args) {
    return new Call(this, path, method, args).only();
  }

  /** @param {Described} described @param {any} copy @param {string[]} path */
  mirror({ data, methods, parts }, copy = this.root, path = []) {
    Object.assign(copy, data);
    for (const [key, part] of Object.entries(parts)) {
      copy[key] = {};
      this.mirror(part, copy[key], [...path, key]);
    }
    places.set(copy, [this, path]);
    for (const name of methods) {
      copy[name] = (/** @type {unknown[]} */ ...args) => {
        if (name === "destroy") return this.destroy();
        if (STREAMING.includes(name)) return new Call(this, path, name, args).stream();
        return this.ask(path, name, args);
      };
    }
    if (!methods.includes("run")) return;
    Object.defineProperty(copy, "optimised", { get: () => this.ask(path, "optimised", []) });
  }

  destroy(reason = new WgtorchError("usage", "The model has been destroyed.")) {
    this.worker.terminate();
    this.ended.abort(reason);
  }
}

class Call {
  /** Those who wait for the next replies. @type {((reply: any) => void)[]} */
  #waiting = [];
  /** @type {Function[]} */
  #callbacks = [];
  #pictures = 0;
  /** @type {AbortSignal | undefined} */
  #signal;
  #closed = new AbortController();
  #port;
  #remote;

  /**
   * @param {Remote} remote @param {string[]} path @param {string | null} method
   * @param {unknown[]} args @param {MessagePort} [lent]
   */
  constructor(remote, path, method, args, lent) {
    const { port1, port2 } = new MessageChannel();
    this.#port = port1;
    this.#remote = remote;
    const packed = pack(args, (each) => this.#standIn(each));
    const ended = remote.ended.signal;
    ended.throwIfAborted();
    post(remote.worker, { path, method, args: packed }, lent ? [port2, lent] : [port2]);
    port1.onmessage = ({ data }) => this.#hear(unpack(data));
    const until = { signal: this.#closed.signal };
    ended.addEventListener(
      "abort",
      () => this.#close({ failed: true, error: ended.reason }),
      until,
    );
    this.#signal?.addEventListener("abort", () => port1.postMessage("abort"), until);
    if (this.#signal?.aborted) port1.postMessage("abort");
  }

  /** The value of a call that does not stream. */
  async only() {
    try {
      return (await this.#reply()).value;
    } finally {
      this.#close();
    }
  }

  /** It has the properties of the stream in the worker, as they were at the latest step. */
  stream() {
    const started = this.#reply();
    // A failure is heard at the first step.
    started.then((reply) => Object.assign(stream, reply.stream?.data)).catch(() => {});
    /** @param {"next" | "piece" | "finish" | "return"} step */
    const take = async (step) => {
      let result = { done: true };
      try {
        if (!this.#closed.signal.aborted) await started;
        if (step !== "return") this.#remote.ended.signal.throwIfAborted();
        if (this.#closed.signal.aborted) return result;
        this.#port.postMessage(step);
        const reply = await this.#reply();
        Object.assign(stream, reply.stream?.data);
        result = reply.value ?? result;
        return result;
      } finally {
        if (result.done) this.#close();
      }
    };
    const pieces = {
      next: () => take("piece"),
      return: () => take("return"),
      [Symbol.asyncIterator]: () => pieces,
    };
    /** @type {any} */
    const stream = {
      pieces: () => pieces,
      finish: () => take("finish").then(() => stream),
      next: () => take("next"),
      return: () => take("return"),
      [Symbol.asyncIterator]: () => stream,
    };
    return stream;
  }

  /** @param {unknown} value */
  #standIn(value) {
    if (typeof value === "function") {
      return { [KIND]: "callback", index: this.#callbacks.push(value) - 1 };
    }
    if (DRAWN.some((name) => name in globalThis && value instanceof Object(globalThis)[name])) {
      // It follows the call, so that calls keep their order.
      const picture = this.#pictures++;
      loadPicture(/** @type {any} */ (value)).then(
        (bitmap) => post(this.#port, { picture, bitmap }, [bitmap]),
        (error) => post(this.#port, pack({ picture, error })),
      );
      return { [KIND]: "picture", picture };
    }
    if (!(value instanceof AbortSignal)) return;
    this.#signal = value;
    return { [KIND]: "signal" };
  }

  /** @param {any} message */
  #hear(message) {
    if (message.args) return this.#callbacks[message.callback](...message.args);
    const { root } = this.#remote;
    Object.assign(root, message.got);
    if (message.outcome) (root.generator ?? root).outcome = message.outcome;
    this.#waiting.shift()?.(message);
  }

  async #reply() {
    const reply = await new Promise((done) => this.#waiting.push(done));
    if (!reply.failed) return reply;
    this.#signal?.throwIfAborted();
    throw reply.error;
  }

  /** @param {object} reply For those who still wait. */
  #close(reply = {}) {
    for (const done of this.#waiting.splice(0)) done(reply);
    this.#port.close();
    this.#closed.abort();
  }
}

/**
 * A worker can neither read an element nor decode sound, so the page does that.
 * @param {any} given @param {import("../../wgtorch.js").Task} task @returns {Promise<unknown>}
 */
async function sendable(given, task) {
  if (Array.isArray(given)) return Promise.all(given.map((each) => sendable(each, task)));
  if (task.reads === "audio") {
    const { loadAudio } = await imported(import("../tasks/inputs/audio.js"));
    return { samples: await loadAudio(given, task.rate), rate: task.rate };
  }
  if (task.reads !== "image" || given instanceof Blob || typeof given === "string") return given;
  return loadPicture(given);
}
