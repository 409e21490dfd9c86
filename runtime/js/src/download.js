// A bundle's manifest, and its files, each checked against its size and digest.

/** @import * as Api from "../wgtorch.js" */
/** @import { File, Manifest } from "./format.js" */
/** @typedef {(file: File) => Promise<Uint8Array<ArrayBuffer>>} Download */
/** @typedef {{signal?: AbortSignal, onBytes?: (count: number) => void}} Watching */

import { need, WgtorchError } from "./errors.js";

const VERSIONS = [1, 2];

/** @param {Api.Source} [source] @param {Api.LoadOptions} [options] */
export async function openBundle(source, { signal } = {}) {
  if (source instanceof Bundle) return source;
  // Bundlers take `new URL(path, import.meta.url)` for an asset that they must include.
  const here = import.meta.url;
  const page = globalThis.document?.baseURI ?? globalThis.location?.href;
  const folder = source === undefined ? new URL("..", here) : new URL(`${source}`, page);
  if (!folder.pathname.endsWith("/")) folder.pathname += "/";
  const url = new URL("bundle.json", folder);
  return new Bundle(folder, manifestOf(url, await fetchBytes(url, "no-cache", { signal })));
}

/** @implements {Api.Bundle} */
export class Bundle {
  /** @param {URL} folder @param {Manifest} manifest */
  constructor(folder, manifest) {
    this.url = folder.href;
    this.manifest = manifest;
    this.name = manifest.name;
    this.task = manifest.task ?? null;
    this.generates = Boolean(manifest.generation);
    this.demo = manifest.demo;
  }

  /** @param {File} file @param {Watching} [watching] */
  download(file, { signal, onBytes } = {}) {
    // The browser's cache may hold a bad copy, which would fail on every visit.
    return this.#checked(file, "default", { signal, onBytes }).catch(() =>
      this.#checked(file, "reload", { signal }),
    );
  }

  /** @param {File} file @param {RequestCache} cache @param {Watching} watching */
  async #checked({ path, size, sha256 }, cache, watching) {
    const url = new URL(path, this.url);
    const bytes = await fetchBytes(url, cache, watching);
    const state = bytes.length < size ? "is truncated" : "is not the bundle's file";
    need(bytes.length === size, `${url} ${state}: ${bytes.length} bytes, not ${size}.`, "download");
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
    const hex = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
    need(hex === sha256, `${url} is corrupt: its SHA-256 is not the bundle's.`, "download");
    return bytes;
  }
}

/** @param {URL} url @param {Uint8Array} bytes @returns {Manifest} */
function manifestOf(url, bytes) {
  let manifest;
  try {
    manifest = parse(bytes);
  } catch {
    // Reported below: many hosts answer a wrong path with HTML.
  }
  need(manifest?.format === "wgtorch-bundle", `${url} is not a whole wgtorch bundle.`, "format");
  const { version } = manifest;
  const versions = `${url} has version ${version}, and this player reads ${VERSIONS.join(" and ")}`;
  need(VERSIONS.includes(version), `${versions}: use the bundle's own wgtorch.js.`, "format");
  return manifest;
}

/** @param {URL} url @param {RequestCache} cache @param {Watching} watching */
async function fetchBytes(url, cache, { signal, onBytes }) {
  /** @param {Error} error @returns {never} */
  const fail = (error) => {
    signal?.throwIfAborted();
    throw new WgtorchError("download", `Could not download ${url}: ${error.message}.`);
  };
  const response = await fetch(url, { cache, signal }).catch(fail);
  if (!response.ok || !response.body) return fail(new Error(`HTTP ${response.status}`));
  const reader = response.body.getReader();
  const chunks = [];
  for (;;) {
    const { value } = await reader.read().catch(fail);
    if (!value) break;
    chunks.push(value);
    onBytes?.(value.length);
  }
  const bytes = new Uint8Array(chunks.reduce((sum, chunk) => sum + chunk.length, 0));
  let offset = 0;
  for (const chunk of chunks) {
    bytes.set(chunk, offset);
    offset += chunk.length;
  }
  return bytes;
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
