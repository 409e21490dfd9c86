// The demo page: loading, the sources of pictures, and the order in which things happen.

/** @import { Model, Precision } from "../wgtorch.js" */
/** @import { Engine } from "../format.js" */

import { load, requestDevice } from "../wgtorch.js";
import { button, byId, element, figure, say, size } from "./dom.js";
import { benchmark, describe, showVerification } from "./panels.js";
import { Viewer } from "./viewer.js";

/** @type {GPUDevice} */
let device;
/** @type {Model} */
let model;
/** @type {Viewer | undefined} */
let viewer;
/** @type {MediaStream | undefined} */
let camera;
let queue = Promise.resolve();

/** @param {unknown} error */
function complain(error) {
  say("error", error instanceof Error ? error.message : String(error));
  stopCamera();
}

/** Tasks take turns, so the camera never disturbs a benchmark. @param {() => unknown} task */
function enqueue(task) {
  queue = queue.then(async () => void (await task())).catch(complain);
  return queue;
}

/** A task that the visitor asked for. @param {() => unknown} task */
function act(task) {
  enqueue(async () => {
    say("error", "");
    setState("busy");
    try {
      await task();
    } finally {
      setState(model ? "ready" : "failed");
    }
  });
}

/** @param {"busy" | "ready" | "failed"} state */
function setState(state) {
  document.body.dataset.state = state;
  for (const each of document.querySelectorAll("button")) each.disabled = state !== "ready";
}

/** @param {Model} model @returns {Engine} */
const engineOf = (model) => Reflect.get(model, Symbol.for("wgtorch.engine"));

async function start() {
  device = await requestDevice().finally(() => {
    byId("loading").hidden = true;
  });
  device.lost.then(({ message }) => complain(`The GPU was lost (${message}). Reload the page.`));
  device.addEventListener("uncapturederror", ({ error }) => complain(error.message));
  const { vendor, architecture, description, isFallbackAdapter } = device.adapterInfo;
  const adapter = description || `${vendor} ${architecture}`.trim() || "this GPU";
  say("adapter", `on ${adapter}${isFallbackAdapter ? " (no GPU)" : ""}`);

  await open();
  const { demo } = engineOf(model).manifest;
  if (!demo) return;
  viewer = new Viewer(model, demo);
  if (demo.sample) await show(new Blob([await engineOf(model).download(demo.sample)]));
}

/** Load the model, keeping the one in use if that fails. @param {Precision} [precision] */
async function open(precision) {
  byId("loading").hidden = false;
  const next = await load(undefined, {
    device,
    precision,
    onProgress({ loaded, total, compiled, shaders }) {
      const share = ((total ? loaded / total : 1) + (shaders ? compiled / shaders : 1)) / 2;
      byId("progress").setAttribute("value", String(share));
      say("progress-text", `${size(loaded)} of ${size(total)}, ${compiled} of ${shaders} shaders`);
    },
  }).finally(() => {
    byId("loading").hidden = true;
  });
  model?.destroy();
  model = next;
  describe(model, engineOf(model));
  const switches = model.precisions.map((choice) => {
    const node = element("button", {}, choice);
    node.ariaPressed = String(choice === model.precision);
    node.onclick = () => choice === model.precision || act(() => open(choice));
    return node;
  });
  byId("precisions").replaceChildren(...switches);
  await viewer?.update(model);
}

/** @param {ImageBitmapSource} picture */
async function show(picture) {
  await viewer?.frame.take(picture).catch((error) => {
    const what = picture instanceof File ? picture.name : "the picture";
    throw new Error(`This browser cannot read ${what} as an image: ${error.message}`);
  });
  await viewer?.update(model);
}

/** @param {FileList | null | undefined} files */
function showFile(files) {
  const file = files?.[0];
  if (!file) return;
  stopCamera();
  act(() => show(file));
}

async function startCamera() {
  const wish = { facingMode: viewer?.demo.view === "mask" ? "user" : "environment" };
  camera = await navigator.mediaDevices.getUserMedia({ video: wish }).catch((error) => {
    throw new Error(`The camera did not start: ${error.message}`);
  });
  const stream = camera;
  stream.getTracks()[0].onended = stopCamera;
  const video = document.createElement("video");
  Object.assign(video, { srcObject: stream, muted: true, playsInline: true });
  await video.play();
  say("camera", "Stop camera");

  /** When the latest frames were drawn. @type {number[]} */
  let times = [];
  const step = async () => {
    if (camera !== stream) return;
    await show(video);
    if (camera !== stream) return;
    times = [...times.slice(-15), performance.now()];
    const seconds = (times[times.length - 1] - times[0]) / 1000;
    if (seconds > 0) say("rate", figure((times.length - 1) / seconds));
    video.requestVideoFrameCallback(() => enqueue(step));
  };
  enqueue(step);
}

function stopCamera() {
  for (const track of camera?.getTracks() ?? []) track.stop();
  camera = undefined;
  say("camera", "Start camera");
  say("rate", "–");
}

const picker = /** @type {HTMLInputElement} */ (byId("file"));
picker.onchange = () => {
  showFile(picker.files);
  picker.value = "";
};
button("choose").onclick = () => picker.click();
button("camera").onclick = () => (camera ? stopCamera() : act(startCamera));
button("benchmark").onclick = () => act(() => benchmark(model));
button("verify").onclick = () => act(() => showVerification(model));
byId("slider").oninput = () => enqueue(() => viewer?.draw());
document.onpaste = (event) => showFile(event.clipboardData?.files);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  showFile(event.dataTransfer?.files);
};

say("progress-text", "Starting WebGPU");
act(start);
