// A bundle's manifest, and its files, each checked against its size and digest.

/** @import * as Api from "../wgtorch.js" */
/** @import { File, Manifest } from "./format.js" */
/** @typedef {(file: File) => Promise<Uint8Array<ArrayBuffer>>} Download */

/**
 * @typedef {object} Wishes
 * @property {AbortSignal} [signal]
 * @property {(count: number) => void} [onBytes] Its counts add up to the file's size.
 * @property {Uint8Array<ArrayBuffer>} [into] Memory for the contents.
 * @property {boolean} [keep] Whether to store it.
 */

import { need, WgtorchError } from "./errors.js";
import { folderOf, MANIFEST, Store } from "./store.js";

const VERSIONS = [1, 2, 3];
/** A connection that never answers is as good as none, where there is a stored copy. */
const PATIENCE_MS = 5000;
const PIECE_BYTES = 2 ** 17;

/** @param {Api.Source} [source] @param {Api.LoadOptions} [options] */
export async function openBundle(source, options = {}) {
  if (source instanceof Bundle) return source;
  const bundle = new Bundle(folderOf(source), options);
  await bundle.readManifest(options.signal);
  return bundle;
}

/** @implements {Api.Bundle} */
export class Bundle {
  manifest = /** @type {Manifest} */ ({});
  name = "";
  /** @type {Api.Task | null} */
  task = null;
  generates = false;
  /** @type {unknown} */
  demo;
  offline = false;
  #fetch;
  #store;

  /** @param {string} url @param {Api.LoadOptions} options */
  constructor(url, { fetch: own, store = true }) {
    this.url = url;
    this.#fetch = own;
    this.#store = new Store(url, store);
  }

  /** The host's, so that an update is seen at once, or else the stored one. @param {AbortSignal} [signal] */
  async readManifest(signal) {
    const url = this.url + MANIFEST;
    const stored = this.#store.get(MANIFEST);
    const asking = this.#request(url, { cache: "no-cache", signal });
    /** @type {ReturnType<typeof setTimeout> | undefined} */
    let timer;
    /** @type {Promise<Response>} */
    const patience = new Promise((done) => {
      timer = setTimeout(() => stored.then((copy) => copy && done(copy)), PATIENCE_MS);
    });
    const response = await Promise.race([asking, patience])
      .catch(async (error) => {
        // A host that refuses is not overruled.
        const copy = !signal?.aborted && !(error.cause < 500) && (await stored);
        if (copy) return copy;
        throw error;
      })
      .finally(() => clearTimeout(timer));
    const manifest = manifestOf(url, await response.text().catch(failure(url, signal)));
    const { name, task = null, generation, demo } = manifest;
    const offline = response === (await stored);
    Object.assign(this, { manifest, name, task, demo, offline, generates: Boolean(generation) });
  }

  /** From now on it works offline. Until now, the version that was stored before did. */
  markLoaded() {
    return this.#store.adopt(this.manifest);
  }

  /** From the store, or else from the host. @param {File} file @param {Wishes} [wishes] */
  async download(file, { signal, onBytes, into, keep = true } = {}) {
    const url = new URL(file.path, this.url).href;
    const arrival = new Arrival(file, into, onBytes);
    // A download that was cut left the start of the file.
    const stored = await this.#store.get(file.sha256);
    if (stored) await arrival.read(stored).catch(() => arrival.restart());
    signal?.throwIfAborted();
    if (arrival.length >= file.size && !(await arrival.problem())) return arrival.bytes;

    /** @param {RequestCache} cache */
    const attempt = async (cache) => {
      if (arrival.length >= file.size) arrival.restart();
      const headers = arrival.length ? { Range: `bytes=${arrival.length}-` } : undefined;
      const response = await this.#request(url, { cache, signal, headers }).catch((error) => {
        if (error.cause === 416) arrival.restart();
        throw error;
      });
      if (response.status !== 206) arrival.restart();
      await arrival.read(response).catch(failure(url, signal));
      const problem = await arrival.problem();
      if (problem) arrival.restart();
      need(!problem, `${url} ${problem}.`, "download");
    };
    try {
      // The browser's own cache may hold a bad copy, which would fail on every visit.
      await attempt("default").catch(() => attempt("reload"));
      return arrival.bytes;
    } finally {
      const start = arrival.bytes.subarray(0, arrival.length);
      if (keep && start.length) await this.#store.put(file.sha256, start);
    }
  }

  /** An error's `cause` is the status, if the host answered. @param {string} url @param {RequestInit} init */
  async #request(url, init) {
    init.signal?.throwIfAborted();
    const ask = this.#fetch ?? fetch;
    const response = await (async () => ask(url, init))().catch(failure(url, init.signal));
    if (response.ok) return response;
    const error = new WgtorchError(
      "download",
      `Could not download ${url}: HTTP ${response.status}.`,
    );
    throw Object.assign(error, { cause: response.status });
  }
}

/** As much of a file as has arrived. */
class Arrival {
  length = 0;
  #counted = 0;

  /** @param {File} file @param {Wishes["into"]} into @param {Wishes["onBytes"]} onBytes */
  constructor(file, into, onBytes) {
    this.file = file;
    this.bytes = into?.subarray(0, file.size) ?? new Uint8Array(file.size);
    this.onBytes = onBytes;
  }

  restart() {
    this.length = 0;
  }

  /** Append a body. @param {Response} response */
  async read(response) {
    const { size } = this.file;
    const reader = response.body && readerOf(response.body);
    let piece = new Uint8Array(Math.min(size + 1, PIECE_BYTES));
    while (reader && this.length <= size) {
      const { value, done } = await reader.read(piece);
      if (done) return;
      this.bytes.set(value.subarray(0, size - this.length), this.length);
      this.length += value.length;
      // Reading into memory takes it away, and gives it back as the value's.
      if (!piece.length) piece = new Uint8Array(value.buffer);
      const news = Math.min(this.length, size) - this.#counted;
      if (news <= 0) continue;
      this.#counted += news;
      this.onBytes?.(news);
    }
    await reader?.cancel();
  }

  /** Why it is not the file, if it is not. */
  async problem() {
    const { size, sha256 } = this.file;
    if (this.length < size) return `is truncated: ${this.length} bytes, not ${size}`;
    if (this.length > size) return `is not the bundle's file: it has more than ${size} bytes`;
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", this.bytes));
    const hex = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
    return hex === sha256 ? "" : "is corrupt: its SHA-256 is not the bundle's";
  }
}

/**
 * The default reader makes new memory for each piece, and hundreds of megabytes of it can wait for
 * the collector. Not every stream offers the other kind.
 * @param {ReadableStream} body
 */
function readerOf(body) {
  try {
    return body.getReader({ mode: "byob" });
  } catch {
    return body.getReader();
  }
}

/** @param {string} url @param {AbortSignal | null} [signal] @returns {(error: Error) => never} */
const failure = (url, signal) => (error) => {
  signal?.throwIfAborted();
  throw new WgtorchError("download", `Could not download ${url}: ${error.message}.`);
};

/** @param {string} url @param {string} text @returns {Manifest} */
function manifestOf(url, text) {
  let manifest;
  try {
    manifest = JSON.parse(text);
  } catch {
    // Reported below: many hosts answer a wrong path with HTML.
  }
  need(manifest?.format === "wgtorch-bundle", `${url} is not a whole wgtorch bundle.`, "format");
  const { version, wgtorch = "of a later release" } = manifest;
  const versions = `${url} has version ${version}, and this player reads 1 to ${VERSIONS.at(-1)}`;
  const remedy = `it needs wgtorch ${wgtorch}, as in the bundle's own wgtorch.js`;
  need(VERSIONS.includes(version), `${versions}: ${remedy}.`, "format");
  return manifest;
}

/** @param {Uint8Array} bytes */
export const parse = (bytes) => JSON.parse(new TextDecoder().decode(bytes));

/**
 * As `Promise.all(items.map(work))`, with at most so many under way.
 * @template T, R @param {T[]} items @param {number} lanes
 * @param {(item: T, index: number) => Promise<R>} work
 */
export async function inLanes(items, lanes, work) {
  /** @type {R[]} */
  const results = [];
  const entries = items.entries();
  const lane = async () => {
    for (const [index, item] of entries) results[index] = await work(item, index);
  };
  await Promise.all(Array.from({ length: lanes }, lane));
  return results;
}
