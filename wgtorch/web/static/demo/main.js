// The demo page: it loads the model, and then only the code of that model's task.

/** @import { Demo } from "../format.js" */
/** @import { LoadOptions, Precision } from "../wgtorch.js" */
/** @import { View } from "./page.js" */

import { load, requestDevice, WgtorchError } from "../wgtorch.js";
import { button, byId, element, fetchModule, say, size } from "./dom.js";
import { act, complain, engineOf, fail, onPress, session } from "./page.js";
import { benchmark, describe, showVerification } from "./panels.js";

/** @type {GPUDevice} */
let device;
/** @type {View | undefined} */
let view;

async function start() {
  device = await requestDevice();
  device.lost.then(({ message }) => {
    complain(new WgtorchError("lost", `The GPU was lost (${message}).`));
  });
  device.addEventListener("uncapturederror", ({ error }) => complain(error));
  const { vendor, architecture, description, isFallbackAdapter } = device.adapterInfo;
  const adapter = description || `${vendor} ${architecture}`.trim() || "this GPU";
  say("adapter", `on ${adapter}${isFallbackAdapter ? " (no GPU)" : ""}`);

  await open();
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

  const { module, sample } = session.demo;
  view = module ? await (await fetchModule(`./${module}.js`)).open() : undefined;
  if (sample) view?.take?.(new Blob([await engineOf(session.model).download(sample)]));
}

/** Load the model, keeping the one in use if that fails. @param {Precision} [precision] */
async function open(precision) {
  byId("loading").hidden = false;
  /** @type {LoadOptions} */
  const options = {
    device,
    precision,
    onProgress({ loaded, total, compiled, shaders }) {
      const share = ((total ? loaded / total : 1) + (shaders ? compiled / shaders : 1)) / 2;
      byId("progress").setAttribute("value", String(share));
      say("progress-text", `${size(loaded)} of ${size(total)}, ${compiled} of ${shaders} shaders`);
    },
  };
  try {
    const generates = "generates" in document.body.dataset;
    const generator = generates
      ? await (await fetchModule("../generate.js")).loadGenerator(undefined, options)
      : undefined;
    const model = generator?.model ?? (await load(undefined, options));
    session.model?.destroy();
    const demo = /** @type {Demo} */ (engineOf(model).manifest.demo);
    Object.assign(session, { model, generator, demo });
  } finally {
    byId("loading").hidden = true;
  }
  describe();
  markPrecision();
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
