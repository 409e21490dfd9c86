// What the timing scripts share: Node made enough like a browser to run a bundle on Dawn.

import { readFile } from "node:fs/promises";
import { createRequire, register } from "node:module";
import { resolve } from "node:path";
import { pathToFileURL } from "node:url";

// Chromium offers shader-f16 on NVIDIA's Vulkan driver only with this.
const TOGGLES = "enable-dawn-features=vulkan_enable_f16_on_nvidia";
const AS_MODULES = `export const load = (url, context, next) =>
  next(url, url.endsWith(".js") ? { ...context, format: "module" } : context);`;

/** `modules` is a node_modules with npm's `webgpu` package. Bundles are fetched from the disk. */
export function installDawn(modules, { matrixUnits = false } = {}) {
  const build = `${process.platform}-${process.platform === "darwin" ? "universal" : process.arch}`;
  const dawn = createRequire(import.meta.url)(resolve(modules, "webgpu/dist", build, "dawn.node"));
  const toggles = matrixUnits ? `${TOGGLES},allow_unsafe_apis` : TOGGLES;
  const navigator = { gpu: dawn.create([toggles]), hardwareConcurrency: 1, userAgent: "" };
  Object.defineProperty(globalThis, "navigator", { value: navigator });
  Object.assign(globalThis, dawn.globals);
  globalThis.fetch = async (url) => new Response(await readFile(new URL(url)));
  register(`data:text/javascript,${encodeURIComponent(AS_MODULES)}`);
}

export const folderUrl = (folder) => pathToFileURL(`${resolve(folder)}/`);

export const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];

/** Dawn keeps Node running, so this also ends the process. */
export function finish(result) {
  process.stdout.write(`${JSON.stringify(result)}\n`, () => process.exit());
}
