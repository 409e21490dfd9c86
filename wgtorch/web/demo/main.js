// The demo page: it loads the model, and then only the code of that model's task.

/** @import { Backend, LoadOptions, Precision } from "../wgtorch.js" */
/** @import { Demo, View } from "./page.js" */

import { pipeline } from "../pipeline.js";
import { load, openBundle, requestDevice, WgtorchError } from "../wgtorch.js";
import { button, byId, element, fetchModule, say, size } from "./dom.js";
import { keepFields } from "./keeping.js";
import { act, complain, fail, onPress, session } from "./page.js";
import { benchmark, describe, showVerification } from "./panels.js";

const STALL_SECONDS = 3;

/** @type {GPUDevice} */
let device;
/** @type {View | undefined} */
let view;
/** @type {Backend} */
let backend = "webgpu";

async function startGpu() {
  device = await requestDevice();
  device.lost.then(({ message }) => {
    complain(new WgtorchError("lost", `The GPU was lost (${message}).`));
  });
  device.addEventListener("uncapturederror", ({ error }) => complain(error));
  const { vendor, architecture, description, isFallbackAdapter } = device.adapterInfo;
  const adapter = description || `${vendor} ${architecture}`.trim() || "this GPU";
  say("adapter", `on ${adapter}${isFallbackAdapter ? " (no GPU)" : ""}`);
}

/** WebNN, in a bundle that has it, if the visitor chose it or has no WebGPU. @param {ReturnType<typeof openBundle>} opening */
async function chooseBackend(opening) {
  const has = opening.then(
    ({ demo }) => /** @type {Demo} */ (demo)?.webnn,
    () => false,
  );
  try {
    const asked = new URLSearchParams(location.search).get("backend") === "webnn";
    if (!(asked && (await has))) return await startGpu();
  } catch (error) {
    // A lack of WebGPU is said before a failed download.
    if (!("ml" in navigator && (await has))) throw error;
  }
  backend = "webnn";
  say("adapter", "on WebNN");
}

async function start() {
  const opening = openBundle();
  await chooseBackend(opening);
  session.bundle = await opening;
  session.demo = /** @type {Demo} */ (session.bundle.demo ?? {});
  document.body.toggleAttribute("data-generates", session.bundle.generates);
  // While a bundle is being replaced, the page may meet an older release's, or one with no page.
  const shown = session.bundle.task || session.demo.module === "chatting";
  const undrawn = backend === "webnn" && session.bundle.task?.answer === "picture";
  if (undrawn) say("adapter", "on WebNN: only WebGPU can make pictures");
  const { module, sample } = shown && !undrawn ? session.demo : {};
  const loading = open();
  const [code, picture] = await Promise.all([
    module && fetchModule(`./${module}.js`),
    // The page works without it.
    sample && session.bundle.download(sample).catch(() => null),
    // Before the model, so that a backend on which it does not load can be left.
    session.demo.webnn && fetchModule("./backends.js").then((it) => it.showBackends(backend)),
    loading,
  ]).finally(() => loading); // Or it would replace the account of a failure.
  const switches = session.model.precisions.map((choice) => {
    const node = element("button", {}, choice);
    node.dataset.waits = "";
    onPress(node, async () => {
      if (choice === session.model.precision) return;
      await open(choice);
      await view?.refresh?.();
    });
    return node;
  });
  byId("precisions").replaceChildren(...switches);
  markPrecision();

  if (code) view = await code.open();
  keepFields();
  if (picture) view?.take?.(new Blob([picture]));
}

/** Load the model, keeping the one in use if that fails. @param {Precision} [precision] */
async function open(precision) {
  byId("loading").hidden = false;
  let heard = performance.now();
  let awaited = "the network";
  const watch = setInterval(() => {
    const seconds = Math.floor((performance.now() - heard) / 1000);
    say("stall", seconds < STALL_SECONDS ? "" : `Waiting for ${awaited}: ${seconds} s so far.`);
  }, 1000);
  /** @type {LoadOptions} */
  const options = {
    device,
    backend,
    precision,
    onProgress({ loaded, total, compiled, shaders }) {
      heard = performance.now();
      awaited = loaded < total ? "the network" : "the driver, which compiles the model";
      const share = ((total ? loaded / total : 1) + (shaders ? compiled / shaders : 1)) / 2;
      byId("progress").setAttribute("value", String(share));
      const parts = backend === "webnn" ? "graphs" : "shaders";
      say("progress-text", `${size(loaded)} of ${size(total)}, ${compiled} of ${shaders} ${parts}`);
    },
  };
  try {
    const loaded = await loadAsNeeded(options);
    session.model?.destroy();
    Object.assign(session, loaded, { last: undefined });
  } finally {
    clearInterval(watch);
    say("stall", "");
    byId("loading").hidden = true;
  }
  describe();
  markPrecision();
}

/** @param {LoadOptions} options */
async function loadAsNeeded(options) {
  const { bundle } = session;
  if (bundle.task) {
    const loaded = await pipeline(bundle, options);
    return { pipeline: loaded, model: loaded.model, generator: loaded.generator };
  }
  if (!bundle.generates) return { model: await load(bundle, options) };
  const generator = await (await fetchModule("../generate.js")).loadGenerator(bundle, options);
  return { model: generator.model, generator };
}

function markPrecision() {
  for (const node of byId("precisions").children) {
    node.ariaPressed = String(node.textContent === session.model.precision);
  }
}

/** One that comes while the model loads waits for it. @param {FileList | undefined} files */
function takeFile(files) {
  const file = files?.[0];
  if (file && view) view.take?.(file);
  else if (file) act(() => view?.take?.(file));
}

onPress(button("benchmark"), benchmark);
onPress(button("verify"), showVerification);
document.onpaste = (event) => takeFile(event.clipboardData?.files);
document.ondragover = (event) => {
  if (!event.dataTransfer?.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  if (event.dataTransfer?.files.length) event.preventDefault();
  document.body.classList.remove("dragging");
  takeFile(event.dataTransfer?.files);
};

say("progress-text", "Starting WebGPU");
act(() => start().catch(fail));
