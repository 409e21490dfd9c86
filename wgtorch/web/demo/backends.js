// The card of a bundle that was made for WebNN too: what this device offers, and how fast each is.

/** @import { Backend } from "../wgtorch.js" */

import { load } from "../wgtorch.js";
import { byId, element } from "./dom.js";
import { onPress, session } from "./page.js";
import { madeUpInputs, summarise, timeRuns } from "./panels.js";

/** @type {[Backend, string, () => Promise<string>][]} */
const BACKENDS = [
  [
    "webgpu",
    "WebGPU",
    async () => {
      const adapter = await navigator.gpu?.requestAdapter();
      if (!adapter) throw new Error("this browser offers no GPU");
      return adapter.info.description || adapter.info.vendor || "A GPU";
    },
  ],
  [
    "webnn",
    "WebNN",
    async () => {
      const context = await /** @type {any} */ (navigator).ml?.createContext();
      if (!context) throw new Error("this browser does not offer it");
      context.destroy();
      return context.accelerated === false ? "The CPU" : "The device that the browser chooses";
    },
  ],
];

/** Switching loads the page again, since its views are made for one backend. @param {Backend} chosen */
export async function showBackends(chosen) {
  const rows = BACKENDS.map(async ([backend, title, offer]) => {
    const note = element("span", { className: "note" });
    const choose = /** @type {HTMLButtonElement} */ (
      element("button", { className: "small" }, title)
    );
    choose.ariaPressed = String(backend === chosen);
    choose.onclick = () => backend === chosen || location.assign(`?backend=${backend}`);
    note.textContent = await offer().catch((error) => {
      choose.disabled = true;
      return `${title} is not available: ${error.message}.`;
    });
    if (backend === chosen) note.append(" (in use)");
    return { backend, choose, note };
  });
  const all = await Promise.all(rows);
  const compare = element("button", { className: "small" }, "Benchmark each");
  compare.dataset.waits = "";
  compare.ariaDisabled = "true";
  onPress(compare, async () => {
    for (const { backend, note } of all.filter(({ choose }) => !choose.disabled)) {
      note.textContent = "Running…";
      note.textContent = await time(backend).catch((error) => error.message);
    }
  });
  const card = element(
    "section",
    { className: "card" },
    element("div", { className: "heading" }, element("h2", {}, "Backends"), compare),
    ...all.map(({ choose, note }) => element("p", {}, choose, " ", note)),
  );
  card.id = "backends";
  byId("verification").before(card);
}

/** From arrays to arrays, which is the same work on both. @param {Backend} backend */
async function time(backend) {
  const { precision } = session.model;
  const model = await load(session.bundle, { backend, precision, quickStart: false });
  try {
    const inputs = await madeUpInputs();
    await model.run(inputs);
    return summarise(await timeRuns(() => model.run(inputs)), "made-up inputs").text;
  } finally {
    model.destroy();
  }
}
