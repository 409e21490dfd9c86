// What the browser keeps of each bundle for later visits: a cache of its files, by their digests.

/** @import * as Api from "../wgtorch.js" */
/** @import { Manifest } from "./format.js" */

export const MANIFEST = "bundle.json";
const PREFIX = "wgtorch ";

/** A bundle's address, which ends with a slash. @param {Api.Source} [source] */
export function folderOf(source) {
  // Bundlers take `new URL(path, import.meta.url)` for an asset that they must include.
  const here = import.meta.url;
  const page = globalThis.document?.baseURI ?? globalThis.location?.href;
  const given = Object(source).url ?? source;
  const folder = source === undefined ? new URL("..", here) : new URL(given, page);
  if (!folder.pathname.endsWith("/")) folder.pathname += "/";
  return new URL(".", folder).href;
}

/** Nothing here rejects: a store that is full or forbidden costs only time. */
export class Store {
  #folder;
  /** The files that it could not keep. @type {Set<string>} */
  #refused = new Set();

  /** @param {string} folder @param {boolean} enabled */
  constructor(folder, enabled) {
    this.#folder = folder;
    this.enabled = enabled;
  }

  /** @param {string} key */
  async get(key) {
    // This makes no cache, so a wrong address leaves nothing behind.
    const cacheName = PREFIX + this.#folder;
    return this.enabled
      ? quietly(() => caches.match(this.#folder + key, { cacheName }))
      : undefined;
  }

  /** @param {string} key @param {Uint8Array<ArrayBuffer>} bytes */
  async put(key, bytes) {
    const headers = { "Content-Length": `${bytes.length}` };
    // Given an array, a response would hold a copy until it is collected.
    const body = new ReadableStream({
      start(stream) {
        stream.enqueue(bytes);
        stream.close();
      },
    });
    const kept = await this.#change(async (cache) => {
      await cache.put(this.#folder + key, new Response(body, { headers }));
      return true;
    });
    this.#refused[kept ? "delete" : "add"](key);
  }

  /**
   * Keep this manifest, and drop the files that it does not list. If its own did not all fit, the
   * earlier version stays, since that one works offline.
   * @param {Manifest} manifest
   */
  async adopt(manifest) {
    if (this.#refused.size) return;
    await this.put(MANIFEST, new TextEncoder().encode(JSON.stringify(manifest)));
    if (this.#refused.size) return;
    await this.#change(async (cache) => {
      const keys = [MANIFEST, ...Object.values(manifest.files)];
      const listed = new Set(keys.map((key) => this.#folder + key));
      const old = (await cache.keys()).filter(({ url }) => !listed.has(url));
      await Promise.all(old.map((request) => cache.delete(request)));
    });
  }

  /** @param {(cache: Cache) => Promise<unknown>} work */
  async #change(work) {
    return this.enabled && quietly(async () => work(await caches.open(PREFIX + this.#folder)));
  }
}

/** @template T @param {() => Promise<T>} work */
async function quietly(work) {
  try {
    return await work();
  } catch {
    return undefined;
  }
}

/** @type {typeof Api.listStored} */
export const listStored = async () => {
  const names = (await quietly(() => caches.keys())) ?? [];
  const models = names
    .filter((name) => name.startsWith(PREFIX))
    .map(async (name) => {
      const url = name.slice(PREFIX.length);
      const cache = await caches.open(name);
      const sizes = (await cache.matchAll()).map(({ headers }) => headers.get("Content-Length"));
      const manifest = await (await cache.match(url + MANIFEST))?.json();
      const bytes = sizes.reduce((sum, size) => sum + Number(size), 0);
      return { url, name: manifest?.name ?? null, bytes };
    });
  return Promise.all(models);
};

/** @type {typeof Api.deleteStored} */
export const deleteStored = async (folder) =>
  (await quietly(() => caches.delete(PREFIX + folderOf(folder)))) ?? false;
