// What every view shares: the model in use, whose turn it is, and how a failure is shown.

/** @import { Generator } from "../generate.js" */
/** @import { CallOptions, Pipeline } from "../pipeline.js" */
/** @import { Bundle, Input, Model } from "../wgtorch.js" */

import { button, byId, figure, say } from "./dom.js";

/**
 * What a task's module gives the page.
 * @typedef {object} View
 * @property {() => unknown} [refresh] Answer the last input again, with the model now in use.
 * @property {(file: Blob) => unknown} [take] A file was dropped or pasted.
 */

/**
 * wgtorch/web/page.py writes it.
 * @typedef {object} Demo
 * @property {boolean} [webnn] Whether the bundle was made for WebNN too.
 * @property {string | null} module The file here that shows the task.
 * @property {Parameters<Bundle["download"]>[0] | null} sample
 * @property {Parameters<Bundle["download"]>[0][]} madeUp The start of each input, for the benchmark.
 */

/**
 * @typedef {object} Session
 * @property {Bundle} bundle
 * @property {Demo} demo
 * @property {Model} model
 * @property {Pipeline} pipeline Present if the bundle has a task.
 * @property {Generator} [generator]
 * @property {Input[]} [last] The inputs of the latest run, for the benchmark.
 */

/** @type {Record<string, string>} */
const ADVICE = {
  unsupported: "Use a recent Chrome, Edge, Firefox or Safari, with graphics acceleration on.",
  download: "Check your connection and try again. If it lasts, the site has to be uploaded again.",
  format: "The site has to be bundled and uploaded again.",
  gpu: "Close other tabs that use the GPU, and try again.",
  lost: "Close other tabs that use the GPU, and try again.",
};

export const session = /** @type {Session} */ ({});

let queue = Promise.resolve();
let waiting = 0;
const hasFailed = () => document.body.dataset.state === "failed";

/** Tasks take turns, so the camera never disturbs a benchmark. @param {() => unknown} task */
export function enqueue(task) {
  queue = queue.then(async () => void (hasFailed() || (await task()))).catch(complain);
}

/** A task that the visitor asked for. @param {() => unknown} task */
export function act(task) {
  if (hasFailed()) return;
  waiting++;
  setState("busy");
  enqueue(() => {
    dismiss();
    return task();
  });
  enqueue(() => --waiting || setState("ready"));
}

/** A button that acts, unless it is waiting. @param {HTMLElement} node @param {() => unknown} task */
export function onPress(node, task) {
  node.onclick = () => void (node.ariaDisabled === "true" || act(task));
}

/** A request that waits for its turn. Several that wait are one. @param {() => unknown} task */
export function whenFree(task) {
  let waits = false;
  return () => {
    if (waits) return;
    waits = true;
    act(() => {
      waits = false;
      return task();
    });
  };
}

/**
 * What takes a view's files. Only one that can be read ends the work under way.
 * @template T @param {(file: Blob) => Promise<T>} read @param {() => void} stop
 * @param {(contents: T, file: Blob) => unknown} use
 */
export function fileTaker(read, stop, use) {
  let offered = 0;
  let newest = 0;
  return (/** @type {Blob} */ file) => {
    const own = ++offered;
    const reading = read(file).then((contents) => {
      newest = Math.max(newest, own);
      if (newest === own) stop();
      return contents;
    });
    reading.catch(complain); // At once, and again after the work that it waits behind.
    act(async () => {
      const contents = await reading;
      if (newest === own) await use(contents, file);
    });
  };
}

/** A button that is truly disabled loses the focus. @param {"busy" | "ready" | "failed"} state */
function setState(state) {
  document.body.dataset.state = state;
  for (const each of document.querySelectorAll("[data-waits]")) {
    each.ariaDisabled = String(state !== "ready");
  }
}

/** @param {any} error */
export function complain(error) {
  if (error?.code === "lost") fail(error, "The model has stopped");
  else if (!hasFailed()) explain(error);
}

/** Nothing more can work, so the cause stays until the visitor retries. @param {any} error */
export function fail(error, heading = "The model did not load") {
  if (hasFailed()) return;
  explain(error);
  say("name", heading);
  byId("loading").hidden = true;
  setState("failed");
  dispatchEvent(new Event("failure"));
}

/** @param {any} error */
function explain(error) {
  byId("problem").hidden = false;
  say("error", error?.message ?? String(error));
  say("advice", ADVICE[error?.code] ?? "");
}

export function dismiss() {
  if (hasFailed()) return;
  byId("problem").hidden = true;
  say("error", "");
}
button("dismiss").onclick = dismiss;

/**
 * The task's answer. The time shown is that of the latest run, or of all runs of several networks.
 * @param {any} given @param {CallOptions} [options]
 */
export function ask(given, options) {
  let total = 0;
  return session.pipeline(given, {
    ...options,
    onRun({ inputs, milliseconds, program }) {
      total += milliseconds;
      say("inference", figure(program ? total : milliseconds));
      if (!program) session.last = inputs;
    },
  });
}

/** @param {string} id @param {(file: File) => unknown} take */
export function offerFiles(id, take) {
  const picker = /** @type {HTMLInputElement} */ (byId(`${id}-file`));
  picker.onchange = () => {
    if (picker.files?.[0]) take(picker.files[0]);
    picker.value = "";
  };
  button(`${id}-choose`).onclick = () => picker.click();
}
