// The worker's side: it loads one model, generator or pipeline, and carries out calls on it.

import { imported } from "../errors.js";
import { KIND, pack, post, unpack } from "./messages.js";

/** @type {Record<string, () => Promise<Record<string, any>>>} */
const MODULES = {
  load: () => import("../load.js"),
  loadGenerator: () => import("../generation/generator.js"),
  pipeline: () => import("../tasks/pipeline.js"),
  verify: () => import("../verify.js"),
};
/** The properties that hold objects with methods of their own. */
const PARTS = ["model", "generator", "programs"];

/** @type {any} */
let loaded;

globalThis.onmessage = ({ data: { path, method, args }, ports: [port] }) => {
  const stop = new AbortController();
  const given = unpack(args, (standIn) => revived(standIn, port, stop.signal));
  /** @type {AsyncIterator<unknown> | undefined} */
  let iterator;
  /** @type {AsyncIterator<unknown> | undefined} */
  let pieces;
  /** @type {any} */
  let stream;
  const started = reply(port, async () => {
    const result = await call(path, method, given);
    if (!result?.[Symbol.asyncIterator]) return { value: result };
    [stream, iterator] = [result, result[Symbol.asyncIterator]()];
    return { stream: describe(stream) };
  });
  port.onmessage = async ({ data: step }) => {
    if (step === "abort") return stop.abort();
    if (typeof step !== "string") return; // A picture.
    await started;
    reply(port, async () => {
      if (step === "finish") await stream?.finish();
      if (step === "piece") pieces ??= stream?.pieces();
      const source = step === "piece" ? pieces : iterator;
      const stepping = ["next", "piece"].includes(step) ? source?.next() : source?.return?.();
      return { value: (await stepping) ?? { done: true }, stream: stream && describe(stream) };
    });
  };
};

/** @param {string[]} path @param {string | null} method @param {unknown[]} args */
async function call(path, method, args) {
  const target = path.reduce((object, key) => object[key], loaded);
  if (method === "optimised") return target.optimised;
  if (!method) return target(...args);
  if (!(method in MODULES)) return target[method](...args);
  const work = (await imported(MODULES[method]()))[method];
  if (loaded) return work(target, ...args);
  loaded = await work(...args);
  return describe(loaded);
}

/**
 * Each reply brings the properties that change: a generator's outcome, and a pipeline's getters.
 * @param {MessagePort} port @param {() => Promise<object>} work
 */
async function reply(port, work) {
  /** @param {object} message */
  const send = (message) => {
    const outcome = (loaded?.generator ?? loaded)?.outcome;
    const properties = Object.entries(Object.getOwnPropertyDescriptors(loaded ?? {}));
    const got = properties.filter(([, { get }]) => get).map(([key]) => [key, loaded[key]]);
    post(port, pack({ ...message, outcome, got: Object.fromEntries(got) }));
  };
  try {
    send(await work());
  } catch (error) {
    send({ failed: true, error });
  }
}

/** @param {any} standIn @param {MessagePort} port @param {AbortSignal} signal */
function revived(standIn, port, signal) {
  if (standIn[KIND] === "signal") return signal;
  if (standIn[KIND] === "picture") return arriving(standIn.picture, port);
  if (standIn[KIND] === "callback") {
    return (/** @type {unknown[]} */ ...args) =>
      post(port, pack({ callback: standIn.index, args }));
  }
  // The page's own `fetch` option. It knows the credentials, so it makes the requests.
  return (/** @type {string} */ url, /** @type {RequestInit} */ { signal: _, ...init }) =>
    new Promise((resolve, reject) => {
      const { port1, port2 } = new MessageChannel();
      port1.onmessage = ({ data: { body, status, message } }) => {
        if (status) resolve(new Response(body, { status }));
        else reject(new Error(message));
        port1.close();
      };
      standIn.port.postMessage([url, init], [port2]);
    });
}

/** A bitmap that the page is still making. @param {number} picture @param {MessagePort} port */
function arriving(picture, port) {
  const bitmap = new Promise((resolve, reject) => {
    port.addEventListener("message", ({ data }) => {
      if (data.picture !== picture) return;
      if (data.error) reject(unpack(data.error));
      else resolve(data.bitmap);
    });
  });
  bitmap.catch(() => {}); // A request that is refused never reads it.
  return bitmap;
}

/** An object's data, the names of its methods, and the same of its parts. @param {any} object */
function describe(object) {
  const described = /** @type {Record<string, any>} */ ({ data: {}, methods: [], parts: {} });
  const own = Object.getPrototypeOf(object);
  const inherited = own === Object.prototype || typeof object === "function" ? {} : own;
  for (const key of [...Object.keys(object), ...Object.getOwnPropertyNames(inherited)]) {
    const value = object[key];
    if (["constructor", "device", "optimised"].includes(key)) continue;
    if (typeof value === "function") described.methods.push(key);
    else if (value && (PARTS.includes(key) || value.run)) described.parts[key] = describe(value);
    else described.data[key] = value;
  }
  return described;
}
