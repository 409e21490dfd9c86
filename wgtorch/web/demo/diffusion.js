// The view of Stable Diffusion: a prompt, and its picture as it comes out of the noise.

/** @import { View } from "./page.js" */

import { addSave, button, byId, element, say } from "./dom.js";
import { addField } from "./fields.js";
import { ask, session } from "./page.js";
import { pngOf } from "./png.js";
import { offerRun } from "./running.js";

/** @returns {View} */
export function open() {
  const { task } = /** @type {{task: any}} */ (session.pipeline);
  const text = /** @type {HTMLTextAreaElement} */ (byId("text"));
  const negative = addField("reader", "negative", "What to avoid");
  if (task.distilled) negative.parentElement?.remove();
  const numbers = ["Steps", "Guidance", "Seed"].map((name) => {
    const key = name.toLowerCase();
    const field = addField("reader", key, name);
    return Object.assign(field, { inputMode: "decimal", placeholder: task[key] ?? "Any" });
  });
  const canvas = Object.assign(document.createElement("canvas"), { id: "made", hidden: true });
  const form = element("div", { className: "form" }, ...byId("reader").children);
  byId("reader").append(form, element("div", { className: "stage" }, canvas));
  byId("reader").classList.add("painting");
  const offer = addSave(button("read"));

  /** @param {ImageData} picture */
  function show(picture) {
    Object.assign(canvas, { width: picture.width, height: picture.height, hidden: false });
    canvas.getContext("2d")?.putImageData(picture, 0, 0);
  }

  /** @param {AbortSignal} signal */
  async function paint(signal) {
    const [steps, guidance, seed = Math.floor(Math.random() * 1e9)] = numbers.map(({ value }) =>
      value.trim() ? Number(value.replace(",", ".")) : undefined,
    );
    const before = session.pipeline.truncated;
    let note = `Seed ${seed}.`;
    offer();
    canvas.hidden = true;
    say("text-note", "");
    const picture = await ask(text.value, {
      ...{ steps, guidance, seed, signal, negativePrompt: negative.value || undefined },
      onPreview: show,
      onProgress: ({ done, total }) => say("text-note", `Step ${done} of ${total}`),
      onTiled(message) {
        note += ` ${message}`;
      },
      onWithheld(message) {
        note = message;
      },
    });
    show(picture);
    say("text-note", session.pipeline.truncated > before ? `${note} The text was cut.` : note);
    offer(new File([await pngOf(picture)], `${seed}.png`, { type: "image/png" }));
  }

  offerRun([text, negative, ...numbers], paint, () => say("text-note", "Stopped."));
  say("read", "Paint");
  say("text-name", "What to paint");
  text.rows = 2;
  byId("reader").hidden = false;
  return {};
}
